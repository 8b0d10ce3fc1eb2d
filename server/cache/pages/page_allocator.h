// A reference-counting page allocator with a prefix index and an eviction policy.
#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "absl/status/status.h"
#include "absl/types/span.h"
#include "server/cache/base/archive.h"
#include "server/cache/base/page_array.h"
#include "server/cache/eviction/eviction_policy.h"
#include "server/cache/index/prefix_index.h"
#include "server/cache/pages/page_observer.h"

namespace kvkeep {

struct PageRefCounts {
  int32_t total = 0;
  int32_t quarantined = 0;  // References kept only for cancelled steps that may still be running.
  friend bool operator==(const PageRefCounts&, const PageRefCounts&) = default;
};

// Not thread-safe. Every page is in exactly one state, so the four counts sum to the capacity:
//   free --AllocatePages--> held --last ReleaseRef--> cached if it is indexed, otherwise free
//   cached --AddRef or AllocatePages--> held --QuarantineRef of every reference--> quarantined
// A page above page_limit() counts toward the capacity only while it is held or quarantined.
class PageAllocator {
 public:
  // A nonzero `page_limit` makes the allocator elastic, and is the initial number of usable pages.
  PageAllocator(int32_t capacity, EvictionKind eviction, int32_t page_limit = 0);

  // Registers `observer`, and immediately reports the currently indexed pages to it.
  void AddObserver(PageObserver& observer);
  void NotifyPageTokens(const TokenHistory& history, int32_t begin, int32_t end) const {
    for (PageObserver* observer : observers_) observer->OnPageTokens(history, begin, end);
  }
  void NotifyLeasedPageTokens(const LeasedPageTokens& page) const {
    for (PageObserver* observer : observers_) observer->OnLeasedPageTokens(page);
  }
  void FlushObservers() const {
    for (PageObserver* observer : observers_) observer->FlushChanges();
  }

  PageCounts GetCounts() const;
  // The number of pages that are free or evictable.
  int64_t available_page_count() const { return std::ssize(free_pages_) + cached_page_count_; }
  int64_t indexed_page_count() const { return index_.size(); }
  int64_t evicted_page_count() const { return evicted_page_count_; }
  int32_t page_limit() const { return page_limit_; }

  // Fills `pages` with new pages that have one reference each, evicting cached pages if too few are
  // free. REQUIRES: pages.size() <= available_page_count().
  void AllocatePages(absl::Span<PageId> pages);
  // Adds a reference to `page`, which must be referenced or indexed.
  void AddRef(PageId page);
  // Adds a reference to each of the indexed `pages`, and records a prefix hit on it.
  void AddHitRefs(absl::Span<const PageId> pages);
  // Adds a reference to an indexed page that a prefix load found, and that an admission will hit.
  void AddLoadRef(PageId page) {
    if (IncrementRefCount(page)) policy_.DequeueReusedPage(page);
  }
  void ReleaseRef(PageId page);
  // Releases one reference to each of `pages` from last to first, so that a prefix is evicted
  // starting at its end.
  void ReleaseRefsInReverse(absl::Span<const PageId> pages);
  // Marks or unmarks one reference to `page`. A quarantined reference must not be released.
  void QuarantineRef(PageId page);
  void UnquarantineRef(PageId page);

  bool IsValidPage(PageId page) const {
    return ToPageNumber(page) > 0 && ToPageNumber(page) <= capacity_;
  }
  bool IsReferenced(PageId page) const { return states_[page].ref_count > 0; }
  bool IsIndexed(PageId page) const { return states_[page].is_indexed; }
  // Returns whether `page` has exactly one reference and is not indexed.
  bool IsWritable(PageId page) const { return states_[page].ref_count == 1 && !IsIndexed(page); }

  // Returns the indexed page that has `key`, or kNoPage.
  PageId FindPage(const PageKey& key) const { return index_.FindPage(key); }
  KeyedPage GetKeyedPage(PageId page) const { return {page, index_.key(page), index_.scope(page)}; }
  // Indexes the referenced `page`, unless it is indexed already or another referenced page has
  // `key`. An unreferenced page that has `key` is freed.
  void IndexPage(PageId page, const PageKey& key, ScopeTag scope);
  void UnindexPage(PageId page);
  // Unindexes the pages of `scope`, or all pages, and returns their count. Linear in the capacity.
  int64_t UnindexScope(std::optional<ScopeTag> scope);
  // Returns whether `key` is in the index or in the eviction policy's ghost cache.
  bool WasIndexed(const PageKey& key) const {
    return FindPage(key) != kNoPage || policy_.WasEvicted(key);
  }

  // Sets the number of usable pages. Lowering the limit evicts the pages that no longer fit, then
  // adds a reference to the remaining indexed pages above `page_limit` and returns them: the cached
  // pages by increasing priority, then the held pages. Each returned page is unindexed when its
  // last reference is released, unless RelocatePage has moved it.
  std::vector<PageId> SetPageLimit(int32_t page_limit);
  // Moves the index entry of `source` to its copy `destination`; both must be referenced. Returns
  // false and changes nothing if `source` is no longer indexed or `destination` is above the limit.
  bool RelocatePage(PageId source, PageId destination);

  // LabelPages, SetLabel, RecordLoad and EnableObsoletePageTracking call the EvictionPolicy methods
  // of the same names.
  void LabelPages(absl::Span<const absl::Span<const PageId>> page_tables, bool preempted) {
    policy_.LabelPages(page_tables, preempted);
  }
  void SetLabel(PageId page, std::optional<int32_t> label) { policy_.SetLabel(page, label); }
  void RecordLoad(PageId page) { policy_.RecordLoad(page); }
  void EnableObsoletePageTracking() { policy_.EnableObsoletePageTracking(); }
  // MarkObsolete, MarkShared and SetPriority also call the policy, and accept any indexed page,
  // whether it is referenced or not.
  void MarkObsolete(PageId page);
  void MarkShared(PageId page);
  void SetPriority(PageId page, int32_t priority);

  // The Prefetch methods load the memory that FindPage and IndexPage access.
  void PrefetchFind(const PageKey& key) const { index_.PrefetchSlot(key); }
  void PrefetchIndexPage(PageId page, const PageKey& key) const;

  // Returns the first violated invariant. `expected_refs` has the references that the pages' owners
  // report. Linear in the capacity.
  absl::Status CheckInvariants(const PageArray<PageRefCounts>& expected_refs) const;
  // Reference counts are not stored; loading copies them from `refs`.
  void SerializeState(Archive& archive, const PageArray<PageRefCounts>& refs);

 private:
  struct PageState {
    bool is_quarantined() const { return ref_count != 0 && ref_count == quarantined_ref_count; }

    int32_t ref_count = 0;
    int32_t quarantined_ref_count : 31 = 0;
    bool is_indexed : 1 = false;
  };

  // Evicts `victims.size()` pages and stores their ids in `victims`.
  void EvictPages(absl::Span<PageId> victims);
  // Returns whether `page` was cached, in which case the caller must dequeue it from the policy.
  bool IncrementRefCount(PageId page);
  void MarkIndexed(PageId page);
  // Removes `page` from the index, and frees it if it is unreferenced. The policy must no longer
  // track it.
  void EraseFromIndex(PageId page);
  std::vector<PageId> LowerPageLimit(int32_t page_limit);
  void RestoreRefCounts(const PageArray<PageRefCounts>& refs);
  void NotifyObservers(void (PageObserver::*callback)(const KeyedPage&), PageId page) const {
    for (PageObserver* observer : observers_) (observer->*callback)(GetKeyedPage(page));
  }

  int32_t capacity_;
  bool is_elastic_;
  int32_t page_limit_;
  int64_t over_limit_page_count_ = 0;  // Referenced pages above `page_limit_`.
  std::vector<PageObserver*> observers_;
  PageArray<PageState> states_;
  std::vector<PageId> free_pages_;  // The free list, in LIFO order.
  PrefixIndex index_;
  EvictionPolicy policy_;
  int64_t cached_page_count_ = 0;
  int64_t quarantined_page_count_ = 0;
  int64_t evicted_page_count_ = 0;
};

}  // namespace kvkeep
