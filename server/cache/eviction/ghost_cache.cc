#include "server/cache/eviction/ghost_cache.h"

#include <algorithm>

namespace kvkeep {

void GhostCache::AddEntry(const PageKey& key, int32_t page_class, uint64_t epoch) {
  auto& entries = lines_[GetLineIndex(key)].entries;
  const auto old_entries = entries;
  std::copy_n(old_entries.begin(), kLineEntries - 1, entries.begin() + 1);
  entries[0] = {ComputeFingerprint(key), static_cast<uint8_t>(page_class),
                static_cast<uint32_t>(epoch & 0xffffff)};
}

bool GhostCache::ContainsKey(const PageKey& key) const {
  return std::ranges::contains(lines_[GetLineIndex(key)].entries, ComputeFingerprint(key),
                               &Entry::fingerprint);
}

std::optional<GhostCache::Entry> GhostCache::TakeEntry(const PageKey& key) {
  auto& entries = lines_[GetLineIndex(key)].entries;
  const auto found = std::ranges::find_if(
      entries, [&](const Entry& entry) { return entry.fingerprint == ComputeFingerprint(key); });
  if (found == entries.end()) return std::nullopt;
  const Entry entry = *found;
  *std::shift_left(found, entries.end(), 1) = {};
  return entry;
}

void GhostCache::SerializeState(Archive& archive, int32_t class_count) {
  for (Line& line : lines_) {
    archive.SerializeRaw(line.entries);
    for (const Entry& entry : line.entries) {
      const int32_t page_class = entry.page_class;
      if (!archive.CheckCondition(page_class < class_count,
                                  "an evicted page has class %d; expected less than %d", page_class,
                                  class_count)) {
        return;
      }
    }
  }
}

}  // namespace kvkeep
