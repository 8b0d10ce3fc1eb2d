// Binary serialization of cache snapshots.
#pragma once

#include <algorithm>
#include <bit>
#include <cstddef>
#include <cstdint>
#include <ranges>
#include <string>
#include <type_traits>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "absl/strings/str_format.h"
#include "absl/strings/string_view.h"
#include "server/cache/base/limits.h"
#include "server/cache/base/types.h"

namespace kvkeep {

static_assert(std::endian::native == std::endian::little);

// A bidirectional serializer: each class defines its format once, in a Serialize method that both
// saves and loads. Saving never modifies an argument. Loading records the first error, and from
// then on produces empty collections and the minimum allowed values.
class Archive {
 public:
  // Returns an archive that appends to `output`.
  static Archive CreateWriter(std::string& output) { return {&output, {}, 0}; }
  // Returns an archive that reads `input`, and accepts page ids from 1 to `capacity_pages`.
  static Archive CreateReader(absl::string_view input, int32_t capacity_pages) {
    return {nullptr, input, capacity_pages};
  }

  bool is_loading() const { return output_ == nullptr; }
  // The format version, which is the first field of a snapshot.
  uint32_t version() const { return version_; }
  void set_version(uint32_t version) { version_ = version; }
  bool ok() const { return status_.ok(); }

  // Checks that all input was consumed, and returns the first error as kDataLoss.
  absl::Status FinishLoading();
  // While loading, records the formatted error if `condition` is false. Returns ok().
  template <typename... Args>
  bool CheckCondition(bool condition, const absl::FormatSpec<Args...>& format,
                      const Args&... args) {
    if (condition || !is_loading()) return ok();
    return CheckStatus(absl::DataLossError(absl::StrFormat(format, args...)));
  }
  // While loading, records `status` if it is an error. Returns ok().
  bool CheckStatus(const absl::Status& status);

  // Serializes the object representation of `values`. Their types must have no padding, and every
  // bit pattern must be a valid value.
  template <typename... T>
  void SerializeRaw(T&... values) {
    static_assert(((std::is_trivially_copyable_v<T> && !std::is_same_v<T, bool>) && ...));
    (SerializeBytes(&values, sizeof(T)), ...);
  }
  template <typename... Bool>
  void SerializeBools(Bool&... values) {
    (SerializeBool(values), ...);
  }
  void SerializeInt(int32_t& value, int32_t min_value = 0, int32_t max_value = kMaxSequenceTokens);
  // Serializes an enumerator in the range from 0 to `max_value`.
  template <typename Enum>
  void SerializeEnum(Enum& value, Enum max_value) {
    auto number = static_cast<int32_t>(value);
    SerializeInt(number, 0, static_cast<int32_t>(max_value));
    if (is_loading()) value = static_cast<Enum>(number);
  }
  void SerializeCounter(int64_t& value);
  void SerializeStatus(absl::Status& status);

  // Serializes a vector or string whose elements satisfy the requirements of SerializeRaw.
  template <typename Container>
  void SerializeArray(Container& array) {
    const size_t size = SerializeSize(array.size(), sizeof(array[0]));
    if (is_loading()) array.resize(size);
    SerializeBytes(array.data(), size * sizeof(array[0]));
  }
  void SerializePage(PageId& page);
  void SerializePages(std::vector<PageId>& pages);
  // Serializes a random-access container by calling `serialize_element` for each element.
  template <typename Container, typename Function>
  void SerializeElements(Container& container, Function serialize_element) {
    const size_t size = SerializeSize(container.size(), 1);
    for (size_t i = 0; i < size && ok(); ++i) {
      serialize_element(is_loading() ? container.emplace_back() : container[i]);
    }
  }
  // Serializes an ordered map: each key with SerializeRaw, and each value with `serialize_value`.
  template <typename Map, typename Function>
  void SerializeMap(Map& map, Function serialize_value) {
    auto entry = map.begin();
    const size_t size = SerializeSize(map.size(), 1);
    for (size_t i = 0; i < size && ok(); ++i) {
      typename Map::key_type key = is_loading() ? typename Map::key_type{} : entry->first;
      SerializeRaw(key);
      CheckCondition(!map.contains(key), "map entry %d has a duplicate key", i);
      serialize_value(is_loading() ? map[key] : (entry++)->second);
    }
  }
  // Serializes a length-prefixed section. If the stored version differs from `version`, loading
  // skips the section and returns false.
  bool SerializeSection(uint32_t version, absl::FunctionRef<void()> serialize_contents);

 private:
  Archive(std::string* output, absl::string_view input, int32_t capacity_pages)
      : output_(output), input_(input), capacity_pages_(capacity_pages) {}

  void SerializeBytes(void* data, size_t size);
  void SerializeBool(bool& value);
  // Serializes and returns the size of a collection. Loading rejects a size that the remaining
  // input cannot contain at `min_element_bytes` per element.
  size_t SerializeSize(size_t size, size_t min_element_bytes);

  std::string* output_;
  absl::string_view input_;  // The bytes that have not been read yet.
  int32_t capacity_pages_;
  uint32_t version_ = 0;
  absl::Status status_;
};

// Returns the keys of a hash map in increasing order, which makes its serialization deterministic.
template <typename Map>
std::vector<typename Map::key_type> ListSortedKeys(const Map& map) {
  auto keys = map | std::views::keys | std::ranges::to<std::vector>();
  std::ranges::sort(keys);
  return keys;
}

}  // namespace kvkeep
