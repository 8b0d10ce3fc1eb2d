#include "server/cache/pages/lease_table.h"

#include <algorithm>
#include <ranges>

#include "kernels/base/page_budget.h"
#include "kernels/base/status_macros.h"

namespace kvkeep {
namespace {

constexpr size_t kMaxScopeDropTimes = 4096;

absl::Status ValidateFence(uint64_t fence) {
  if (fence <= kMaxFence) return absl::OkStatus();
  return InvalidArgument("fence is %d; expected 0 to %d", fence, kMaxFence);
}

}  // namespace

const ClientLease* LeaseTable::FindLease(ClientId client) const {
  const auto entry = leases_.find(client);
  return entry == leases_.end() ? nullptr : &entry->second;
}

ClientLease& LeaseTable::GetOrCreateLease(ClientId client) {
  return leases_.try_emplace(client, allocator_).first->second;
}

std::vector<LeaseTable::Entry> LeaseTable::ListLeases() const {
  std::vector<Entry> entries;
  for (const auto& [client, lease] : leases_) {
    if (lease.is_closed()) continue;
    const auto minimum = minimums_.find(client);
    entries.push_back(
        {client, lease.page_count(), minimum == minimums_.end() ? 0 : minimum->second.page_count});
  }
  return entries;
}

std::vector<LeaseTable::PendingFence> LeaseTable::ListPendingFences() const {
  std::vector<PendingFence> fences;
  for (const auto& [client, lease] : leases_) {
    if (const auto fence = lease.FindOldestFence()) fences.push_back({client, *fence});
  }
  return fences;
}

int64_t LeaseTable::CountLeasedPages() const {
  int64_t page_count = 0;
  for (const auto& [client, lease] : leases_) page_count += lease.page_count();
  return page_count;
}

int64_t LeaseTable::CountAllRefs() const {
  int64_t ref_count = 0;
  for (const auto& [client, lease] : leases_) ref_count += lease.ref_count();
  return ref_count;
}

int64_t LeaseTable::CountAvailablePages(ClientId client) const {
  // A page that several leases hold is counted repeatedly, but only until they release it.
  int64_t obtainable_count = allocator_.available_page_count();
  for (const auto& [lease_client, lease] : leases_) {
    if (!lease.is_closed()) obtainable_count += lease.page_count() + lease.pending_page_count();
  }
  PageBudget budget(allocator_.available_page_count(), obtainable_count);
  const auto entry = minimums_.find(client);
  const Minimum own_minimum = entry == minimums_.end() ? Minimum() : entry->second;
  for (const auto& [other_client, minimum] : minimums_) {
    if (other_client == client) continue;
    budget.AddOtherClient(minimum.page_count, leases_.at(other_client).page_count(),
                          /*has_priority=*/minimum.time < own_minimum.time);
  }
  const ClientLease* const lease = FindLease(client);
  return budget.CountAvailablePages(own_minimum.page_count,
                                    lease == nullptr ? 0 : lease->page_count());
}

absl::Status LeaseTable::CheckRefLimit(int64_t added_ref_count) const {
  const int64_t ref_count = CountAllRefs();
  if (ref_count + added_ref_count <= kMaxLeaseRefs) return absl::OkStatus();
  return ResourceExhausted("cannot lease %d more page references: the pool has %d of at most %d",
                           added_ref_count, ref_count, kMaxLeaseRefs);
}

absl::StatusOr<std::vector<PageId>> LeaseTable::AllocatePages(ClientId client, int32_t count) {
  if (count < 0) return InvalidArgument("cannot allocate %d pages; expected 0 or more", count);
  const int64_t page_count = std::min<int64_t>(count, CountAvailablePages(client));
  KVKEEP_RETURN_IF_ERROR(CheckRefLimit(page_count));
  std::vector<PageId> pages(page_count);
  allocator_.AllocatePages(absl::MakeSpan(pages));
  ClientLease& lease = GetOrCreateLease(client);
  for (const PageId page : pages) lease.AddWritablePage(page, ++clock_);
  return pages;
}

absl::StatusOr<std::vector<PageId>> LeaseTable::AcquirePages(ClientId client,
                                                             absl::Span<const PageKey> keys) {
  KVKEEP_RETURN_IF_ERROR(CheckRefLimit(std::ssize(keys)));
  int64_t available_count = CountAvailablePages(client);
  ClientLease& lease = GetOrCreateLease(client);
  std::vector<PageId> pages(keys.size(), kNoPage);
  for (size_t i = 0; i < keys.size(); ++i) {
    if (i + kPrefetchDistance < keys.size()) allocator_.PrefetchFind(keys[i + kPrefetchDistance]);
    const PageId page = allocator_.FindPage(keys[i]);
    if (page == kNoPage || (!allocator_.IsReferenced(page) && available_count-- <= 0)) continue;
    allocator_.AddHitRefs({page});
    lease.AddSharedPage(page, ++clock_);
    pages[i] = page;
  }
  return pages;
}

absl::Status LeaseTable::ValidatePublication(ClientId client,
                                             absl::Span<const Publication> publications,
                                             uint64_t fence) const {
  KVKEEP_RETURN_IF_ERROR(ValidateFence(fence));
  const auto pages =
      publications | std::views::transform(&Publication::page) | std::ranges::to<std::vector>();
  const ClientLease* const lease = FindLease(client);
  return lease == nullptr ? ClientLease(allocator_).ValidatePublication(pages)
                          : lease->ValidatePublication(pages);
}

void LeaseTable::PublishPages(ClientId client, ScopeTag scope,
                              absl::Span<const Publication> publications, uint64_t fence) {
  const auto drop = scope_drop_times_.find(scope);
  const int64_t drop_time = drop == scope_drop_times_.end() ? global_drop_time_ : drop->second;
  ClientLease& lease = GetOrCreateLease(client);
  for (const Publication& publication : publications) {
    lease.PublishPage({publication.page, publication.key, scope}, publication.parent_key, fence,
                      drop_time, ++clock_);
  }
}

absl::Status LeaseTable::ValidateRelease(ClientId client, absl::Span<const PageId> pages,
                                         uint64_t fence) const {
  KVKEEP_RETURN_IF_ERROR(ValidateFence(fence));
  const ClientLease* const lease = FindLease(client);
  if (lease == nullptr) return ClientLease(allocator_).ValidateRelease(pages);
  if (fence != 0) KVKEEP_RETURN_IF_ERROR(lease->CheckPendingLimit());
  return lease->ValidateRelease(pages);
}

void LeaseTable::ReleasePages(ClientId client, absl::Span<const PageId> pages, ReleaseHint hint,
                              uint64_t fence) {
  if (!pages.empty()) GetOrCreateLease(client).ReleasePages(pages, hint, fence);
}

absl::Status LeaseTable::ReservePages(ClientId client, int32_t min_pages) {
  if (min_pages < 0 || min_pages > capacity_pages_) {
    return OutOfRange("min_pages is %d; expected 0 to %d, the pool's maximum capacity", min_pages,
                      capacity_pages_);
  }
  GetOrCreateLease(client);
  Minimum& minimum = minimums_[client];
  // A growing minimum belongs to the same request, so it keeps its priority.
  if (minimum.page_count == 0 || min_pages < minimum.page_count) minimum.time = ++clock_;
  minimum.page_count = min_pages;
  if (min_pages == 0) minimums_.erase(client);
  return absl::OkStatus();
}

void LeaseTable::SetBinding(ClientId client, WorkerBinding binding) {
  GetOrCreateLease(client).SetBinding(binding);
}

void LeaseTable::CompleteFence(ClientId client, uint64_t fence) {
  if (leases_.contains(client)) leases_.at(client).CompleteFence(fence);
}

void LeaseTable::CloseLease(ClientId client) {
  minimums_.erase(client);
  if (leases_.contains(client)) leases_.at(client).CloseLease();
}

void LeaseTable::RemoveLease(ClientId client) {
  const auto entry = leases_.find(client);
  if (entry == leases_.end() || !entry->second.is_closed()) return;
  // Only a corrupt journal has operations after the close, but their pages must not leak either.
  entry->second.CloseLease();
  entry->second.ReleaseAllPages();
  minimums_.erase(client);
  leases_.erase(entry);
}

void LeaseTable::InvalidateScope(std::optional<ScopeTag> scope) {
  if (leases_.empty()) return;
  for (auto& [client, lease] : leases_) lease.InvalidatePages(scope);
  if (scope && scope_drop_times_.size() < kMaxScopeDropTimes) {
    scope_drop_times_[*scope] = ++clock_;
  } else {
    scope_drop_times_.clear();
    global_drop_time_ = ++clock_;
  }
}

void LeaseTable::CountRefs(PageArray<PageRefCounts>& refs) const {
  for (const auto& [client, lease] : leases_) lease.CountRefs(refs);
}

void LeaseTable::SerializeState(Archive& archive) {
  archive.SerializeCounter(clock_);
  archive.SerializeCounter(global_drop_time_);
  archive.SerializeMap(scope_drop_times_, [&](int64_t& time) { archive.SerializeCounter(time); });
  std::vector<ClientId> clients = ListSortedKeys(leases_);
  archive.SerializeArray(clients);
  for (const ClientId client : clients) {
    if (!archive.CheckCondition(!leases_.contains(client), "a client has two leases")) return;
    GetOrCreateLease(client).SerializeState(archive);
  }
  archive.CheckCondition(CountAllRefs() <= kMaxLeaseRefs,
                         "the leases have %d page references; expected at most %d", CountAllRefs(),
                         kMaxLeaseRefs);
  archive.SerializeMap(minimums_, [&](Minimum& minimum) {
    archive.SerializeInt(minimum.page_count, 1, capacity_pages_);
    archive.SerializeCounter(minimum.time);
  });
  for (const auto& [client, minimum] : minimums_) {
    archive.CheckCondition(leases_.contains(client), "a minimum of %d pages has no lease",
                           minimum.page_count);
  }
}

}  // namespace kvkeep
