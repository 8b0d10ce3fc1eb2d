#include "server/pool/load_tracker.h"

#include <algorithm>

#include "kernels/base/page_shortfall.h"

namespace kvkeep {
namespace {

// The timeout for loads to release their pages. A cancelled load ends after its current copy, but a
// transfer to a peer holds its pages until it completes, which may take longer.
constexpr absl::Duration kReclaimTimeout = absl::Seconds(1);
// The timeout for another load of the same prefix. On expiry, the waiting load is a cache miss.
constexpr absl::Duration kConcurrentLoadTimeout = absl::Seconds(30);

}  // namespace

LoadTracker::LoadHandle::~LoadHandle() {
  const absl::MutexLock lock(&tracker_.mutex_);
  tracker_.loads_.erase(this);
  tracker_.reservations_.erase(this);
}

LoadTracker::InvalidationGuard::InvalidationGuard(LoadTracker& tracker,
                                                  std::optional<ScopeTag> scope)
    : tracker_(tracker) {
  const absl::MutexLock lock(&tracker.mutex_);
  position_ = tracker.invalidated_scopes_.insert(tracker.invalidated_scopes_.end(), scope);
  for (const auto& [load, peer] : tracker.loads_) {
    if (!scope || load->scope_ == *scope) tracker.InvalidateLoad(*load);
  }
}

LoadTracker::InvalidationGuard::~InvalidationGuard() {
  const absl::MutexLock lock(&tracker_.mutex_);
  tracker_.invalidated_scopes_.erase(position_);
}

LoadTracker::PageReclaimer::~PageReclaimer() {
  if (!deadline_) return;
  const absl::MutexLock lock(&tracker_.mutex_);
  --tracker_.active_reclaimer_count_;
}

bool LoadTracker::PageReclaimer::ReclaimForRetry(const absl::Status& status) {
  if (status.ok() || !tracker_.has_ever_reserved_) return false;
  const std::optional<int64_t> shortfall = GetPageShortfall(status);
  if (!shortfall) return false;
  const absl::MutexLock lock(&tracker_.mutex_);
  if (!deadline_) {
    // Loads may have reserved or released pages since the first attempt, so block new reservations
    // and retry. `reserved_page_count_` can then only overestimate the reserved pages.
    deadline_ = absl::Now() + kReclaimTimeout;
    ++tracker_.active_reclaimer_count_;
  } else if (*shortfall > reserved_page_count_ ||
             !tracker_.ReclaimPages(reserved_page_count_ - *shortfall, *deadline_)) {
    return false;
  }
  reserved_page_count_ = tracker_.CountReservedPages();
  return true;
}

std::shared_ptr<LoadTracker::LoadHandle> LoadTracker::RegisterLoad(ScopeTag scope,
                                                                   bool is_prefetch) {
  auto load = std::make_shared<LoadHandle>(*this, scope, is_prefetch);
  const absl::MutexLock lock(&mutex_);
  loads_[load.get()] = nullptr;
  for (const std::optional<ScopeTag>& invalidated_scope : invalidated_scopes_) {
    if (!invalidated_scope || *invalidated_scope == scope) InvalidateLoad(*load);
  }
  return load;
}

void LoadTracker::InvalidateLoad(LoadHandle& load) {
  load.is_invalidated_ = true;
  CancelLoadLocked(load);
}

void LoadTracker::CancelLoadLocked(LoadHandle& load) {
  load.is_cancelled_ = true;
  if (PageSource* const peer = loads_.at(&load)) peer->CancelTransfer();
}

void LoadTracker::CancelLoad(LoadHandle& load) {
  const absl::MutexLock lock(&mutex_);
  CancelLoadLocked(load);
}

void LoadTracker::CancelAllLoads() {
  const absl::MutexLock lock(&mutex_);
  for (const auto& [load, peer] : loads_) CancelLoadLocked(*load);
}

void LoadTracker::SetPeerSource(LoadHandle& load, PageSource* peer) {
  const absl::MutexLock lock(&mutex_);
  loads_.at(&load) = peer;
}

bool LoadTracker::CanReserve(const std::optional<PageKey>& first_missing_key) const {
  const auto fills_same_page = [&](const auto& entry) {
    return entry.second.first_missing_key == first_missing_key;
  };
  return active_reclaimer_count_ == 0 &&
         (!first_missing_key || std::ranges::none_of(reservations_, fills_same_page));
}

bool LoadTracker::TryReservePages(LoadHandle& load, const std::optional<PageKey>& first_missing_key,
                                  int64_t page_count) {
  const absl::MutexLock lock(&mutex_);
  if (!CanReserve(first_missing_key)) return false;
  reservations_[&load] = {first_missing_key, page_count};
  has_ever_reserved_ = true;
  return true;
}

absl::Status LoadTracker::WaitUntilReservable(const std::optional<PageKey>& first_missing_key,
                                              CancelCheck is_cancelled) {
  const auto can_reserve = [&] {
    mutex_.AssertReaderHeld();
    return CanReserve(first_missing_key);
  };
  const absl::MutexLock lock(&mutex_);
  return WaitUntil(mutex_, can_reserve, absl::Now(), kConcurrentLoadTimeout, is_cancelled);
}

void LoadTracker::MarkFillComplete(LoadHandle& load) {
  const absl::MutexLock lock(&mutex_);
  reservations_.at(&load).first_missing_key.reset();
}

void LoadTracker::CancelReservation(LoadHandle& load) {
  const absl::MutexLock lock(&mutex_);
  reservations_.erase(&load);
}

int64_t LoadTracker::CountReservedPages() const {
  int64_t page_count = 0;
  for (const auto& [load, reservation] : reservations_) page_count += reservation.page_count;
  return page_count;
}

bool LoadTracker::ReclaimPages(int64_t max_page_count, absl::Time deadline) {
  int64_t remaining_page_count = CountReservedPages();
  for (const bool cancels_prefetches : {true, false}) {
    for (const auto& [load, reservation] : reservations_) {
      // A load that is not filling pages is about to release them, or is serving them to a peer.
      if (load->is_prefetch_ != cancels_prefetches || !reservation.first_missing_key) continue;
      if (remaining_page_count <= max_page_count) break;
      CancelLoadLocked(*load);
      remaining_page_count -= reservation.page_count;
    }
  }
  const auto is_reclaimed = [&] {
    mutex_.AssertReaderHeld();
    return CountReservedPages() <= max_page_count;
  };
  return mutex_.AwaitWithDeadline(absl::Condition(&is_reclaimed), deadline);
}

}  // namespace kvkeep
