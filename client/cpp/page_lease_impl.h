// The state that a PageLease shares with its background thread. Internal; thread-safe.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/synchronization/mutex.h"
#include "client/cpp/bound_workers.h"
#include "client/cpp/lease_channel.h"
#include "client/cpp/lease_lookups.h"
#include "client/cpp/leased_pages.h"
#include "client/cpp/page_lease.h"
#include "client/cpp/takeover_allocator.h"

namespace kvkeep::client {

// PageLease documents the public methods. The thread exchanges one message at a time, first with
// the daemon and after a takeover with a TakeoverAllocator. Each message has the queued
// publications and releases, then the lookups, and last one allocation, which may be empty.
class PageLeaseImpl {
 public:
  // `workers` is null if the pool has no takeover table, or the client uses TCP. `initial_counts`
  // is the result of an empty allocation.
  PageLeaseImpl(std::shared_ptr<PoolImpl> pool, const PageLeaseOptions& options, bool has_tiers,
                std::unique_ptr<BoundWorkers> workers, const v1::LeaseResult& initial_counts);

  const PoolImpl& pool() const { return *pool_; }

  // The body of the background thread. It returns once the lease is closed and has sent its orders.
  void RunMessageLoop() ABSL_LOCKS_EXCLUDED(mutex_);

  PageLeaseState GetState() ABSL_LOCKS_EXCLUDED(mutex_);
  // Returns the result of the const LeasedPages method `getter`.
  template <typename Getter>
  auto QueryPages(Getter getter) ABSL_LOCKS_EXCLUDED(mutex_) {
    const absl::MutexLock lock(&mutex_);
    return (pages_.*getter)();
  }

  absl::StatusOr<int32_t> EnsureSparePages(int32_t count) ABSL_LOCKS_EXCLUDED(mutex_);
  absl::StatusOr<std::vector<int32_t>> TakePages(int32_t count) ABSL_LOCKS_EXCLUDED(mutex_);
  absl::StatusOr<std::vector<int32_t>> AcquireResidentPages(v1::Prompt key_list)
      ABSL_LOCKS_EXCLUDED(mutex_);
  // Returns null if there is nothing to wait for.
  absl::StatusOr<std::shared_ptr<PrefetchProgress>> PrefetchPages(v1::Prompt key_list)
      ABSL_LOCKS_EXCLUDED(mutex_);
  bool IsPrefetchDone(const PrefetchProgress& prefetch) ABSL_LOCKS_EXCLUDED(mutex_);
  absl::Status WaitForPrefetch(const PrefetchProgress& prefetch, absl::Duration timeout)
      ABSL_LOCKS_EXCLUDED(mutex_);
  uint64_t AdvanceFence() ABSL_LOCKS_EXCLUDED(mutex_);
  absl::Status PublishPages(v1::PublishPagesOrder publication) ABSL_LOCKS_EXCLUDED(mutex_);
  absl::Status ReleasePages(absl::Span<const int32_t> pages, const ReleaseOptions& options)
      ABSL_LOCKS_EXCLUDED(mutex_);
  absl::Status SetMinimum(int32_t page_count) ABSL_LOCKS_EXCLUDED(mutex_);
  void Flush() ABSL_LOCKS_EXCLUDED(mutex_);
  absl::Status FlushAndWait() ABSL_LOCKS_EXCLUDED(mutex_);
  void StartClosing() ABSL_LOCKS_EXCLUDED(mutex_);
  absl::Status WaitUntilClosed() ABSL_LOCKS_EXCLUDED(mutex_);

 private:
  // The recipient of the thread's messages.
  enum class PageSource : uint8_t { kDaemon, kNone, kTakeoverTable };

  absl::Status CheckOpen() const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  PageLeaseState ComputeState() const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  // Returns whether the thread's next message can be expected to get a response.
  bool IsSourceResponsive() const ABSL_SHARED_LOCKS_REQUIRED(mutex_);
  // Returns whether this lease's pending releases could complete `count` spare pages.
  bool ShouldAwaitReleases(int32_t count) const ABSL_SHARED_LOCKS_REQUIRED(mutex_);
  // Replaces the spare pages if a scope has been dropped since their allocation.
  void UpdateDropCount() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  // Ends the guarantee of EnsureSparePages, and returns any surplus.
  void EndGuarantee() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  // Wakes the thread, and returns the number of the message that it will send next.
  uint64_t RequestMessage() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  // Blocks until `is_done`, which is called with `mutex_` held, returns true, the page source is
  // unresponsive, or `timeout` expires. Returns an error only if the wait is interrupted.
  absl::Status WaitUntil(absl::Duration timeout, absl::FunctionRef<bool()> is_done)
      ABSL_LOCKS_EXCLUDED(mutex_);

  // The following methods run on the background thread.

  // Blocks until a message or a status check is due. Returns false if the thread must exit.
  bool WaitForWork() ABSL_LOCKS_EXCLUDED(mutex_);
  absl::Time GetNextMessageTime() const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  // Checks the connection, the workers and the progress of a takeover, and returns any surplus.
  void CheckStatus(absl::Time now) ABSL_LOCKS_EXCLUDED(mutex_);
  void ExchangeMessageIfDue() ABSL_LOCKS_EXCLUDED(mutex_);
  // Returns the first rejection of a publication, release or minimum in `results`.
  absl::Status ApplyResults(absl::Span<const absl::StatusOr<v1::Result>> results,
                            size_t lookup_index) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  // Returns whether a closed lease has waited too long for the daemon.
  bool HasCloseExpired() ABSL_LOCKS_EXCLUDED(mutex_);

  const std::shared_ptr<PoolImpl> pool_;
  const absl::Duration timeout_;
  const bool has_tiers_;
  const std::unique_ptr<const BoundWorkers> workers_;

  // Only the background thread uses these members.
  LeaseChannel channel_;
  std::unique_ptr<TakeoverAllocator> takeover_allocator_;
  bool has_tried_takeover_ = false;
  bool has_logged_rejection_ = false;
  absl::Time next_check_time_ = absl::InfinitePast();

  absl::Mutex mutex_;  // Never held while waiting for the daemon.
  absl::CondVar message_requested_;
  LeasedPages pages_ ABSL_GUARDED_BY(mutex_);
  LeaseLookups lookups_ ABSL_GUARDED_BY(mutex_);
  PageSource source_ ABSL_GUARDED_BY(mutex_) = PageSource::kDaemon;
  bool is_worker_lost_ ABSL_GUARDED_BY(mutex_) = false;
  std::optional<absl::Time> close_time_ ABSL_GUARDED_BY(mutex_);
  bool has_thread_finished_ ABSL_GUARDED_BY(mutex_) = false;

  // The spare page count that EnsureSparePages is waiting for, or 0.
  int32_t requested_page_count_ ABSL_GUARDED_BY(mutex_) = 0;
  // The value of LeasedPages::fence when a wait for pending releases last timed out.
  std::optional<uint64_t> stalled_fence_ ABSL_GUARDED_BY(mutex_);
  uint64_t message_count_ ABSL_GUARDED_BY(mutex_) = 0;
  uint64_t response_count_ ABSL_GUARDED_BY(mutex_) = 0;
  absl::Time next_message_time_ ABSL_GUARDED_BY(mutex_) = absl::InfinitePast();
  absl::Duration probe_delay_ ABSL_GUARDED_BY(mutex_);
  // The time from which the daemon is unresponsive, unless it responds to the current message.
  absl::Time response_deadline_ ABSL_GUARDED_BY(mutex_) = absl::InfiniteFuture();
};

}  // namespace kvkeep::client
