#include "server/cache/pages/client_lease.h"

#include <algorithm>
#include <functional>
#include <ranges>
#include <utility>

#include "absl/container/flat_hash_set.h"
#include "kernels/base/status_macros.h"

namespace kvkeep {

std::optional<uint64_t> ClientLease::FindOldestFence() const {
  if (pending_operations_.empty()) return std::nullopt;
  const uint64_t fence = pending_operations_.begin()->first;
  return fence == kClosingFence ? std::nullopt : std::optional(fence);
}

std::set<ScopeTag> ClientLease::ListScopes() const {
  std::set<ScopeTag> scopes;
  for (const auto& [page, leased] : pages_) {
    if (leased.state != PageState::kWritable) scopes.insert(leased.scope);
  }
  return scopes;
}

void ClientLease::AddWritablePage(PageId page, int64_t time) {
  pages_[page] = {.time = time, .ref_count = 1};
  ++ref_count_;
}

void ClientLease::AddSharedPage(PageId page, int64_t time) {
  const KeyedPage entry = allocator_.GetKeyedPage(page);
  LeasedPage& leased = pages_[page];
  leased = {entry.key, entry.scope, time, leased.ref_count + 1, PageState::kShared};
  ++ref_count_;
}

absl::Status ClientLease::ValidatePublication(absl::Span<const PageId> pages) const {
  absl::flat_hash_set<PageId> listed_pages(pages.size());
  for (const PageId page : pages) {
    const auto entry = pages_.find(page);
    if (entry == pages_.end()) {
      return FailedPrecondition("cannot publish page %d: this client has not allocated it",
                                ToPageNumber(page));
    }
    if (entry->second.state != PageState::kWritable) {
      return FailedPrecondition("cannot publish page %d: it is already published",
                                ToPageNumber(page));
    }
    if (!listed_pages.insert(page).second) {
      return InvalidArgument("cannot publish page %d under two keys", ToPageNumber(page));
    }
  }
  return absl::OkStatus();
}

absl::Status ClientLease::ValidateRelease(absl::Span<const PageId> pages) const {
  absl::flat_hash_map<PageId, int32_t> release_counts(std::min(pages.size(), pages_.size()));
  for (const PageId page : pages) {
    const auto entry = pages_.find(page);
    if (entry == pages_.end()) {
      return FailedPrecondition("cannot release page %d: this client does not lease it",
                                ToPageNumber(page));
    }
    if (++release_counts[page] > entry->second.ref_count) {
      return FailedPrecondition(
          "cannot release page %d more than %d times, which is this client's reference count",
          ToPageNumber(page), entry->second.ref_count);
    }
  }
  return absl::OkStatus();
}

absl::Status ClientLease::CheckPendingLimit() const {
  if (pending_release_count_ < kMaxPendingReleases) return absl::OkStatus();
  return ResourceExhausted(
      "the client has reached the limit of %d releases that wait for a fence; check that its "
      "workers signal fence %d",
      kMaxPendingReleases, pending_operations_.begin()->first);
}

void ClientLease::PublishPage(const KeyedPage& page, const std::optional<PageKey>& parent_key,
                              uint64_t fence, int64_t drop_time, int64_t time) {
  LeasedPage& leased = pages_.at(page.page);
  const bool is_invalid =
      leased.time < drop_time || (parent_key && invalidated_page_counts_.contains(*parent_key));
  leased = {page.key, page.scope, time, leased.ref_count, PageState::kShared};
  if (is_invalid) return MarkInvalidated(leased);
  if (fence != 0 && binding_ != WorkerBinding::kComplete) return;
  if (IsFenceComplete(fence)) return IndexUnlessDuplicate(page);
  allocator_.AddRef(page.page);
  allocator_.QuarantineRef(page.page);
  pending_operations_[fence].publications.push_back(page);
}

void ClientLease::MarkInvalidated(LeasedPage& page) {
  page.state = PageState::kInvalidated;
  ++invalidated_page_counts_[page.key];
}

void ClientLease::IndexUnlessDuplicate(const KeyedPage& page) {
  if (allocator_.FindPage(page.key) == kNoPage) {
    allocator_.IndexPage(page.page, page.key, page.scope);
  }
}

void ClientLease::ReleasePages(absl::Span<const PageId> pages, ReleaseHint hint, uint64_t fence) {
  RemoveRefs(pages);
  if (IsFenceComplete(fence)) return ReleaseRefs(pages, hint);
  QuarantineRefs({{pages.begin(), pages.end()}, hint}, fence);
}

void ClientLease::RemoveRefs(absl::Span<const PageId> pages) {
  for (const PageId page : pages) {
    const auto entry = pages_.find(page);
    LeasedPage& leased = entry->second;
    if (--leased.ref_count > 0) continue;
    if (leased.state == PageState::kInvalidated && --invalidated_page_counts_[leased.key] == 0) {
      invalidated_page_counts_.erase(leased.key);
    }
    pages_.erase(entry);
  }
  ref_count_ -= std::ssize(pages);
}

void ClientLease::QuarantineRefs(Release release, uint64_t fence) {
  for (const PageId page : release.pages) allocator_.QuarantineRef(page);
  pending_page_count_ += std::ssize(release.pages);
  ++pending_release_count_;
  pending_operations_[fence].releases.push_back(std::move(release));
}

void ClientLease::ReleaseRefs(absl::Span<const PageId> pages, ReleaseHint hint) {
  // The eviction policy expects a sequence's pages in token order.
  const auto is_indexed = [this](PageId page) { return allocator_.IsIndexed(page); };
  const auto indexed_pages =
      pages | std::views::reverse | std::views::filter(is_indexed) | std::ranges::to<std::vector>();
  if (hint == ReleaseHint::kEvictFirst) {
    for (const PageId page : indexed_pages) allocator_.MarkObsolete(page);
  } else if (!indexed_pages.empty()) {
    allocator_.LabelPages({indexed_pages}, hint == ReleaseHint::kPreempted);
  }
  for (const PageId page : pages) allocator_.ReleaseRef(page);
}

void ClientLease::CompleteFence(uint64_t fence) {
  completed_fence_ = std::clamp(fence, completed_fence_, kMaxFence);
  ApplyPendingOperations(completed_fence_);
}

void ClientLease::ApplyPendingOperations(uint64_t max_fence) {
  while (!pending_operations_.empty() && pending_operations_.begin()->first <= max_fence) {
    const auto node = pending_operations_.extract(pending_operations_.begin());
    for (const KeyedPage& page : node.mapped().publications) {
      IndexUnlessDuplicate(page);
      allocator_.UnquarantineRef(page.page);
      allocator_.ReleaseRef(page.page);
    }
    for (const Release& release : node.mapped().releases) {
      for (const PageId page : release.pages) allocator_.UnquarantineRef(page);
      ReleaseRefs(release.pages, release.hint);
      pending_page_count_ -= std::ssize(release.pages);
      --pending_release_count_;
    }
  }
}

void ClientLease::DiscardPublications(std::optional<ScopeTag> scope) {
  for (auto& [fence, operations] : pending_operations_) {
    std::erase_if(operations.publications, [&](const KeyedPage& page) {
      if (scope && page.scope != *scope) return false;
      allocator_.UnquarantineRef(page.page);
      allocator_.ReleaseRef(page.page);
      return true;
    });
  }
  std::erase_if(pending_operations_, [](const auto& entry) {
    return entry.second.publications.empty() && entry.second.releases.empty();
  });
}

void ClientLease::SetBinding(WorkerBinding binding) {
  binding_ = binding;
  if (binding != WorkerBinding::kComplete) DiscardPublications(std::nullopt);
  if (binding != WorkerBinding::kAllRemoved) return;
  ApplyPendingOperations(kMaxFence);
  completed_fence_ = 0;  // The fences of the next workers start again at 0.
}

void ClientLease::InvalidatePages(std::optional<ScopeTag> scope) {
  for (auto& [page, leased] : pages_) {
    if (leased.state == PageState::kShared && scope.value_or(leased.scope) == leased.scope) {
      MarkInvalidated(leased);
    }
  }
  DiscardPublications(scope);
}

void ClientLease::CloseLease() {
  // Later pages usually continue earlier ones, so they are released, and evicted, first.
  std::vector<std::pair<int64_t, PageId>> timed_pages;
  for (const auto& [page, leased] : pages_) {
    timed_pages.insert(timed_pages.end(), leased.ref_count, {leased.time, page});
  }
  std::ranges::sort(timed_pages, std::greater());
  Release release = {timed_pages | std::views::values | std::ranges::to<std::vector>()};
  RemoveRefs(release.pages);
  QuarantineRefs(std::move(release), kClosingFence);
}

void ClientLease::ReleaseAllPages() {
  DiscardPublications(std::nullopt);
  ApplyPendingOperations(kClosingFence);
}

void ClientLease::CountRefs(PageArray<PageRefCounts>& refs) const {
  for (const auto& [page, leased] : pages_) refs[page].total += leased.ref_count;
  const auto count_quarantined_ref = [&](PageId page) {
    ++refs[page].total;
    ++refs[page].quarantined;
  };
  for (const auto& [fence, operations] : pending_operations_) {
    for (const KeyedPage& page : operations.publications) count_quarantined_ref(page.page);
    for (const Release& release : operations.releases) {
      std::ranges::for_each(release.pages, count_quarantined_ref);
    }
  }
}

void ClientLease::SerializeState(Archive& archive) {
  archive.SerializeRaw(completed_fence_);
  archive.CheckCondition(completed_fence_ <= kMaxFence, "a lease has the invalid fence %d",
                         completed_fence_);
  archive.SerializeEnum(binding_, WorkerBinding::kAllRemoved);
  SerializePages(archive);
  archive.SerializeMap(pending_operations_, [&](PendingOperations& operations) {
    SerializeOperations(archive, operations);
  });
}

void ClientLease::SerializePages(Archive& archive) {
  std::vector<PageId> page_ids = ListSortedKeys(pages_);
  archive.SerializePages(page_ids);
  for (const PageId page : page_ids) {
    if (!archive.CheckCondition(!pages_.contains(page), "a lease has page %d twice",
                                ToPageNumber(page))) {
      return;
    }
    LeasedPage& leased = pages_[page];
    archive.SerializeRaw(leased.key, leased.scope);
    archive.SerializeCounter(leased.time);
    archive.SerializeInt(leased.ref_count, 1, kMaxLeaseRefs);
    archive.SerializeEnum(leased.state, PageState::kInvalidated);
    if (!archive.is_loading()) continue;
    ref_count_ += leased.ref_count;
    if (leased.state == PageState::kInvalidated) MarkInvalidated(leased);
  }
}

void ClientLease::SerializeOperations(Archive& archive, PendingOperations& operations) {
  archive.SerializeElements(operations.publications, [&](KeyedPage& page) {
    archive.SerializePage(page.page);
    archive.SerializeRaw(page.key, page.scope);
  });
  archive.SerializeElements(operations.releases, [&](Release& release) {
    archive.SerializePages(release.pages);
    archive.SerializeEnum(release.hint, ReleaseHint::kEvictFirst);
    if (!archive.is_loading()) return;
    pending_page_count_ += std::ssize(release.pages);
    ++pending_release_count_;
  });
}

}  // namespace kvkeep
