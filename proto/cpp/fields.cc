#include "proto/cpp/fields.h"

#include <cmath>
#include <vector>

#include "absl/strings/ascii.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_replace.h"
#include "kernels/base/byte_size.h"
#include "kernels/base/quote.h"

namespace kvkeep {
namespace {

using google::protobuf::FieldDescriptor;

std::string DescribeExpectedValue(const FieldDescriptor& field) {
  switch (field.cpp_type()) {
    case FieldDescriptor::CPPTYPE_INT32:
      return "a 32-bit integer";
    case FieldDescriptor::CPPTYPE_INT64:
      return "a positive number of bytes";
    case FieldDescriptor::CPPTYPE_DOUBLE:
    case FieldDescriptor::CPPTYPE_FLOAT:
      return "a number";
    case FieldDescriptor::CPPTYPE_BOOL:
      return "true or false";
    case FieldDescriptor::CPPTYPE_STRING:
      return "UTF-8 text";
    case FieldDescriptor::CPPTYPE_ENUM: {
      std::vector<std::string> names;
      for (int index = 1; index < field.enum_type()->value_count(); ++index) {
        names.push_back(GetEnumValueName(*field.enum_type()->value(index)));
      }
      return absl::StrJoin(names, " or ");
    }
    default:
      return "a mapping";
  }
}

// Returns false if `text` is not a valid value of `field`.
bool ParseAndStoreValue(google::protobuf::Message& message, const FieldDescriptor& field,
                        const std::string& text) {
  const auto& reflection = *message.GetReflection();
#define KVKEEP_STORE_VALUE(Type, value)                                 \
  (field.is_repeated() ? reflection.Add##Type(&message, &field, value)  \
                       : reflection.Set##Type(&message, &field, value), \
   true)
  switch (field.cpp_type()) {
    case FieldDescriptor::CPPTYPE_INT32: {
      int32_t value = 0;
      return absl::SimpleAtoi(text, &value) && KVKEEP_STORE_VALUE(Int32, value);
    }
    case FieldDescriptor::CPPTYPE_INT64: {
      // A percentage of 0 bytes is out of range, so ParseSize rejects every percentage.
      const absl::StatusOr<int64_t> bytes = ParseSize(text, /*total_bytes=*/0);
      return bytes.ok() && KVKEEP_STORE_VALUE(Int64, *bytes);
    }
    case FieldDescriptor::CPPTYPE_DOUBLE:
    case FieldDescriptor::CPPTYPE_FLOAT: {
      double value = 0;
      if (!absl::SimpleAtod(text, &value) || !std::isfinite(value)) return false;
      return field.type() == FieldDescriptor::TYPE_FLOAT ? KVKEEP_STORE_VALUE(Float, value)
                                                         : KVKEEP_STORE_VALUE(Double, value);
    }
    case FieldDescriptor::CPPTYPE_BOOL: {
      bool value = false;
      return absl::SimpleAtob(text, &value) && KVKEEP_STORE_VALUE(Bool, value);
    }
    case FieldDescriptor::CPPTYPE_STRING:
      // Protobuf serializes invalid UTF-8, but then fails to parse the message.
      return google::protobuf::internal::IsStructurallyValidUTF8(text) &&
             KVKEEP_STORE_VALUE(String, text);
    case FieldDescriptor::CPPTYPE_ENUM:
      for (int index = 1; index < field.enum_type()->value_count(); ++index) {
        const auto* const value = field.enum_type()->value(index);
        if (NormalizeName(text) == GetEnumValueName(*value)) return KVKEEP_STORE_VALUE(Enum, value);
      }
      return false;
    default:
      return false;
  }
#undef KVKEEP_STORE_VALUE
}

}  // namespace

std::string NormalizeName(absl::string_view name) {
  return absl::StrReplaceAll(absl::AsciiStrToLower(absl::StripAsciiWhitespace(name)), {{"_", "-"}});
}

std::string GetEnumValueName(const google::protobuf::EnumValueDescriptor& value) {
  return NormalizeName(value.name().substr(value.type()->value(0)->name().rfind('_') + 1));
}

absl::Status CheckOneofConflict(const google::protobuf::Message& message,
                                const FieldDescriptor& field) {
  const auto* const oneof = field.real_containing_oneof();
  const auto* const set_field =
      oneof ? message.GetReflection()->GetOneofFieldDescriptor(message, oneof) : nullptr;
  if (set_field == nullptr || set_field == &field) return absl::OkStatus();
  return InvalidArgument("specify %s or %s, not both", set_field->name(), field.name());
}

absl::Status MakeFieldValueError(const FieldDescriptor& field, absl::string_view actual_value) {
  return InvalidArgument("%s must be %s, not %s", field.name(), DescribeExpectedValue(field),
                         actual_value);
}

absl::Status SetFieldFromText(google::protobuf::Message& message, const FieldDescriptor& field,
                              const std::string& text) {
  KVKEEP_RETURN_IF_ERROR(CheckOneofConflict(message, field));
  if (ParseAndStoreValue(message, field, text)) return absl::OkStatus();
  return MakeFieldValueError(field, Quote(text));
}

}  // namespace kvkeep
