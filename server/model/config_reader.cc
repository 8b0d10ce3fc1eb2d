#include "server/model/config_reader.h"

#include <algorithm>
#include <cmath>
#include <nlohmann/json.hpp>

#include "absl/strings/ascii.h"
#include "absl/strings/escaping.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "kernels/base/quote.h"
#include "kernels/base/status_macros.h"

namespace kvkeep {
namespace {

using Json = nlohmann::json;

constexpr int kMaxDepth = 32;
constexpr int kMaxValues = 500'000;
constexpr size_t kMaxPathKeys = 4;

// Returns the start of a JSON fragment for an error message. Unlike EscapeText, this function
// leaves the fragment's own quotes and backslashes unchanged, and escapes only unprintable bytes.
std::string FormatJsonExcerpt(absl::string_view text) {
  constexpr size_t kMaxExcerptBytes = 200;
  std::string escaped;
  for (const char c : text.substr(0, kMaxExcerptBytes)) {
    absl::StrAppend(&escaped, absl::ascii_isprint(c) ? std::string(1, c) : absl::CEscape({&c, 1}));
  }
  return text.size() > kMaxExcerptBytes ? escaped + "..." : escaped;
}

// Checks the size, depth and value count of `text` before a tree is allocated for it. Returns
// `text` with Python's NaN and Infinity, which are not valid JSON, enclosed in quotes.
absl::StatusOr<std::string> PreprocessJson(absl::string_view text) {
  if (text.size() > ConfigDocument::kMaxBytes) {
    return InvalidArgument("has %d bytes; the limit is %d bytes", text.size(),
                           ConfigDocument::kMaxBytes);
  }
  std::string out;
  out.reserve(text.size());
  int depth = 0;
  int values = 0;
  bool in_string = false;
  while (!text.empty()) {
    const char c = text.front();
    size_t length = 1;
    absl::string_view quote;
    if (in_string) {
      in_string = c != '"';
      if (c == '\\') length = std::min<size_t>(2, text.size());
    } else {
      in_string = c == '"';
      depth += (c == '{' || c == '[') - (c == '}' || c == ']');
      values += c == ',' || c == '{' || c == '[';
      if (depth > kMaxDepth) return InvalidArgument("nests deeper than %d levels", kMaxDepth);
      if (values > kMaxValues) return InvalidArgument("has more than %d values", kMaxValues);
      for (const absl::string_view word : {"NaN", "Infinity", "-Infinity"}) {
        if (!absl::StartsWith(text, word)) continue;
        length = word.size();
        quote = "\"";
      }
    }
    absl::StrAppend(&out, quote, text.substr(0, length), quote);
    text.remove_prefix(length);
  }
  return out;
}

absl::StatusOr<Json> ParseJson(absl::string_view text) {
  KVKEEP_ASSIGN_OR_RETURN(const std::string preprocessed, PreprocessJson(text));
  try {
    return Json::parse(preprocessed);
  } catch (const Json::exception& error) {
    const absl::string_view message = error.what();  // The format is "[<exception id>] <message>".
    return InvalidArgument("is not JSON in UTF-8: %s",
                           FormatJsonExcerpt(message.substr(message.find(' ') + 1)));
  }
}

std::optional<double> ToNumber(const Json& value, double min, double max) {
  if (!value.is_number()) return std::nullopt;
  const double number = value.get<double>();
  return number >= min && number <= max ? std::optional(number) : std::nullopt;
}

std::optional<int32_t> ToInt(const Json& value, int32_t min, int32_t max) {
  const std::optional<double> number = ToNumber(value, min, max);
  if (!number || *number != std::floor(*number)) return std::nullopt;
  return static_cast<int32_t>(*number);
}

std::optional<std::string> ToNormalizedString(const Json& value) {
  if (!value.is_string()) return std::nullopt;
  return absl::AsciiStrToLower(absl::StripAsciiWhitespace(value.get_ref<const std::string&>()));
}

bool IsTruthyValue(const Json& value) {
  if (value.is_string()) return !value.get_ref<const std::string&>().empty();
  return !value.empty() && value != false && value != 0;
}

Json* FindChild(Json* node, absl::string_view key) {
  if (node == nullptr) return nullptr;
  const auto it = node->find(std::string(key));
  return it == node->end() ? nullptr : &*it;
}

Json* FindByPath(Json* node, absl::string_view path) {
  for (const absl::string_view key : absl::StrSplit(path, '.')) node = FindChild(node, key);
  return node;
}

}  // namespace

ConfigDocument::ConfigDocument() = default;
ConfigDocument::~ConfigDocument() = default;

absl::StatusOr<ConfigObject> ConfigDocument::ParseText(absl::string_view text) {
  absl::StatusOr<Json> json = ParseJson(text);
  if (!json.ok()) return InvalidArgument("the config %s", json.status().message());
  if (!json->is_object()) {
    return InvalidArgument("the config must be a JSON object, but is a JSON %s", json->type_name());
  }
  root_ = std::make_unique<Json>(*std::move(json));
  return ConfigObject(this, root_.get(), "");
}

void ConfigObject::EraseKey(absl::string_view path) {
  document_->read_.clear();
  if (node_ == nullptr || node_->erase(std::string(path)) > 0) return;
  const size_t dot = path.rfind('.');
  if (dot == absl::string_view::npos) return;
  Json* parent = FindByPath(node_, path.substr(0, dot));
  if (parent != nullptr && parent->is_object()) parent->erase(std::string(path.substr(dot + 1)));
}

void ConfigObject::ApplySetting(absl::string_view setting) {
  document_->read_.clear();
  const auto report_setting_error = [&](absl::string_view reason) {
    ReportError(absl::StrCat("--set ", FormatJsonExcerpt(setting), ": ", reason));
  };
  const size_t equals = setting.find('=');
  const absl::string_view path = absl::StripAsciiWhitespace(setting.substr(0, equals));
  const std::vector<std::string> keys = absl::StrSplit(path, absl::MaxSplits('.', kMaxPathKeys));
  if (equals == absl::string_view::npos || path.empty() || keys.size() > kMaxPathKeys) {
    return report_setting_error("expected KEY=VALUE");
  }
  const absl::string_view text = absl::StripAsciiWhitespace(setting.substr(equals + 1));
  const std::string word = absl::AsciiStrToLower(text.substr(0, 6));
  const bool is_boolean = word == "true" || word == "false";
  absl::StatusOr<Json> value = ParseJson(word == "none" ? "null" : is_boolean ? word : text);
  if (!value.ok() && text.find_first_of("{[\"") != absl::string_view::npos) {
    return report_setting_error(absl::StrCat("the value ", value.status().message()));
  }
  Json* node = node_;
  for (const std::string& key : keys) {
    if (!node->is_object() && !node->is_null()) {
      return report_setting_error("a key on its path is not an object");
    }
    node = &(*node)[key];
  }
  *node = value.ok() ? *std::move(value) : Json(std::string(text));
  document_->set_paths_.emplace_back(path);
}

void ConfigObject::SetDefault(const char* key, const char* json_text) {
  if (!HasKey(key)) (*node_)[key] = Json::parse(json_text);
}

void ConfigObject::AddAlias(absl::string_view key, absl::string_view alias) {
  if (!HasKey(alias)) return;
  if (!HasKey(key)) {
    aliases_.emplace_back(key, alias);
  } else if (*FindValue(key) == *FindValue(alias)) {
    SkipKeys({alias});
  } else {
    ReportError(absl::StrFormat("%s contradicts %s", DescribeKey(key), DescribeKey(alias)));
  }
}

absl::string_view ConfigObject::ResolveAlias(absl::string_view key) const {
  for (const auto& [canonical_key, alias] : aliases_) {
    if (canonical_key == key) return alias;
  }
  return key;
}

Json* ConfigObject::FindValue(absl::string_view key) const {
  return FindChild(node_, ResolveAlias(key));
}

Json* ConfigObject::ReadValue(absl::string_view key) const {
  if (!HasKey(key)) return nullptr;
  document_->read_.insert(FindValue(key));
  return FindValue(key);
}

void ConfigObject::ReportTypeError(absl::string_view key, absl::string_view expected_type) const {
  ReportError(absl::StrFormat("%s: expected %s; correct it with --set %s=VALUE", DescribeKey(key),
                              expected_type, GetKeyPath(key)));
}

template <typename T, typename Convert>
std::optional<T> ConfigObject::ReadAndConvertValue(absl::string_view key,
                                                   absl::string_view expected_type,
                                                   Convert convert) const {
  const Json* value = ReadValue(key);
  if (value == nullptr) return std::nullopt;
  std::optional<T> result = convert(*value);
  if (!result) ReportTypeError(key, expected_type);
  return result;
}

template <typename T, typename Convert>
std::vector<T> ConfigObject::ReadList(absl::string_view key, absl::string_view expected_type,
                                      Convert convert) const {
  const auto convert_all = [&](const Json& list) -> std::optional<std::vector<T>> {
    if (!list.is_array()) return std::nullopt;
    std::vector<T> items;
    for (const Json& value : list) {
      std::optional<T> item = convert(value);
      if (!item) return std::nullopt;
      items.push_back(*std::move(item));
    }
    return items;
  };
  return ReadAndConvertValue<std::vector<T>>(key, absl::StrCat("a list of ", expected_type),
                                             convert_all)
      .value_or(std::vector<T>());
}

std::optional<double> ConfigObject::ReadNumber(absl::string_view key, double min,
                                               double max) const {
  return ReadAndConvertValue<double>(key, absl::StrFormat("a number from %g to %g", min, max),
                                     [&](const Json& value) { return ToNumber(value, min, max); });
}

std::optional<int32_t> ConfigObject::ReadInt(absl::string_view key, int32_t min,
                                             int32_t max) const {
  return ReadAndConvertValue<int32_t>(key, absl::StrFormat("an integer from %d to %d", min, max),
                                      [&](const Json& value) { return ToInt(value, min, max); });
}

std::optional<bool> ConfigObject::ReadBool(absl::string_view key) const {
  return ReadAndConvertValue<bool>(key, "true or false", [](const Json& value) {
    return value.is_boolean() || ToInt(value, 0, 1) ? std::optional(IsTruthyValue(value))
                                                    : std::nullopt;
  });
}

std::optional<std::string> ConfigObject::ReadString(absl::string_view key) const {
  return ReadAndConvertValue<std::string>(key, "a string", ToNormalizedString);
}

std::vector<double> ConfigObject::ReadNumbers(absl::string_view key, double min, double max) const {
  return ReadList<double>(key, absl::StrFormat("numbers from %g to %g", min, max),
                          [&](const Json& value) { return ToNumber(value, min, max); });
}

std::vector<int32_t> ConfigObject::ReadInts(absl::string_view key, int32_t min, int32_t max) const {
  return ReadList<int32_t>(key, absl::StrFormat("integers from %d to %d", min, max),
                           [&](const Json& value) { return ToInt(value, min, max); });
}

std::vector<std::string> ConfigObject::ReadStrings(absl::string_view key) const {
  return ReadList<std::string>(key, "strings", ToNormalizedString);
}

ConfigObject ConfigObject::ReadObject(absl::string_view key) const {
  Json* value = ReadValue(key);
  if (value != nullptr && !value->is_object()) {
    ReportTypeError(key, "an object");
    value = nullptr;
  }
  return {document_, value, GetKeyPath(key) + "."};
}

bool ConfigObject::empty() const { return node_ == nullptr || node_->empty(); }

bool ConfigObject::HasKey(absl::string_view key) const {
  return FindValue(key) != nullptr && !FindValue(key)->is_null();
}

bool ConfigObject::IsNull(absl::string_view key) const {
  return FindValue(key) != nullptr && !HasKey(key);
}

bool ConfigObject::IsTruthy(absl::string_view key) const {
  return HasKey(key) && IsTruthyValue(*FindValue(key));
}

bool ConfigObject::HasValue(absl::string_view key, double value) const {
  if (!HasKey(key)) return false;
  if (FindValue(key)->is_boolean()) return IsTruthy(key) == (value != 0);
  return ToNumber(*FindValue(key), value - 1e-9, value + 1e-9).has_value();
}

bool ConfigObject::WasSet(absl::string_view path) const {
  return std::ranges::contains(document_->set_paths_, absl::StrCat(prefix_, path));
}

std::string ConfigObject::GetKeyPath(absl::string_view key) const {
  return prefix_ + FormatJsonExcerpt(ResolveAlias(key));
}

std::string ConfigObject::DescribeKey(absl::string_view key) const {
  const Json* value = FindValue(key);
  if (value == nullptr) return GetKeyPath(key) + " is absent";
  return absl::StrCat(
      GetKeyPath(key), " = ",
      FormatJsonExcerpt(value->dump(-1, ' ', true, Json::error_handler_t::replace)));
}

void ConfigObject::SkipKeys(absl::Span<const absl::string_view> keys) const {
  for (const absl::string_view key : keys) document_->skipped_.insert(FindValue(key));
}

std::vector<std::string> ConfigObject::GetUnreadKeys() const {
  std::vector<std::string> keys;
  if (node_ == nullptr) return keys;
  for (auto it = node_->begin(); it != node_->end(); ++it) {
    if (!it->is_null() && !document_->read_.contains(&*it) && !document_->skipped_.contains(&*it)) {
      keys.push_back(it.key());
    }
  }
  return keys;
}

void ConfigObject::ReportError(absl::string_view message) const {
  document_->status_.Update(absl::InvalidArgumentError(message));
}

void ConfigObject::RequireKey(absl::string_view key) const {
  if (HasKey(key)) return;
  ReportError(
      absl::StrFormat("the config lacks %1$s; give it with --set %1$s=VALUE", GetKeyPath(key)));
}

void ConfigObject::CheckSettingsWereRead() const {
  for (const std::string& path : document_->set_paths_) {
    const Json* value = FindByPath(node_, path);
    if (value == nullptr || !IsTruthyValue(*value) || document_->read_.contains(value)) continue;
    ReportError(absl::StrFormat(
        "--set %s has no effect: this family does not read that key, or another key overrides it",
        EscapeText(path)));
  }
}

}  // namespace kvkeep
