#include "server/cache/pages/page_allocator.h"

#include <algorithm>
#include <cstdlib>
#include <functional>
#include <ranges>

#include "kernels/base/status_macros.h"

namespace kvkeep {

PageAllocator::PageAllocator(int32_t capacity, EvictionKind eviction, int32_t page_limit)
    : capacity_(capacity),
      is_elastic_(page_limit != 0),
      page_limit_(is_elastic_ ? page_limit : capacity),
      states_(capacity),
      index_(capacity),
      policy_(eviction, capacity) {
  free_pages_.reserve(capacity);
  for (int32_t number = page_limit_; number > 0; --number) free_pages_.push_back(PageId{number});
}

void PageAllocator::AddObserver(PageObserver& observer) {
  observers_.push_back(&observer);
  for (const PageId page : policy_.ListQueuedPages()) {
    observer.OnPageIndexed(GetKeyedPage(page));
    observer.OnPageEvictable(GetKeyedPage(page), policy_.label(page));
  }
  for (int32_t number = 1; number <= capacity_; ++number) {
    const PageId page{number};
    if (IsIndexed(page) && IsReferenced(page)) observer.OnPageIndexed(GetKeyedPage(page));
  }
  observer.FlushChanges();
}

PageCounts PageAllocator::GetCounts() const {
  const int64_t capacity = page_limit_ + over_limit_page_count_;
  return {.capacity = capacity,
          .free = std::ssize(free_pages_),
          .held = capacity - available_page_count() - quarantined_page_count_,
          .cached = cached_page_count_,
          .quarantined = quarantined_page_count_};
}

void PageAllocator::AllocatePages(absl::Span<PageId> pages) {
  const size_t free_count = std::min(pages.size(), free_pages_.size());
  std::copy_n(free_pages_.rbegin(), free_count, pages.begin());
  free_pages_.resize(free_pages_.size() - free_count);
  if (free_count < pages.size()) EvictPages(pages.subspan(free_count));
  for (const PageId page : pages) states_[page] = {.ref_count = 1};
  for (PageObserver* observer : observers_) observer->OnPagesAllocated(pages);
}

void PageAllocator::EvictPages(absl::Span<PageId> victims) {
  policy_.SelectVictims(victims);
  // A three-stage software pipeline: prefetch a victim's key, prefetch the hash table slots for
  // that key, then erase the victim.
  const int64_t count = std::ssize(victims);
  for (int64_t i = 0; i < count + 2 * kPrefetchDistance; ++i) {
    if (i < count) index_.PrefetchEntry(victims[i]);
    if (const int64_t j = i - kPrefetchDistance; j >= 0 && j < count) {
      index_.PrefetchSlot(index_.key(victims[j]));
      policy_.PrefetchGhostEntry(index_.key(victims[j]));
    }
    if (const int64_t j = i - 2 * kPrefetchDistance; j >= 0) {
      index_.ErasePage(victims[j]);
      policy_.RecordEviction(victims[j], index_.key(victims[j]));
      NotifyObservers(&PageObserver::OnPageUnindexed, victims[j]);
    }
  }
  cached_page_count_ -= count;
  evicted_page_count_ += count;
}

bool PageAllocator::IncrementRefCount(PageId page) {
  PageState& state = states_[page];
  quarantined_page_count_ -= state.is_quarantined();
  const bool was_cached = state.ref_count++ == 0;
  cached_page_count_ -= was_cached;
  return was_cached;
}

void PageAllocator::AddRef(PageId page) {
  if (IncrementRefCount(page)) policy_.DequeuePage(page);
}

void PageAllocator::AddHitRefs(absl::Span<const PageId> pages) {
  for (const PageId page : pages) policy_.RecordHit(page, /*is_queued=*/IncrementRefCount(page));
}

void PageAllocator::ReleaseRef(PageId page) {
  PageState& state = states_[page];
  if (--state.ref_count > 0) {
    quarantined_page_count_ += state.is_quarantined();
  } else if (ToPageNumber(page) > page_limit_) {
    --over_limit_page_count_;
    if (!state.is_indexed) return;
    state.ref_count = 1;  // Prevents UnindexPage from adding the page to the free list.
    UnindexPage(page);
    state.ref_count = 0;
  } else if (state.is_indexed) {
    policy_.EnqueuePage(page);
    ++cached_page_count_;
    for (PageObserver* observer : observers_) {
      observer->OnPageEvictable(GetKeyedPage(page), policy_.label(page));
    }
  } else {
    free_pages_.push_back(page);
  }
}

void PageAllocator::ReleaseRefsInReverse(absl::Span<const PageId> pages) {
  for (const PageId page : std::views::reverse(pages)) ReleaseRef(page);
}

void PageAllocator::QuarantineRef(PageId page) {
  ++states_[page].quarantined_ref_count;
  quarantined_page_count_ += states_[page].is_quarantined();
}

void PageAllocator::UnquarantineRef(PageId page) {
  quarantined_page_count_ -= states_[page].is_quarantined();
  --states_[page].quarantined_ref_count;
}

void PageAllocator::IndexPage(PageId page, const PageKey& key, ScopeTag scope) {
  if (IsIndexed(page) || ToPageNumber(page) > page_limit_) return;
  const PageId duplicate = index_.InsertPage(page, key, scope);
  if (duplicate == kNoPage) {
    policy_.AddPage(page, key);
  } else {
    if (IsReferenced(duplicate)) return;
    policy_.ReplacePage(duplicate, page);
    EraseFromIndex(duplicate);
    index_.InsertPage(page, key, scope);
  }
  MarkIndexed(page);
}

void PageAllocator::MarkIndexed(PageId page) {
  states_[page].is_indexed = true;
  NotifyObservers(&PageObserver::OnPageIndexed, page);
}

void PageAllocator::EraseFromIndex(PageId page) {
  index_.ErasePage(page);
  states_[page].is_indexed = false;
  NotifyObservers(&PageObserver::OnPageUnindexed, page);
  if (IsReferenced(page)) return;
  --cached_page_count_;
  free_pages_.push_back(page);
}

void PageAllocator::UnindexPage(PageId page) {
  if (!IsReferenced(page)) policy_.DequeuePage(page);
  policy_.RemovePage(page);
  EraseFromIndex(page);
}

int64_t PageAllocator::UnindexScope(std::optional<ScopeTag> scope) {
  int64_t unindexed_count = 0;
  for (int32_t number = capacity_; number > 0; --number) {
    const PageId page{number};
    if (!IsIndexed(page) || (scope && index_.scope(page) != *scope)) continue;
    UnindexPage(page);
    ++unindexed_count;
  }
  return unindexed_count;
}

std::vector<PageId> PageAllocator::SetPageLimit(int32_t page_limit) {
  if (page_limit <= page_limit_) return LowerPageLimit(page_limit);
  std::vector<PageId> added_pages;
  for (int32_t number = page_limit; number > page_limit_; --number) {
    if (IsReferenced(PageId{number})) {
      --over_limit_page_count_;
    } else {
      added_pages.push_back(PageId{number});
    }
  }
  free_pages_.insert_range(free_pages_.begin(), added_pages);
  page_limit_ = page_limit;
  return {};
}

std::vector<PageId> PageAllocator::LowerPageLimit(int32_t page_limit) {
  const auto is_over_limit = [page_limit](PageId page) { return ToPageNumber(page) > page_limit; };
  std::vector<PageId> referenced_pages;
  // The number of indexed pages above the page limit, minus the number of free pages within the
  // limit.
  int64_t excess = std::ranges::count_if(free_pages_, is_over_limit) - std::ssize(free_pages_);
  for (int32_t number = page_limit + 1; number <= capacity_; ++number) {
    const PageId page{number};
    excess += IsIndexed(page);
    if (IsIndexed(page) && IsReferenced(page)) referenced_pages.push_back(page);
  }
  // The policy selects victims regardless of their ids: a victim within the limit frees a
  // destination page, and a victim above it needs no relocation.
  std::vector<PageId> victims(std::clamp<int64_t>(excess, 0, cached_page_count_));
  EvictPages(absl::MakeSpan(victims));
  for (const PageId page : victims) states_[page] = {};
  free_pages_.append_range(victims);
  std::erase_if(free_pages_, is_over_limit);

  std::vector<PageId> pages_to_relocate = policy_.ListQueuedPages();
  std::erase_if(pages_to_relocate, std::not_fn(is_over_limit));
  pages_to_relocate.append_range(referenced_pages);
  for (const PageId page : pages_to_relocate) AddRef(page);
  for (; page_limit_ > page_limit; --page_limit_) {
    over_limit_page_count_ += IsReferenced(PageId{page_limit_});
  }
  return pages_to_relocate;
}

bool PageAllocator::RelocatePage(PageId source, PageId destination) {
  if (!IsIndexed(source) || ToPageNumber(destination) > page_limit_) return false;
  const KeyedPage entry = GetKeyedPage(source);
  policy_.RelocatePage(source, destination);
  EraseFromIndex(source);
  index_.InsertPage(destination, entry.key, entry.scope);
  MarkIndexed(destination);
  return true;
}

void PageAllocator::MarkObsolete(PageId page) {
  if (policy_.IsShared(page)) return;
  AddRef(page);
  policy_.MarkObsolete(page);
  ReleaseRef(page);
}

void PageAllocator::MarkShared(PageId page) {
  AddRef(page);
  policy_.MarkShared(page);
  ReleaseRef(page);
}

void PageAllocator::SetPriority(PageId page, int32_t priority) {
  AddRef(page);
  policy_.SetPriority(page, priority);
  ReleaseRef(page);
}

void PageAllocator::PrefetchIndexPage(PageId page, const PageKey& key) const {
  index_.PrefetchEntry(page);
  policy_.PrefetchNode(page);
  index_.PrefetchSlot(key);
  policy_.PrefetchGhostEntry(key);
}

absl::Status PageAllocator::CheckInvariants(const PageArray<PageRefCounts>& expected_refs) const {
  const std::vector<PageId> queued_pages = policy_.ListQueuedPages();
  PageArray<int32_t> free_list_entries(capacity_);
  PageArray<int32_t> queue_entries(capacity_);
  for (const PageId page : free_pages_) ++free_list_entries[page];
  for (const PageId page : queued_pages) ++queue_entries[page];
  if (free_list_entries[kNoPage] != 0 || expected_refs[kNoPage].total != 0) {
    return Internal("padding page 0 has %d free list entries and %d references; expected none",
                    free_list_entries[kNoPage], expected_refs[kNoPage].total);
  }

  int64_t indexed_count = 0;
  int64_t quarantined_count = 0;
  int64_t over_limit_count = 0;
  for (int32_t number = 1; number <= capacity_; ++number) {
    const PageId page{number};
    const PageState& state = states_[page];
    if (PageRefCounts{state.ref_count, state.quarantined_ref_count} != expected_refs[page]) {
      return Internal("page %d has %d references (%d quarantined), but its owners have %d (%d)",
                      number, state.ref_count, int32_t{state.quarantined_ref_count},
                      expected_refs[page].total, expected_refs[page].quarantined);
    }
    const bool is_unreferenced = state.ref_count == 0;
    const bool is_cached = is_unreferenced && state.is_indexed;
    if (free_list_entries[page] != (is_unreferenced && !is_cached && number <= page_limit_) ||
        queue_entries[page] != is_cached || (is_cached && number > page_limit_)) {
      return Internal("page %d has %d references, %d free list entries and %d queue entries",
                      number, state.ref_count, free_list_entries[page], queue_entries[page]);
    }
    if (state.is_indexed && FindPage(index_.key(page)) != page) {
      return Internal("page %d is indexed, but a lookup of its key does not return it", number);
    }
    indexed_count += state.is_indexed;
    quarantined_count += state.is_quarantined();
    over_limit_count += !is_unreferenced && number > page_limit_;
  }
  if (over_limit_count != over_limit_page_count_) {
    return Internal("%d pages above the page limit are referenced, but the counter is %d",
                    over_limit_count, over_limit_page_count_);
  }
  if (indexed_count != index_.CountPages() || cached_page_count_ != std::ssize(queued_pages) ||
      quarantined_page_count_ != quarantined_count) {
    return Internal(
        "%d pages are indexed, %d cached and %d quarantined, but the counters are %d, %d and %d",
        indexed_count, queued_pages.size(), quarantined_count, index_.CountPages(),
        cached_page_count_, quarantined_page_count_);
  }
  return absl::OkStatus();
}

void PageAllocator::SerializeState(Archive& archive, const PageArray<PageRefCounts>& refs) {
  struct IndexEntry {
    PageKey key;
    ScopeTag scope = {};
  };
  std::vector<PageId> indexed_pages;
  std::vector<IndexEntry> entries;
  std::vector<int8_t> priorities;
  std::vector<PageId> queued_pages = policy_.ListQueuedPages();
  for (int32_t number = 1; number <= capacity_; ++number) {
    const PageId page{number};
    if (!IsIndexed(page)) continue;
    indexed_pages.push_back(page);
    entries.push_back({index_.key(page), index_.scope(page)});
    priorities.push_back(static_cast<int8_t>(policy_.priority(page)));
  }
  if (is_elastic_) archive.SerializeInt(page_limit_, 1, capacity_);
  archive.SerializeCounter(evicted_page_count_);
  archive.SerializePages(free_pages_);
  archive.SerializePages(indexed_pages);
  archive.SerializeArray(entries);
  archive.SerializeArray(priorities);
  archive.SerializePages(queued_pages);
  const size_t count = indexed_pages.size();
  archive.CheckCondition(entries.size() == count && priorities.size() == count,
                         "the index has %d pages, but %d keys and %d priorities", count,
                         entries.size(), priorities.size());

  if (archive.is_loading()) {
    for (size_t i = 0; i < count && archive.ok(); ++i) {
      if (i + kPrefetchDistance < count) index_.PrefetchSlot(entries[i + kPrefetchDistance].key);
      const PageId page = indexed_pages[i];
      const bool is_inserted = !IsIndexed(page) && std::abs(priorities[i]) <= kMaxPriority &&
                               index_.InsertPage(page, entries[i].key, entries[i].scope) == kNoPage;
      if (archive.CheckCondition(is_inserted,
                                 "indexed page %d is a duplicate or has the invalid priority %d",
                                 ToPageNumber(page), priorities[i])) {
        states_[page].is_indexed = true;
        policy_.RestorePage(page, priorities[i]);
      }
    }
    RestoreRefCounts(refs);
    cached_page_count_ = std::ssize(queued_pages);
    PageArray<uint8_t> queue_entries(capacity_);
    for (const PageId page : queued_pages) {
      archive.CheckCondition(queue_entries[page]++ == 0, "page %d is queued for eviction twice",
                             ToPageNumber(page));
    }
  }
  if (archive.ok()) policy_.SerializeState(archive, indexed_pages, queued_pages);
}

void PageAllocator::RestoreRefCounts(const PageArray<PageRefCounts>& refs) {
  for (int32_t number = 1; number <= capacity_; ++number) {
    const PageId page{number};
    PageState& state = states_[page];
    state.ref_count = refs[page].total;
    state.quarantined_ref_count = refs[page].quarantined;
    quarantined_page_count_ += state.is_quarantined();
    over_limit_page_count_ += state.ref_count > 0 && number > page_limit_;
  }
}

}  // namespace kvkeep
