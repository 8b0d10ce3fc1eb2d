#include "tests/unit/model/reference_models.h"

#include <gtest/gtest.h>

#include <filesystem>

#include "kernels/base/file_reader.h"

namespace kvkeep {
namespace {

nlohmann::json ReadJsonFile(const std::filesystem::path& path) {
  return nlohmann::json::parse(ReadModelConfig(path).value());
}

}  // namespace

ReferenceModels LoadSyntheticModels(const std::string& file_name) {
  const nlohmann::json entries =
      ReadJsonFile(KVKEEP_SOURCE_DIR "/tests/unit/model/testdata/" + file_name);
  ReferenceModels models;
  for (const auto& [name, entry] : entries.items()) {
    models[name] = {.config = entry.at("config").dump(), .expected = entry.at("expected")};
  }
  return models;
}

ReferenceModels LoadPublishedModels(const std::string& directory_name) {
  const auto directory = std::filesystem::path(KVKEEP_SHARED_DIR) / directory_name;
  ReferenceModels models;
  if (!std::filesystem::exists(directory)) return models;
  for (const auto& entry : std::filesystem::directory_iterator(directory)) {
    if (!entry.is_directory()) continue;
    models[entry.path().filename()] = {.config = ReadModelConfig(entry.path()).value(),
                                       .expected = ReadJsonFile(entry.path() / "expected.json")};
  }
  EXPECT_FALSE(models.empty()) << directory << " contains no models";
  return models;
}

void ForEachModel(const ReferenceModels& models,
                  absl::FunctionRef<void(const ReferenceModel&)> check) {
  EXPECT_FALSE(models.empty());
  for (const auto& [name, model] : models) {
    SCOPED_TRACE(name);
    check(model);
  }
}

}  // namespace kvkeep
