// Loads model configs together with independently derived expected values.
#pragma once

#include <map>
#include <nlohmann/json.hpp>
#include <string>

#include "absl/functional/function_ref.h"

namespace kvkeep {

struct ReferenceModel {
  std::string config;  // The text of config.json.
  nlohmann::json expected;
};

// Maps each model name to its ReferenceModel.
using ReferenceModels = std::map<std::string, ReferenceModel>;

// Loads the small configs in testdata/`file_name`, which is part of the repository.
ReferenceModels LoadSyntheticModels(const std::string& file_name);

// Loads the published configs in ../shared/`directory_name`. Returns no models if that directory is
// absent, as it is in a fresh clone.
ReferenceModels LoadPublishedModels(const std::string& directory_name);

// Calls `check` for each of `models`, and fails the test if there are none.
void ForEachModel(const ReferenceModels& models,
                  absl::FunctionRef<void(const ReferenceModel&)> check);

}  // namespace kvkeep
