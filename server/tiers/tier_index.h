// Maps page keys to the slots of a tier, and selects the slots to evict.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/synchronization/mutex.h"
#include "server/cache/pages/page_allocator.h"
#include "server/tiers/page_source.h"
#include "server/tiers/scope_lists.h"
#include "server/tiers/storage_backend.h"
#include "server/tiers/write_request_queue.h"

namespace kvkeep {

// Each slot is indexed, reserved by the writer, or free. A free slot is stale if it may still
// contain a page's bytes. Thread-safe.
class TierIndex {
 public:
  // Indexes the valid entries of `slot_table` that belong to a pool with this `identity`. After
  // construction, only the writer thread changes `slot_table`.
  TierIndex(absl::Span<SlotEntry> slot_table, const std::string& identity, EvictionKind eviction);

  static bool IsObsolete(std::optional<int32_t> label) { return label == ReuseModel::kLabelCount; }

  // `observer` is called with `mutex_` held, and receives slot i as page i + 1.
  void AddObserver(PageObserver& observer) ABSL_LOCKS_EXCLUDED(mutex_);
  bool ContainsKey(const PageKey& key) const ABSL_LOCKS_EXCLUDED(mutex_);
  // Sets `stored`, `saved`, `loaded`, `missed`, `failed` and `problem`.
  void FillStatus(v1::TierStatus& status) const ABSL_LOCKS_EXCLUDED(mutex_);
  // Records `status` as the tier's problem, or clears the problem if `status` is OK. Logs a new
  // problem.
  void ReportStatus(const absl::Status& status) ABSL_LOCKS_EXCLUDED(mutex_);

  // References, until EndRead, the slot of each of `pages` that the tier has and that is not loaded
  // yet. Appends each such page to `matched_loads`, and returns the corresponding copies.
  std::vector<SlotCopy> BeginRead(absl::Span<PageLoad> pages, std::vector<PageLoad*>& matched_loads)
      ABSL_LOCKS_EXCLUDED(mutex_);
  // Releases the slots of `copies`, and unindexes the corrupt ones.
  void EndRead(absl::Span<const SlotCopy> copies) ABSL_LOCKS_EXCLUDED(mutex_);
  // Unindexes the pages of `scope`, or all pages, and returns their number. Their slots become
  // stale.
  int64_t DropPages(std::optional<ScopeTag> scope) ABSL_LOCKS_EXCLUDED(mutex_);

  // Only the writer thread calls the following methods.

  // Records a use of the requested page and returns its slot, or std::nullopt if it is not indexed.
  std::optional<int32_t> TouchPage(const WriteRequest& request) ABSL_LOCKS_EXCLUDED(mutex_);
  // Returns the number of free slots plus the number of slots with obsolete pages, which are
  // evicted first.
  int64_t CountReclaimableSlots() const ABSL_LOCKS_EXCLUDED(mutex_);
  // Reserves up to `count` slots, evicting pages if necessary, and returns them in ascending order.
  // The result is empty if loads reference every slot. A slot for which `find_protected` returns a
  // request keeps its page, and is not evicted until ReleaseProtectedSlots.
  std::vector<int32_t> ReserveSlots(int64_t count,
                                    absl::FunctionRef<const WriteRequest*(int32_t)> find_protected)
      ABSL_LOCKS_EXCLUDED(mutex_);
  void ReleaseProtectedSlots() ABSL_LOCKS_EXCLUDED(mutex_);
  // Stores the key of `page` in the entry of the reserved `slot`, with the entry marked invalid.
  SlotCopy BeginWrite(int32_t slot, const KeyedPage& page);
  // Validates and indexes each slot whose copy succeeded and whose request is still current; the
  // other slots become stale. EndWrite is atomic, so a DropPages that follows the pool's drop
  // misses no page.
  void EndWrite(absl::Span<const SlotCopy> copies, absl::Span<const WriteRequest> requests,
                const WriteRequestQueue& queue) ABSL_LOCKS_EXCLUDED(mutex_);
  void RecordUnwrittenPages(int64_t missed_count, int64_t failed_count) ABSL_LOCKS_EXCLUDED(mutex_);
  // Returns the stale slots in ascending order. They remain stale until MarkDiscarded.
  std::vector<int32_t> ListStaleSlots() ABSL_LOCKS_EXCLUDED(mutex_);
  void MarkDiscarded(absl::Span<const int32_t> slots) ABSL_LOCKS_EXCLUDED(mutex_);

 private:
  struct SlotFlags {
    bool is_in_use : 1 = false;  // True until the pool releases the page; suppresses hit counting.
    bool is_obsolete : 1 = false;
    bool is_stale : 1 = false;
    bool is_listed_as_stale : 1 = false;
  };

  uint64_t ComputeEntryChecksum(int32_t slot) const;
  void AcquireSlot(PageId id) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void SetLabel(PageId id, std::optional<int32_t> label) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void SetObsolete(PageId id, bool is_obsolete) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void MarkStale(PageId id) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  const absl::Span<SlotEntry> slot_table_;
  const uint64_t identity_hash_;

  // `mutex_` is acquired after the pool's `state_mutex`, and is never held during I/O.
  mutable absl::Mutex mutex_;
  ScopeLists scopes_ ABSL_GUARDED_BY(mutex_);
  PageAllocator slots_ ABSL_GUARDED_BY(mutex_);  // Slot i is page i + 1.
  PageArray<SlotFlags> flags_ ABSL_GUARDED_BY(mutex_);
  std::vector<int32_t> stale_slots_ ABSL_GUARDED_BY(mutex_);  // Slots with `is_listed_as_stale`.
  std::vector<PageId> protected_slots_ ABSL_GUARDED_BY(mutex_);
  int64_t obsolete_count_ ABSL_GUARDED_BY(mutex_) = 0;
  uint64_t use_count_ ABSL_GUARDED_BY(mutex_) = 0;  // The highest `last_use_stamp`.
  v1::TierStatus counts_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace kvkeep
