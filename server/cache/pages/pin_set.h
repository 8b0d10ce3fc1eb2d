// Pins: references that protect the pages of a prefix from eviction until an expiry time.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <ranges>
#include <set>
#include <utility>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/status/status.h"
#include "absl/time/time.h"
#include "server/cache/pages/page_allocator.h"

namespace kvkeep {

class PinSet {
 public:
  struct Pin {
    ScopeTag scope = {};
    absl::Time expiry_time;
    std::vector<PageId> pages;
    uint64_t owner = 0;
  };

  explicit PinSet(PageAllocator& allocator) : allocator_(allocator) {}

  auto pins() const { return std::views::values(pins_); }

  // Adds a reference to each page of `pin`, and replaces any earlier pin with the same `key`.
  absl::Status AddPin(const PageKey& key, Pin pin);
  // Removes the pins whose expiry time is not after `now`. Returns whether there were any.
  bool ExpirePins(absl::Time now);
  // Removes the pins that match `scope` and `owner`. An absent argument matches every pin.
  void RemovePins(std::optional<ScopeTag> scope, std::optional<uint64_t> owner = {});
  // Moves the pins' references from each key of `relocations` to its value.
  void RelocatePages(const absl::flat_hash_map<PageId, PageId>& relocations);

  // Adds the pins' references to `refs`.
  void CountRefs(PageArray<PageRefCounts>& refs) const;
  // Loading does not change reference counts.
  void SerializeState(Archive& archive);

 private:
  using PinMap = std::map<PageKey, Pin>;

  // Releases the pin's references and returns the next iterator.
  PinMap::iterator ErasePin(PinMap::iterator entry);

  PageAllocator& allocator_;
  PinMap pins_;
  std::set<std::pair<absl::Time, PageKey>> expiry_queue_;
  int64_t pinned_page_count_ = 0;
};

}  // namespace kvkeep
