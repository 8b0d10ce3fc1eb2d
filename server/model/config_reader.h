// Typed, size-limited access to an untrusted config.json that tracks which keys have been read.
#pragma once

#include <cstdint>
#include <memory>
#include <nlohmann/json_fwd.hpp>
#include <optional>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "absl/types/span.h"

namespace kvkeep {

class ConfigObject;

// Owns a parsed config and the first error that any of its ConfigObjects reports. The objects must
// not outlive the document.
class ConfigDocument {
 public:
  static constexpr size_t kMaxBytes = 16 << 20;

  ConfigDocument();
  ~ConfigDocument();

  // Parses `text`, a JSON object that may contain Python's NaN and Infinity, and returns its root.
  // Call at most once.
  absl::StatusOr<ConfigObject> ParseText(absl::string_view text);

  const absl::Status& status() const { return status_; }

 private:
  friend class ConfigObject;

  std::unique_ptr<nlohmann::json> root_;
  std::set<const nlohmann::json*> read_;
  std::set<const nlohmann::json*> skipped_;
  std::vector<std::string> set_paths_;
  absl::Status status_;
};

// A view of one JSON object. An absent object behaves as an empty object. The Read methods return
// nullopt or an empty list if the key is absent or null, or if its value has the wrong type or
// range. A wrong type or range also reports an error to the document.
class ConfigObject {
 public:
  // Returns a view of this object whose error messages use key paths relative to this object.
  ConfigObject MakeRootView() const { return {document_, node_, ""}; }

  // EraseKey and ApplySetting reset the record of read keys, so call them before any Read method. A
  // `path` is a list of keys joined by dots, and a `setting` is the "PATH=VALUE" of a --set flag.
  void EraseKey(absl::string_view path);
  void ApplySetting(absl::string_view setting);
  void SetDefault(const char* key, const char* json_text);
  // Makes reads of `key` use `alias` if only `alias` is present. Reports an error if both keys are
  // present with different values.
  void AddAlias(absl::string_view key, absl::string_view alias);

  std::optional<double> ReadNumber(absl::string_view key, double min, double max) const;
  std::optional<int32_t> ReadInt(absl::string_view key, int32_t min, int32_t max) const;
  std::optional<bool> ReadBool(absl::string_view key) const;
  std::optional<std::string> ReadString(absl::string_view key) const;  // Trims and lowercases.
  std::vector<double> ReadNumbers(absl::string_view key, double min, double max) const;
  std::vector<int32_t> ReadInts(absl::string_view key, int32_t min, int32_t max) const;
  std::vector<std::string> ReadStrings(absl::string_view key) const;
  ConfigObject ReadObject(absl::string_view key) const;

  // The methods from empty to DescribeKey do not mark keys as read.
  bool empty() const;
  bool HasKey(absl::string_view key) const;    // Whether `key` is present and not null.
  bool IsNull(absl::string_view key) const;    // Whether `key` is present and null.
  bool IsTruthy(absl::string_view key) const;  // False if absent, null, false, zero or empty.
  bool HasValue(absl::string_view key, double value) const;  // Booleans compare as 0 and 1.
  bool WasSet(absl::string_view path) const;                 // Whether ApplySetting set `path`.
  std::string GetKeyPath(absl::string_view key) const;       // Uses --set and --ignore-key syntax.
  std::string DescribeKey(absl::string_view key) const;      // Returns "<path> = <value>".

  // Excludes `keys` from GetUnreadKeys without reading their values.
  void SkipKeys(absl::Span<const absl::string_view> keys) const;
  // Returns the non-null keys that were neither read nor skipped.
  std::vector<std::string> GetUnreadKeys() const;

  // Records `message` as kInvalidArgument, unless the document already has an error.
  void ReportError(absl::string_view message) const;
  // Reports an error unless HasKey(key).
  void RequireKey(absl::string_view key) const;
  // Reports an error if ApplySetting assigned a truthy value that was never read, which indicates
  // that the key is misspelled or overridden by another key.
  void CheckSettingsWereRead() const;

 private:
  friend class ConfigDocument;

  ConfigObject(ConfigDocument* document, nlohmann::json* node, std::string prefix)
      : document_(document), node_(node), prefix_(std::move(prefix)) {}

  absl::string_view ResolveAlias(absl::string_view key) const;
  nlohmann::json* FindValue(absl::string_view key) const;
  nlohmann::json* ReadValue(absl::string_view key) const;
  void ReportTypeError(absl::string_view key, absl::string_view expected_type) const;
  template <typename T, typename Convert>
  std::optional<T> ReadAndConvertValue(absl::string_view key, absl::string_view expected_type,
                                       Convert convert) const;
  template <typename T, typename Convert>
  std::vector<T> ReadList(absl::string_view key, absl::string_view expected_type,
                          Convert convert) const;

  ConfigDocument* document_;
  nlohmann::json* node_;  // Null if the object is absent.
  std::string prefix_;
  std::vector<std::pair<std::string, std::string>> aliases_;
};

}  // namespace kvkeep
