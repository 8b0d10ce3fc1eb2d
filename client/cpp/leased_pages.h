// The pages of a PageLease, and its orders that have not been sent. Internal; not thread-safe.
#pragma once

#include <cstdint>
#include <limits>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "absl/types/span.h"
#include "client/cpp/pool.h"

namespace kvkeep::client {

// Each reference that the daemon counts for the client is in exactly one state:
//
//   allocation --> spare --TakePages--> writable --PublishPages--> shared <-- acquisition
//                  spare <--ReleasePages-- writable                shared --ReleasePages--> queued
//                  spare --ReturnSurplus--> queued --TakeOrders--> released
//
// The class has no thread, RPC or clock. A method that returns an error has changed nothing.
class LeasedPages {
 public:
  // The minimum time between two returns of a surplus.
  static constexpr absl::Duration kSurplusPeriod = absl::Milliseconds(100);
  // The time without a step or a taken page after which the lease is idle.
  static constexpr absl::Duration kIdleTime = absl::Milliseconds(500);

  explicit LeasedPages(int32_t max_spare_pages) : max_spare_pages_(max_spare_pages) {}

  int32_t spare_page_count() const { return static_cast<int32_t>(spare_pages_.size()); }
  int32_t held_page_count() const { return static_cast<int32_t>(held_pages_.size()); }
  int32_t available_page_count() const { return available_page_count_; }
  // The number of released references that were waiting for a fence at the last allocation.
  int32_t pending_page_count() const { return pending_page_count_; }
  int32_t min_pages() const { return min_pages_; }
  uint64_t fence() const { return fence_; }
  // A fence after which no worker accesses any page that has been released.
  uint64_t last_release_fence() const { return last_release_fence_; }
  bool has_orders() const { return !orders_.empty() || has_minimum_changed_; }

  // Records the result of an AllocatePagesOrder.
  void AddAllocatedPages(const v1::LeaseResult& result);
  // Adds one reference to each of `pages` that is not 0.
  void AddAcquiredPages(absl::Span<const int32_t> pages);

  // These methods implement the PageLease methods of the same names.
  uint64_t AdvanceFence();
  absl::StatusOr<std::vector<int32_t>> TakePages(int32_t count);
  absl::Status PublishPages(v1::PublishPagesOrder publication);
  absl::Status ReleasePages(absl::Span<const int32_t> pages, const ReleaseOptions& options);
  void SetMinimum(int32_t page_count);
  // Releases the held and spare pages, and removes the minimum. Later allocations are returned too.
  void ReleaseAllPages();

  // Keeps `count` spare pages from being returned until they are taken. Replaces the previous
  // guarantee.
  void GuaranteeSparePages(int32_t count);
  // Returns pages above `last_page` to the daemon whenever they would be spare, but not while they
  // are guaranteed. With a `last_page` of 0 the lease keeps no spare pages.
  void SetPageLimit(int32_t last_page);
  // Likewise returns the pages that were allocated under a different `drop_count`, because the
  // daemon does not index a page that was allocated before a scope was dropped.
  void SetDropCount(uint32_t drop_count);
  // Queues the release of the spare pages that the engine is unlikely to need.
  void ReturnSurplus(absl::Time now);
  // Makes a page spare again if its release and its publication are both still queued. No other
  // client can have acquired such a page.
  void ReclaimUnsentPages();

  // Returns the number of pages that would restore the spare pages. The refill takes at most half
  // of the pool's remaining pages, so that it does not starve another client.
  int32_t CountRefillPages() const;
  bool IsBelowLowWatermark() const { return CountRefillPages() > spare_page_count(); }

  // Removes and returns the queued orders.
  std::vector<v1::Order> TakeOrders();
  // Returns a page once for each reference that is spare, held or queued for release.
  std::vector<int32_t> ListReferences() const;

 private:
  struct SparePage {
    int32_t page = 0;
    uint32_t drop_count = 0;  // The value of `drop_count_` when the page was allocated.
    uint64_t fence = 0;       // The workers do not access the page after this fence.
  };
  struct HeldPage {
    int32_t ref_count = 0;
    uint32_t drop_count = 0;
    bool is_shared = false;
    uint64_t time = 0;  // The value of `clock_` when the page was taken or first acquired.
  };

  absl::Status ValidateFence(uint64_t fence) const;
  int32_t GetSpareTarget() const;
  bool IsUnusable(const SparePage& spare) const;
  void AddSparePage(SparePage spare);
  void QueueRelease(absl::Span<const int32_t> pages, const ReleaseOptions& options);
  // Queues the release of the first `count` spare pages.
  void ReturnSparePages(int32_t count);
  void ReturnUnusablePages();

  const int32_t max_spare_pages_;
  std::vector<SparePage> spare_pages_;  // A stack, so that the first pages are unused the longest.
  absl::flat_hash_map<int32_t, HeldPage> held_pages_;
  std::vector<v1::Order> orders_;
  uint64_t clock_ = 0;
  uint64_t fence_ = 0;
  uint64_t last_release_fence_ = 0;

  int32_t available_page_count_ = 0;
  int32_t pending_page_count_ = 0;
  int32_t guaranteed_page_count_ = 0;
  int32_t min_pages_ = 0;
  bool has_minimum_changed_ = false;
  int32_t last_page_ = std::numeric_limits<int32_t>::max();
  uint32_t drop_count_ = 0;
  bool has_unusable_pages_ = false;  // False only if no spare page IsUnusable.

  bool was_active_ = false;  // True if the engine was active since the last ReturnSurplus.
  absl::Time last_active_time_ = absl::InfinitePast();
  absl::Time next_surplus_time_ = absl::InfinitePast();
};

}  // namespace kvkeep::client
