// Sets protobuf fields by reflection, from flags, configuration files and JSON.
#pragma once

#include <google/protobuf/descriptor.h>
#include <google/protobuf/message.h>

#include <string>

#include "absl/status/status.h"
#include "absl/strings/string_view.h"
#include "kernels/base/status_macros.h"

namespace kvkeep {

// Returns `name` in lower case, without surrounding whitespace, and with hyphens for underscores.
std::string NormalizeName(absl::string_view name);

// Returns the normalized name of `value` without its enum's prefix: "page-major" for
// LAYOUT_PAGE_MAJOR. The enum's first value must be PREFIX_UNSPECIFIED.
std::string GetEnumValueName(const google::protobuf::EnumValueDescriptor& value);

// Returns kInvalidArgument if `message` has a different field of `field`'s oneof set.
absl::Status CheckOneofConflict(const google::protobuf::Message& message,
                                const google::protobuf::FieldDescriptor& field);

// Returns a kInvalidArgument error that states which values `field` accepts. `actual_value` must
// already be escaped.
absl::Status MakeFieldValueError(const google::protobuf::FieldDescriptor& field,
                                 absl::string_view actual_value);

// Parses `text` and sets `field`, or appends to it if it is repeated. Supports int32, float,
// double, bool, string and enum fields, and int64 fields as sizes such as "64KiB". On error
// `message` is unchanged.
absl::Status SetFieldFromText(google::protobuf::Message& message,
                              const google::protobuf::FieldDescriptor& field,
                              const std::string& text);

}  // namespace kvkeep
