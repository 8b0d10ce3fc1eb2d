#include "client/cli/json_object.h"

#include <algorithm>
#include <nlohmann/json.hpp>

#include "client/cpp/json.h"

namespace kvkeep::cli {
namespace {

using Json = nlohmann::ordered_json;

std::string SerializeJson(const Json& json, int indent) {
  return json.dump(indent, ' ', /*ensure_ascii=*/true, Json::error_handler_t::replace);
}

// Converts "id" fields to strings, because most JSON parsers would round a 64-bit integer.
Json QuoteIds(Json json) {
  if (!json.is_structured()) return json;
  for (const auto& [key, value] : json.items()) {
    value = key == "id" && value.is_number() ? Json(value.dump()) : QuoteIds(std::move(value));
  }
  return json;
}

}  // namespace

std::string QuoteJsonString(const std::string& text) {
  const auto needs_no_escape = [](char c) { return c >= ' ' && c <= '~' && c != '"' && c != '\\'; };
  return std::ranges::all_of(text, needs_no_escape) ? '"' + text + '"' : SerializeJson(text, -1);
}

JsonObject::JsonObject() : json_(std::make_shared<Json>(Json::object())) {}

JsonObject::JsonObject(const google::protobuf::Message& message)
    : json_(std::make_shared<Json>(QuoteIds(client::ToJson(message)))) {}

JsonObject& JsonObject::SetField(const char* key, const std::string& value) {
  (*json_)[key] = value;
  return *this;
}

JsonObject& JsonObject::SetField(const char* key, std::optional<double> value) {
  (*json_)[key] = value ? Json(*value) : Json();
  return *this;
}

JsonObject& JsonObject::SetField(const char* key, const std::vector<JsonObject>& values) {
  Json& list = (*json_)[key] = Json::array();
  for (const JsonObject& value : values) list.push_back(*value.json_);
  return *this;
}

JsonObject& JsonObject::SetBool(const char* key, bool value) {
  (*json_)[key] = value;
  return *this;
}

JsonObject& JsonObject::SetInteger(const char* key, int64_t value) {
  (*json_)[key] = value;
  return *this;
}

JsonObject& JsonObject::FlattenField(const char* key) {
  Json flattened = std::move((*json_)[key]);
  json_->erase(key);
  flattened.update(*json_);
  *json_ = std::move(flattened);
  return *this;
}

std::string JsonObject::ToJsonLine() const { return SerializeJson(*json_, -1); }

void JsonObject::PrintIndentedJson() const { std::puts(SerializeJson(*json_, 2).c_str()); }

}  // namespace kvkeep::cli
