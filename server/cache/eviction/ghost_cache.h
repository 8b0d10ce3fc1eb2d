// Fingerprints of recently evicted pages, from which the eviction policy detects reuse after
// eviction.
#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <vector>

#include "server/cache/base/archive.h"
#include "server/cache/base/page_array.h"
#include "server/cache/base/page_key.h"

namespace kvkeep {

// A set-associative table of fixed size. Each key maps to one CPU cache line, where it displaces
// the oldest entry. A collision only loses an entry, so the hash needs no salt, and evictions are
// deterministic.
class GhostCache {
 public:
  struct Entry {
    uint32_t fingerprint = 0;  // 0 if the entry is empty.
    uint32_t page_class : 8 = 0;
    uint32_t epoch : 24 = 0;  // The epoch in which the page was released.

    uint64_t GetAge(uint64_t current_epoch) const { return (current_epoch - epoch) & 0xffffff; }
  };

  explicit GhostCache(int64_t entry_count) : lines_(entry_count / kLineEntries + 1) {}

  void AddEntry(const PageKey& key, int32_t page_class, uint64_t epoch);
  bool ContainsKey(const PageKey& key) const;
  // Removes and returns the entry for `key`, if there is one.
  std::optional<Entry> TakeEntry(const PageKey& key);
  void PrefetchLine(const PageKey& key) const { PrefetchMemory(&lines_[GetLineIndex(key)]); }

  // Loading rejects an entry whose class is not below `class_count`.
  void SerializeState(Archive& archive, int32_t class_count);

 private:
  static constexpr int32_t kLineEntries = 8;
  struct alignas(64) Line {
    std::array<Entry, kLineEntries> entries;  // Ordered from newest to oldest.
  };

  size_t GetLineIndex(const PageKey& key) const {
    return (key.words[0] >> 32) * lines_.size() >> 32;
  }
  static uint32_t ComputeFingerprint(const PageKey& key) { return key.words[0] | 1; }

  std::vector<Line> lines_;
};

}  // namespace kvkeep
