#include "client/cpp/takeover_allocator.h"

#include <algorithm>

#include "kernels/base/page_budget.h"

namespace kvkeep::client {
namespace {

// An exiting process can lose its file locks before the driver has stopped its GPU work, so a
// worker or daemon counts as attached for this much longer.
constexpr absl::Duration kExitGracePeriod = absl::Seconds(1);

absl::Span<const uint64_t> GetRecordedWorkers(const TakeoverTable::Member& member) {
  return absl::MakeConstSpan(member.worker_ids).subspan(0, member.worker_count);
}

}  // namespace

TakeoverAllocator::TakeoverAllocator(const BoundWorkers& workers, uint32_t member_index,
                                     uint64_t recording_fence)
    : workers_(workers),
      table_(workers.table()),
      member_index_(member_index),
      recording_fence_(recording_fence) {}

std::unique_ptr<TakeoverAllocator> TakeoverAllocator::Create(const BoundWorkers& workers,
                                                             const LeasedPages& pages) {
  const uint32_t member_index = workers.table().header().member_count++;
  if (member_index >= TakeoverTable::kMaxMembers) return nullptr;
  std::unique_ptr<TakeoverAllocator> allocator(
      new TakeoverAllocator(workers, member_index, pages.last_release_fence()));
  for (const int32_t page : pages.ListReferences()) {
    ++allocator->references_[page].held_count;
    workers.table().holder_masks()[page] |= allocator->member_bit();
  }
  allocator->member().page_count = static_cast<int32_t>(allocator->references_.size());
  allocator->SetMinimum(pages.min_pages());
  return allocator;
}

bool TakeoverAllocator::PollReady(absl::Time now) {
  if (is_ready_) return true;
  if (member().worker_count == 0) {
    if (workers_.GetCompletedFence() < recording_fence_) return false;
    std::ranges::copy(workers_.ids(), member().worker_ids);
    member().worker_count = workers_.ids().size();
  }
  if (all_recorded_time_ == absl::InfiniteFuture()) {
    std::vector<uint64_t> recorded_workers;
    for (const TakeoverTable::Member& other : table_.header().members) {
      recorded_workers.append_range(GetRecordedWorkers(other));
    }
    if (table_.HasOtherWorkers(std::move(recorded_workers))) return false;
    all_recorded_time_ = now;
  }
  FindLiveMembers(now);  // The call starts the grace period of each member that has exited.
  is_ready_ = now - all_recorded_time_ >= kExitGracePeriod;
  return is_ready_;
}

std::vector<absl::StatusOr<v1::Result>> TakeoverAllocator::ExecuteOrders(
    absl::Span<const v1::Order> orders, absl::Time now) {
  std::vector<absl::StatusOr<v1::Result>> results;
  for (const v1::Order& order : orders) {
    v1::Result result;
    if (order.has_release_pages()) {
      QueueRelease(order.release_pages());
    } else if (order.has_reserve_pages()) {
      SetMinimum(order.reserve_pages().min_pages());
    } else if (order.has_allocate_pages()) {
      CompleteReleases();
      AllocatePages(order.allocate_pages().count(), now, *result.mutable_lease());
    }
    results.emplace_back(std::move(result));
  }
  return results;
}

void TakeoverAllocator::SetMinimum(int32_t page_count) {
  // A growing minimum keeps its priority, as in the daemon.
  if (member().min_pages == 0 || page_count < member().min_pages) {
    member().minimum_time = ++table_.header().clock;
  }
  member().min_pages = page_count;
}

void TakeoverAllocator::QueueRelease(const v1::ReleasePagesOrder& release) {
  for (const int32_t page : release.pages()) {
    References& references = references_.at(page);
    ++references.pending_count;
    if (--references.held_count == 0) --member().page_count;
    pending_releases_.emplace(release.fence(), page);
  }
}

void TakeoverAllocator::CompleteReleases() {
  const auto end = pending_releases_.upper_bound(workers_.GetCompletedFence());
  for (auto release = pending_releases_.begin(); release != end; ++release) {
    const int32_t page = release->second;
    References& references = references_.at(page);
    if (--references.pending_count > 0 || references.held_count > 0) continue;
    references_.erase(page);
    table_.holder_masks()[page] &= ~member_bit();
  }
  pending_releases_.erase(pending_releases_.begin(), end);
}

void TakeoverAllocator::AllocatePages(int32_t count, absl::Time now, v1::LeaseResult& result) {
  const uint64_t live_members = FindLiveMembers(now);
  const int64_t available_count = CountAvailablePages(live_members);
  const int64_t page_count = std::min<int64_t>(count, available_count);
  const int32_t last_page = table_.header().usable_page_count;
  for (int32_t page = 1; page <= last_page && result.pages_size() < page_count; ++page) {
    std::atomic<uint64_t>& holders = table_.holder_masks()[page];
    uint64_t mask = holders;
    if ((mask & live_members) != 0 || !holders.compare_exchange_strong(mask, member_bit()))
      continue;
    references_[page].held_count = 1;
    result.add_pages(page);
  }
  member().page_count += result.pages_size();
  result.set_available_pages(available_count - page_count);
  result.set_pending_pages(pending_releases_.size());
}

uint64_t TakeoverAllocator::FindLiveMembers(absl::Time now) {
  const auto is_attached = [this](uint64_t id) { return table_.IsWorkerAttached(id); };
  uint64_t live_members = member_bit();
  for (uint32_t index = 0; index < TakeoverTable::kMaxMembers; ++index) {
    std::optional<absl::Time>& exit_time = exit_times_[index];
    if (!exit_time &&
        std::ranges::none_of(GetRecordedWorkers(table_.header().members[index]), is_attached)) {
      exit_time = now;
    }
    if (!exit_time || now - *exit_time < kExitGracePeriod) live_members |= uint64_t{1} << index;
  }
  return live_members;
}

int64_t TakeoverAllocator::CountAvailablePages(uint64_t live_members) const {
  // The minimums are read before the masks, so that a concurrent allocation lowers the result.
  struct Demand {
    int64_t min_pages;
    int64_t page_count;
    bool has_priority;
  };
  std::vector<Demand> demands;
  for (uint32_t index = 0; index < TakeoverTable::kMaxMembers; ++index) {
    if (index == member_index_ || exit_times_[index]) continue;
    const TakeoverTable::Member& other = table_.header().members[index];
    demands.push_back(
        {other.min_pages, other.page_count, other.minimum_time < member().minimum_time});
  }
  const int32_t usable_count = table_.header().usable_page_count;
  const int64_t free_count =
      std::ranges::count_if(table_.holder_masks().subspan(1, usable_count),
                            [&](const auto& holders) { return (holders & live_members) == 0; });
  PageBudget budget(free_count, usable_count);
  for (const Demand& demand : demands) {
    budget.AddOtherClient(demand.min_pages, demand.page_count, demand.has_priority);
  }
  return budget.CountAvailablePages(member().min_pages, member().page_count);
}

}  // namespace kvkeep::client
