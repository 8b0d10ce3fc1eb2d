#include "client/cpp/page_lease_impl.h"

#include <algorithm>
#include <utility>

#include "absl/time/clock.h"

namespace kvkeep::client {
namespace {

constexpr absl::Duration kLeaseCheckPeriod = absl::Milliseconds(100);
// The period of the messages with which EnsureSparePages waits for pending releases.
constexpr absl::Duration kPendingReleasePollPeriod = absl::Microseconds(500);
// A probe is a message with no queued orders. The daemon applies fences only when it is called, so
// probes follow each publication or release, with exponential backoff. They continue at the maximum
// delay, to reveal a deleted pool and another client's need for the spare pages.
constexpr absl::Duration kMinProbeDelay = absl::Milliseconds(20);
constexpr absl::Duration kMaxProbeDelay = absl::Seconds(1);

// Returns whether the daemon's error `status` is caused by the caller's arguments. Any other error
// of a lookup is a miss.
bool IsArgumentError(const absl::Status& status) {
  return absl::IsInvalidArgument(status) || absl::IsOutOfRange(status) ||
         absl::IsPermissionDenied(status);
}

}  // namespace

PageLeaseImpl::PageLeaseImpl(std::shared_ptr<PoolImpl> pool, const PageLeaseOptions& options,
                             bool has_tiers, std::unique_ptr<BoundWorkers> workers,
                             const v1::LeaseResult& initial_counts)
    : pool_(std::move(pool)),
      timeout_(options.timeout),
      has_tiers_(has_tiers),
      workers_(std::move(workers)),
      channel_(*pool_, [this] { return HasCloseExpired(); }),
      pages_(options.spare_pages),
      lookups_(pool_->info().page_tokens(), timeout_),
      probe_delay_(kMaxProbeDelay) {
  pages_.AddAllocatedPages(initial_counts);
}

absl::Status PageLeaseImpl::CheckOpen() const {
  if (pool_->connection().is_in_forked_child()) return pool_->connection().CheckConnectionUsable();
  return close_time_ ? absl::FailedPreconditionError("the lease has been closed")
                     : absl::OkStatus();
}

PageLeaseState PageLeaseImpl::GetState() {
  const absl::MutexLock lock(&mutex_);
  return ComputeState();
}

PageLeaseState PageLeaseImpl::ComputeState() const {
  if (close_time_) return PageLeaseState::kClosed;
  if (is_worker_lost_) return PageLeaseState::kWorkerLost;
  if (source_ == PageSource::kNone) return PageLeaseState::kDisconnected;
  if (source_ == PageSource::kTakeoverTable) return PageLeaseState::kTakeover;
  return IsSourceResponsive() ? PageLeaseState::kConnected : PageLeaseState::kUnresponsive;
}

bool PageLeaseImpl::IsSourceResponsive() const {
  return source_ != PageSource::kNone && absl::Now() < response_deadline_;
}

uint64_t PageLeaseImpl::RequestMessage() {
  next_message_time_ = absl::InfinitePast();
  message_requested_.Signal();
  return message_count_ + 1;
}

absl::Status PageLeaseImpl::WaitUntil(absl::Duration timeout, absl::FunctionRef<bool()> is_done) {
  const auto should_return = [&] {
    mutex_.AssertReaderHeld();
    return is_done() || !IsSourceResponsive();
  };
  // An absl::Condition must not depend on the time, so it omits the response deadline.
  const auto has_progress = [&] {
    mutex_.AssertReaderHeld();
    return is_done() || source_ == PageSource::kNone;
  };
  std::optional<uint64_t> initial_response_count;
  const absl::Status status = Deadline(timeout).WaitUntil([&](absl::Duration max_duration) {
    const absl::MutexLock lock(&mutex_);
    if (!initial_response_count) initial_response_count = response_count_;
    mutex_.AwaitWithDeadline(absl::Condition(&has_progress),
                             std::min(absl::Now() + max_duration, response_deadline_));
    return should_return();
  });
  if (!absl::IsDeadlineExceeded(status)) return status;
  const absl::MutexLock lock(&mutex_);
  if (timeout >= timeout_ && response_count_ == initial_response_count &&
      message_count_ > response_count_) {
    response_deadline_ = absl::InfinitePast();
  }
  return absl::OkStatus();
}

bool PageLeaseImpl::ShouldAwaitReleases(int32_t count) const {
  return count - pages_.spare_page_count() <= pages_.pending_page_count() &&
         stalled_fence_ != pages_.fence();
}

absl::StatusOr<int32_t> PageLeaseImpl::EnsureSparePages(int32_t count) {
  if (count < 0) return InvalidArgument("count is %d; expected 0 or more", count);
  uint64_t message_number = 0;
  {
    const absl::MutexLock lock(&mutex_);
    KVKEEP_RETURN_IF_ERROR(CheckOpen());
    UpdateDropCount();
    pages_.GuaranteeSparePages(0);
    if (pages_.spare_page_count() < count) {
      // If two leases each had a part of what they need, neither could make progress.
      EndGuarantee();
      if (ComputeState() != PageLeaseState::kConnected) pages_.ReclaimUnsentPages();
    }
    pages_.GuaranteeSparePages(count);
    if (pages_.spare_page_count() >= count) return pages_.spare_page_count();
    if (!is_worker_lost_) requested_page_count_ = count;
    message_number = RequestMessage();
  }
  const auto is_wait_complete = [&] {
    mutex_.AssertReaderHeld();
    return pages_.spare_page_count() >= count || is_worker_lost_ || close_time_ ||
           (response_count_ >= message_number && !ShouldAwaitReleases(count));
  };
  const absl::Status status = WaitUntil(timeout_, is_wait_complete);
  const absl::MutexLock lock(&mutex_);
  requested_page_count_ = 0;
  if (status.ok() && !is_wait_complete()) {
    if (IsSourceResponsive()) {
      stalled_fence_ = pages_.fence();
    } else {
      pages_.ReclaimUnsentPages();
    }
  }
  pages_.GuaranteeSparePages(std::min(count, pages_.spare_page_count()));
  KVKEEP_RETURN_IF_ERROR(status);
  return pages_.spare_page_count();
}

void PageLeaseImpl::UpdateDropCount() {
  if (workers_ == nullptr || ComputeState() != PageLeaseState::kConnected) return;
  pages_.SetDropCount(workers_->table().header().drop_count);
}

void PageLeaseImpl::EndGuarantee() {
  pages_.GuaranteeSparePages(requested_page_count_);
  if (IsSourceResponsive()) pages_.ReturnSurplus(absl::Now());
}

absl::StatusOr<std::vector<int32_t>> PageLeaseImpl::TakePages(int32_t count) {
  const absl::MutexLock lock(&mutex_);
  KVKEEP_RETURN_IF_ERROR(CheckOpen());
  KVKEEP_ASSIGN_OR_RETURN(std::vector<int32_t> pages, pages_.TakePages(count));
  if (pages_.IsBelowLowWatermark()) RequestMessage();
  return pages;
}

absl::StatusOr<std::vector<int32_t>> PageLeaseImpl::AcquireResidentPages(v1::Prompt key_list) {
  std::vector<int32_t> misses(key_list.keys_size());
  std::shared_ptr<AcquisitionProgress> acquisition;
  {
    const absl::MutexLock lock(&mutex_);
    KVKEEP_RETURN_IF_ERROR(CheckOpen());
    if (misses.empty() || ComputeState() != PageLeaseState::kConnected) return misses;
    acquisition = lookups_.AddAcquisition(std::move(key_list));
    RequestMessage();
  }
  const absl::Status status = WaitUntil(timeout_, [&] { return acquisition->result.has_value(); });
  const absl::MutexLock lock(&mutex_);
  // The acquisition is destroyed under the lock, so that a later response sees it as abandoned.
  auto result = std::move(std::exchange(acquisition, nullptr)->result).value_or(misses);
  if (!status.ok() && result.ok()) ReleaseAcquiredPages(*result, pages_);
  KVKEEP_RETURN_IF_ERROR(status);
  if (result.ok() || IsArgumentError(result.status())) return result;
  return misses;
}

absl::StatusOr<std::shared_ptr<PrefetchProgress>> PageLeaseImpl::PrefetchPages(
    v1::Prompt key_list) {
  std::shared_ptr<PrefetchProgress> prefetch;
  {
    const absl::MutexLock lock(&mutex_);
    KVKEEP_RETURN_IF_ERROR(CheckOpen());
    if (!has_tiers_ || key_list.keys().empty() || ComputeState() != PageLeaseState::kConnected) {
      return nullptr;
    }
    prefetch = lookups_.AddPrefetch(std::move(key_list), absl::Now());
    RequestMessage();
  }
  KVKEEP_RETURN_IF_ERROR(WaitUntil(
      timeout_, [&] { return prefetch->is_done || prefetch->expected_tokens.has_value(); }));
  const absl::MutexLock lock(&mutex_);
  if (IsArgumentError(prefetch->status)) return prefetch->status;
  return prefetch;
}

bool PageLeaseImpl::IsPrefetchDone(const PrefetchProgress& prefetch) {
  const absl::MutexLock lock(&mutex_);
  return prefetch.is_done || ComputeState() != PageLeaseState::kConnected ||
         absl::Now() - prefetch.start_time >= timeout_;
}

absl::Status PageLeaseImpl::WaitForPrefetch(const PrefetchProgress& prefetch,
                                            absl::Duration timeout) {
  return WaitUntil(std::min(timeout, prefetch.start_time + timeout_ - absl::Now()), [&] {
    mutex_.AssertReaderHeld();
    return prefetch.is_done || close_time_.has_value();
  });
}

uint64_t PageLeaseImpl::AdvanceFence() {
  const absl::MutexLock lock(&mutex_);
  EndGuarantee();
  return pages_.AdvanceFence();
}

absl::Status PageLeaseImpl::PublishPages(v1::PublishPagesOrder publication) {
  const absl::MutexLock lock(&mutex_);
  KVKEEP_RETURN_IF_ERROR(CheckOpen());
  return pages_.PublishPages(std::move(publication));
}

absl::Status PageLeaseImpl::ReleasePages(absl::Span<const int32_t> pages,
                                         const ReleaseOptions& options) {
  const absl::MutexLock lock(&mutex_);
  return close_time_ ? absl::OkStatus() : pages_.ReleasePages(pages, options);
}

absl::Status PageLeaseImpl::SetMinimum(int32_t page_count) {
  if (page_count < 0 || page_count >= pool_->info().pages()) {
    return OutOfRange("page_count is %d; expected 0 to %d, the pool's maximum capacity", page_count,
                      pool_->info().pages() - 1);
  }
  const absl::MutexLock lock(&mutex_);
  KVKEEP_RETURN_IF_ERROR(CheckOpen());
  pages_.SetMinimum(page_count);
  return absl::OkStatus();
}

void PageLeaseImpl::Flush() {
  const absl::MutexLock lock(&mutex_);
  EndGuarantee();
  if (pages_.has_orders() && IsSourceResponsive()) RequestMessage();
}

absl::Status PageLeaseImpl::FlushAndWait() {
  uint64_t message_number = 0;
  {
    const absl::MutexLock lock(&mutex_);
    EndGuarantee();
    message_number = RequestMessage();
  }
  return WaitUntil(timeout_, [&] {
    mutex_.AssertReaderHeld();
    return response_count_ >= message_number || has_thread_finished_;
  });
}

void PageLeaseImpl::StartClosing() {
  const absl::MutexLock lock(&mutex_);
  if (close_time_) return;
  close_time_ = absl::Now();
  requested_page_count_ = 0;
  pages_.ReleaseAllPages();
  RequestMessage();
}

absl::Status PageLeaseImpl::WaitUntilClosed() {
  return WaitUntil(timeout_, [this] {
    mutex_.AssertReaderHeld();
    return has_thread_finished_;
  });
}

bool PageLeaseImpl::HasCloseExpired() {
  const absl::MutexLock lock(&mutex_);
  return close_time_ && absl::Now() - *close_time_ > pool_->connection().timeout();
}

void PageLeaseImpl::RunMessageLoop() {
  while (WaitForWork()) {
    if (const absl::Time now = absl::Now(); now >= next_check_time_) CheckStatus(now);
    ExchangeMessageIfDue();
  }
}

absl::Time PageLeaseImpl::GetNextMessageTime() const {
  if (source_ == PageSource::kNone) return absl::InfiniteFuture();
  if (source_ == PageSource::kTakeoverTable) return next_message_time_;
  return std::min(next_message_time_, lookups_.GetNextOrderTime());
}

bool PageLeaseImpl::WaitForWork() {
  const absl::MutexLock lock(&mutex_);
  while (true) {
    // An acquisition that was in flight during the close may have added references.
    if (close_time_) pages_.ReleaseAllPages();
    has_thread_finished_ = close_time_ && (!pages_.has_orders() || source_ == PageSource::kNone);
    if (has_thread_finished_) return false;
    const absl::Time wake_time = std::min(GetNextMessageTime(), next_check_time_);
    if (absl::Now() >= wake_time) return true;
    message_requested_.WaitWithDeadline(&mutex_, wake_time);
  }
}

void PageLeaseImpl::CheckStatus(absl::Time now) {
  next_check_time_ = now + kLeaseCheckPeriod;
  const bool is_connected = channel_.CheckConnected();
  const bool is_worker_lost = workers_ != nullptr && !workers_->AreAllAttached();
  // A takeover reuses the pages of exited engines, whose GPU work can continue under MPS.
  const bool can_take_over = !is_connected && workers_ != nullptr && !is_worker_lost &&
                             !workers_->uses_mps() && !workers_->table().IsDaemonAttached();
  const bool is_takeover_ready = takeover_allocator_ && takeover_allocator_->PollReady(now);

  const absl::MutexLock lock(&mutex_);
  is_worker_lost_ = is_worker_lost;
  if (!is_connected) source_ = is_takeover_ready ? PageSource::kTakeoverTable : PageSource::kNone;
  if (can_take_over && !std::exchange(has_tried_takeover_, true)) {
    takeover_allocator_ = TakeoverAllocator::Create(*workers_, pages_);
  }
  // The pages of a released client are quarantined only while its workers are attached.
  if (close_time_ || is_worker_lost || (!is_connected && workers_ == nullptr)) {
    pages_.SetPageLimit(0);
  } else if (workers_ != nullptr) {
    pages_.SetPageLimit(workers_->table().header().usable_page_count);
  }
  if (source_ == PageSource::kNone) return pages_.AddAllocatedPages({});
  UpdateDropCount();
  pages_.ReturnSurplus(now);
  if (pages_.has_orders() || pages_.CountRefillPages() > 0) RequestMessage();
}

void PageLeaseImpl::ExchangeMessageIfDue() {
  std::vector<v1::Order> orders;
  size_t lookup_index = 0;
  bool uses_daemon = false;
  {
    const absl::MutexLock lock(&mutex_);
    const absl::Time now = absl::Now();
    if (now < GetNextMessageTime()) return;
    uses_daemon = source_ == PageSource::kDaemon;
    orders = pages_.TakeOrders();
    lookup_index = orders.size();
    if (uses_daemon) lookups_.AppendOrders(now, orders);
    orders.emplace_back().mutable_allocate_pages()->set_count(
        std::max(pages_.CountRefillPages(), requested_page_count_ - pages_.spare_page_count()));
    ++message_count_;
    next_message_time_ = absl::InfiniteFuture();
    response_deadline_ = now + timeout_;
  }
  const std::vector<absl::StatusOr<v1::Result>> results =
      uses_daemon ? channel_.ExecuteOrders(std::move(orders))
                  : takeover_allocator_->ExecuteOrders(orders, absl::Now());
  const bool has_disconnected = uses_daemon && !results.back().ok() && !channel_.CheckConnected();
  absl::Status rejection;
  {
    const absl::MutexLock lock(&mutex_);
    rejection = ApplyResults(results, lookup_index);
    if (has_disconnected) source_ = PageSource::kNone;
  }
  if (has_disconnected) {
    next_check_time_ = absl::InfinitePast();
  } else if (!rejection.ok() && !std::exchange(has_logged_rejection_, true)) {
    absl::FPrintF(stderr, "kvkeep: pool %s rejected a queued order of a page lease: %s\n",
                  pool_->info().name(), rejection.message());
  }
}

absl::Status PageLeaseImpl::ApplyResults(absl::Span<const absl::StatusOr<v1::Result>> results,
                                         size_t lookup_index) {
  const absl::Time now = absl::Now();
  ++response_count_;
  response_deadline_ = absl::InfiniteFuture();
  lookups_.ApplyResults(results.subspan(lookup_index), now, pages_);
  pages_.AddAllocatedPages(results.back().ok() ? results.back()->lease() : v1::LeaseResult());

  probe_delay_ = lookup_index > 0 ? kMinProbeDelay : std::min(2 * probe_delay_, kMaxProbeDelay);
  absl::Duration delay = probe_delay_;
  if (requested_page_count_ > pages_.spare_page_count()) delay = kPendingReleasePollPeriod;
  if (pages_.IsBelowLowWatermark() || close_time_) delay = absl::ZeroDuration();
  next_message_time_ = std::min(next_message_time_, now + delay);

  absl::Status rejection;
  for (const auto& result : results.first(lookup_index)) rejection.Update(result.status());
  return rejection;
}

}  // namespace kvkeep::client
