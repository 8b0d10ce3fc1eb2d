// Builds and prints the JSON output of commands. Non-ASCII characters are escaped.
#pragma once

#include <concepts>
#include <cstdint>
#include <cstdio>
#include <memory>
#include <nlohmann/json_fwd.hpp>
#include <optional>
#include <string>
#include <vector>

namespace google::protobuf {
class Message;
}

namespace kvkeep::cli {

class JsonObject {
 public:
  JsonObject();
  explicit JsonObject(const google::protobuf::Message& message);

  JsonObject& SetField(const char* key, const std::string& value);
  JsonObject& SetField(const char* key, std::optional<double> value);
  JsonObject& SetField(const char* key, const std::vector<JsonObject>& values);
  template <std::integral T>
  JsonObject& SetField(const char* key, T value) {
    return std::same_as<T, bool> ? SetBool(key, value) : SetInteger(key, value);
  }
  // Replaces the nested object `key` with its fields, which are placed first.
  JsonObject& FlattenField(const char* key);

  std::string ToJsonLine() const;  // The result has no newline.
  void PrintIndentedJson() const;

 private:
  JsonObject& SetBool(const char* key, bool value);
  JsonObject& SetInteger(const char* key, int64_t value);

  std::shared_ptr<nlohmann::ordered_json> json_;  // Shared by copies of this object.
};

// Returns `text` as a quoted JSON string.
std::string QuoteJsonString(const std::string& text);

// Prints a JSON array with one line for each item. `convert` returns an item's JSON text.
template <typename Items, typename Convert>
void PrintJsonArray(const Items& items, Convert convert) {
  const char* separator = "[\n  ";
  for (const auto& item : items) {
    std::fputs(separator, stdout);
    std::fputs(convert(item).c_str(), stdout);
    separator = ",\n  ";
  }
  std::fputs(items.empty() ? "[]\n" : "\n]\n", stdout);
}

}  // namespace kvkeep::cli
