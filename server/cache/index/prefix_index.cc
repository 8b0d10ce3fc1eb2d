#include "server/cache/index/prefix_index.h"

#include <algorithm>

namespace kvkeep {
namespace {

// At a load factor of at most 1 / kSlotsPerPage, most probes end at the first slot, so the probe
// loop's branch is predictable.
constexpr size_t kSlotsPerPage = 3;

}  // namespace

PrefixIndex::PrefixIndex(int32_t capacity)
    : slots_(std::min<size_t>(kSlotsPerPage * capacity, UINT32_MAX)), entries_(capacity) {}

PageId PrefixIndex::InsertPage(PageId page, const PageKey& key, ScopeTag scope) {
  const uint32_t hash = HashKey(key);
  Slot& slot = slots_[FindSlot(key, hash)];
  if (slot.page != kNoPage) return slot.page;
  slot = {hash, page};
  entries_[page] = {key, scope};
  ++size_;
  return kNoPage;
}

void PrefixIndex::ErasePage(PageId page) {
  size_t hole = GetHomeSlot(HashKey(key(page)));
  while (slots_[hole].page != page) hole = GetNextSlot(hole);
  // Backward-shift deletion: each later entry of the cluster moves into the hole, unless the hole
  // precedes the entry's home slot. Distances wrap at 2^64 instead of the table size, which
  // preserves their order.
  for (size_t i = GetNextSlot(hole); slots_[i].page != kNoPage; i = GetNextSlot(i)) {
    if (i - GetHomeSlot(slots_[i].hash) >= i - hole) {
      slots_[hole] = slots_[i];
      hole = i;
    }
  }
  slots_[hole] = {};
  --size_;
}

int64_t PrefixIndex::CountPages() const {
  return std::ranges::count_if(slots_, [](const Slot& slot) { return slot.page != kNoPage; });
}

}  // namespace kvkeep
