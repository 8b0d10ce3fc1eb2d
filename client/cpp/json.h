// Converts between protobuf messages and the JSON of the CLI and the Python binding. Unlike in
// protobuf's own mapping, 64-bit integers are numbers, and enum values are names like "page-major".
#pragma once

#include <google/protobuf/message.h>

#include <nlohmann/json_fwd.hpp>

#include "absl/status/status.h"

namespace kvkeep::client {

nlohmann::ordered_json ToJson(const google::protobuf::Message& message);

// Sets the fields of `message` that `object` names, and skips null values. A repeated field also
// accepts a single value, and enum names are case-insensitive.
absl::Status FromJson(const nlohmann::ordered_json& object, google::protobuf::Message& message);

}  // namespace kvkeep::client
