// Tracks the prefix loads of one pool that are queued or in progress, so that a drop can invalidate
// them and a step can reclaim their pages.
#pragma once

#include <atomic>
#include <cstdint>
#include <list>
#include <memory>
#include <optional>

#include "absl/container/flat_hash_map.h"
#include "absl/synchronization/mutex.h"
#include "server/base/timed_wait.h"
#include "server/tiers/page_source.h"

namespace kvkeep {

// Thread-safe. Its mutex may be acquired while the pool's `state_mutex` is held.
class LoadTracker {
 public:
  // One load. It is tracked from RegisterLoad until its destruction, which must follow the release
  // of its pages.
  class LoadHandle {
   public:
    LoadHandle(LoadTracker& tracker, ScopeTag scope, bool is_prefetch)
        : tracker_(tracker), scope_(scope), is_prefetch_(is_prefetch) {}
    ~LoadHandle();

    // A cancelled load stops after the current copy, and still indexes the pages that have arrived.
    bool is_cancelled() const { return is_cancelled_; }
    // An invalidated load is also cancelled, and must index nothing.
    bool is_invalidated() const { return is_invalidated_; }

   private:
    friend class LoadTracker;

    LoadTracker& tracker_;
    const ScopeTag scope_;
    const bool is_prefetch_;
    std::atomic<bool> is_cancelled_ = false;
    std::atomic<bool> is_invalidated_ = false;
  };

  // While this guard exists, all loads of `scope` are invalidated, including new ones. Without a
  // `scope` it applies to all loads.
  class InvalidationGuard {
   public:
    InvalidationGuard(LoadTracker& tracker, std::optional<ScopeTag> scope);
    InvalidationGuard(const InvalidationGuard&) = delete;
    ~InvalidationGuard();

   private:
    LoadTracker& tracker_;
    std::list<std::optional<ScopeTag>>::iterator position_;
  };

  // Gives one page allocation priority over loads. Usage:
  //   LoadTracker::PageReclaimer reclaimer(tracker);
  //   do { status = <allocate under state_mutex>; } while (reclaimer.ReclaimForRetry(status));
  class PageReclaimer {
   public:
    explicit PageReclaimer(LoadTracker& tracker) : tracker_(tracker) {}
    PageReclaimer(const PageReclaimer&) = delete;
    ~PageReclaimer();

    // Returns true if the allocation that returned `status` should be retried. If the allocation
    // lacks pages that loads have reserved, cancels those loads and waits up to one second for the
    // pages. REQUIRES: the pool's `state_mutex` is not held.
    bool ReclaimForRetry(const absl::Status& status);

   private:
    LoadTracker& tracker_;
    // The reclaim deadline, set at the first shortfall. While it is set, no load can reserve pages.
    std::optional<absl::Time> deadline_;
    // The pages that loads had reserved before the latest attempt.
    int64_t reserved_page_count_ = 0;
  };

  std::shared_ptr<LoadHandle> RegisterLoad(ScopeTag scope, bool is_prefetch)
      ABSL_LOCKS_EXCLUDED(mutex_);
  void CancelLoad(LoadHandle& load) ABSL_LOCKS_EXCLUDED(mutex_);
  void CancelAllLoads() ABSL_LOCKS_EXCLUDED(mutex_);
  // Makes a cancellation of `load` also cancel `peer`. A null `peer` removes the association.
  void SetPeerSource(LoadHandle& load, PageSource* peer) ABSL_LOCKS_EXCLUDED(mutex_);

  // Records that `load` is about to make `page_count` pages unavailable to steps, and to fill pages
  // beginning with `first_missing_key`. Returns false while an allocation is reclaiming pages, or
  // another load is filling that page.
  bool TryReservePages(LoadHandle& load, const std::optional<PageKey>& first_missing_key,
                       int64_t page_count) ABSL_LOCKS_EXCLUDED(mutex_);
  // Blocks until TryReservePages may succeed. REQUIRES: the pool's `state_mutex` is not held.
  absl::Status WaitUntilReservable(const std::optional<PageKey>& first_missing_key,
                                   CancelCheck is_cancelled) ABSL_LOCKS_EXCLUDED(mutex_);
  // Records that `load` has stopped filling its pages. It still references them.
  void MarkFillComplete(LoadHandle& load) ABSL_LOCKS_EXCLUDED(mutex_);
  // Undoes TryReservePages.
  void CancelReservation(LoadHandle& load) ABSL_LOCKS_EXCLUDED(mutex_);

 private:
  struct Reservation {
    std::optional<PageKey> first_missing_key;  // Empty unless the load is filling pages.
    int64_t page_count = 0;
  };

  void CancelLoadLocked(LoadHandle& load) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void InvalidateLoad(LoadHandle& load) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  bool CanReserve(const std::optional<PageKey>& first_missing_key) const
      ABSL_SHARED_LOCKS_REQUIRED(mutex_);
  int64_t CountReservedPages() const ABSL_SHARED_LOCKS_REQUIRED(mutex_);
  // Cancels loads, prefetches first, and waits until at most `max_page_count` pages are reserved.
  // Returns false at `deadline`.
  bool ReclaimPages(int64_t max_page_count, absl::Time deadline)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  // False until the first reservation, so that a pool without loads never takes `mutex_` in a step.
  std::atomic<bool> has_ever_reserved_ = false;

  mutable absl::Mutex mutex_;
  // Every registered load, with the peer source that it is reading from, or null.
  absl::flat_hash_map<LoadHandle*, PageSource*> loads_ ABSL_GUARDED_BY(mutex_);
  absl::flat_hash_map<LoadHandle*, Reservation> reservations_ ABSL_GUARDED_BY(mutex_);
  // The `scope` of each existing InvalidationGuard.
  std::list<std::optional<ScopeTag>> invalidated_scopes_ ABSL_GUARDED_BY(mutex_);
  int active_reclaimer_count_ ABSL_GUARDED_BY(mutex_) = 0;
};

}  // namespace kvkeep
