#include "client/cpp/json.h"

#include <google/protobuf/descriptor.h>

#include <nlohmann/json.hpp>
#include <string>

#include "kernels/base/quote.h"
#include "kernels/base/status_macros.h"
#include "proto/cpp/fields.h"

namespace kvkeep::client {
namespace {

using google::protobuf::FieldDescriptor;
using google::protobuf::Message;
using Json = nlohmann::ordered_json;

// Returns the value of `field` as JSON. `index` is -1 for a field that is not repeated.
Json GetFieldAsJson(const Message& message, const FieldDescriptor* field, int index) {
  const auto& reflection = *message.GetReflection();
#define KVKEEP_GET_VALUE(Type)                      \
  (index < 0 ? reflection.Get##Type(message, field) \
             : reflection.GetRepeated##Type(message, field, index))
  switch (field->cpp_type()) {
    case FieldDescriptor::CPPTYPE_INT32:
      return KVKEEP_GET_VALUE(Int32);
    case FieldDescriptor::CPPTYPE_INT64:
      return KVKEEP_GET_VALUE(Int64);
    case FieldDescriptor::CPPTYPE_UINT32:
      return KVKEEP_GET_VALUE(UInt32);
    case FieldDescriptor::CPPTYPE_UINT64:
      return KVKEEP_GET_VALUE(UInt64);
    case FieldDescriptor::CPPTYPE_DOUBLE:
      return KVKEEP_GET_VALUE(Double);
    case FieldDescriptor::CPPTYPE_FLOAT:
      return KVKEEP_GET_VALUE(Float);
    case FieldDescriptor::CPPTYPE_BOOL:
      return KVKEEP_GET_VALUE(Bool);
    case FieldDescriptor::CPPTYPE_ENUM:
      return GetEnumValueName(*KVKEEP_GET_VALUE(Enum));
    case FieldDescriptor::CPPTYPE_STRING:
      return KVKEEP_GET_VALUE(String);
    case FieldDescriptor::CPPTYPE_MESSAGE:
      return ToJson(KVKEEP_GET_VALUE(Message));
  }
#undef KVKEEP_GET_VALUE
  return nullptr;
}

bool HasFieldType(const Json& value, const FieldDescriptor& field) {
  switch (field.cpp_type()) {
    case FieldDescriptor::CPPTYPE_BOOL:
      return value.is_boolean();
    case FieldDescriptor::CPPTYPE_STRING:
    case FieldDescriptor::CPPTYPE_ENUM:
      return value.is_string();
    case FieldDescriptor::CPPTYPE_MESSAGE:
      return value.is_object();
    default:
      return value.is_number();
  }
}

// Sets `field` to `value`, or appends `value` if the field is repeated.
absl::Status SetFieldFromJson(const Json& value, const FieldDescriptor* field, Message& message) {
  if (HasFieldType(value, *field)) {
    if (value.is_object()) {
      const auto& reflection = *message.GetReflection();
      return FromJson(value, field->is_repeated() ? *reflection.AddMessage(&message, field)
                                                  : *reflection.MutableMessage(&message, field));
    }
    const std::string text = value.is_string() ? value.get<std::string>() : value.dump();
    if (SetFieldFromText(message, *field, text).ok()) return absl::OkStatus();
  }
  const std::string actual_value = value.dump(-1, ' ', true, Json::error_handler_t::replace);
  return MakeFieldValueError(*field, actual_value.substr(0, 80));
}

}  // namespace

Json ToJson(const Message& message) {
  Json object = Json::object();
  for (int i = 0; i < message.GetDescriptor()->field_count(); ++i) {
    const FieldDescriptor* field = message.GetDescriptor()->field(i);
    Json& value = object[field->name()];
    if (!field->is_repeated()) {
      value = GetFieldAsJson(message, field, -1);
      continue;
    }
    value = Json::array();
    for (int index = 0; index < message.GetReflection()->FieldSize(message, field); ++index) {
      value.push_back(GetFieldAsJson(message, field, index));
    }
  }
  return object;
}

absl::Status FromJson(const Json& object, Message& message) {
  for (const auto& [name, value] : object.items()) {
    const FieldDescriptor* field = message.GetDescriptor()->FindFieldByName(name);
    if (field == nullptr) {
      return InvalidArgument("unknown option %s", Quote(name));
    }
    if (value.is_null()) continue;
    KVKEEP_RETURN_IF_ERROR(CheckOneofConflict(message, *field));
    for (const Json& item :
         field->is_repeated() && value.is_array() ? value : Json::array({value})) {
      KVKEEP_RETURN_IF_ERROR(SetFieldFromJson(item, field, message));
    }
  }
  return absl::OkStatus();
}

}  // namespace kvkeep::client
