// Replaces the daemon for one PageLease, after the daemon has exited or deleted the pool. Internal;
// only the lease's thread uses it.
#pragma once

#include <array>
#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "client/cpp/bound_workers.h"
#include "client/cpp/leased_pages.h"

namespace kvkeep::client {

// The surviving leases are the members of the pool's TakeoverTable:
//
// 1. A lease sets its bit in the holder mask of each page that it references.
// 2. Once its workers have passed the fences of its earlier releases, it records their ids.
// 3. It allocates only after every attached worker has been recorded. Any other worker, such as one
//    whose scheduler has exited or uses no PageLease, could access pages that the table omits.
//
// A page is free if its mask has no bit of a member with an attached worker, and is allocated by
// compare-and-swap. No step takes a lock, so a member that is stopped later blocks no other member.
// Minimums have the same meaning as in the daemon.
class TakeoverAllocator {
 public:
  // Performs step 1 for `pages`. Returns null if the table is full. `workers` must outlive the
  // result. REQUIRES: the daemon is no longer attached to the table.
  static std::unique_ptr<TakeoverAllocator> Create(const BoundWorkers& workers,
                                                   const LeasedPages& pages);

  // Makes progress on steps 2 and 3. Returns true, and then always true, once they are complete.
  bool PollReady(absl::Time now);
  // Executes lease orders as the daemon would, except that nothing is ever cached.
  // REQUIRES: PollReady has returned true, and no order was taken from `pages` before that.
  std::vector<absl::StatusOr<v1::Result>> ExecuteOrders(absl::Span<const v1::Order> orders,
                                                        absl::Time now);

 private:
  TakeoverAllocator(const BoundWorkers& workers, uint32_t member_index, uint64_t recording_fence);

  TakeoverTable::Member& member() const { return table_.header().members[member_index_]; }
  uint64_t member_bit() const { return uint64_t{1} << member_index_; }

  void SetMinimum(int32_t page_count);
  void QueueRelease(const v1::ReleasePagesOrder& release);
  // Clears this member's bit for the released pages that no queued GPU work can access.
  void CompleteReleases();
  void AllocatePages(int32_t count, absl::Time now, v1::LeaseResult& result);
  // Returns the mask of the members whose workers can still access pages.
  uint64_t FindLiveMembers(absl::Time now);
  int64_t CountAvailablePages(uint64_t live_members) const;

  const BoundWorkers& workers_;
  const TakeoverTable& table_;
  const uint32_t member_index_;
  const uint64_t recording_fence_;  // The fence that step 2 waits for.
  // The first times at which no unrecorded worker, and no worker of each member, was attached.
  absl::Time all_recorded_time_ = absl::InfiniteFuture();
  std::array<std::optional<absl::Time>, TakeoverTable::kMaxMembers> exit_times_;
  bool is_ready_ = false;

  struct References {
    int32_t held_count = 0;
    int32_t pending_count = 0;
  };
  absl::flat_hash_map<int32_t, References> references_;  // The pages that have member_bit().
  std::multimap<uint64_t, int32_t> pending_releases_;    // Maps a fence to a page.
};

}  // namespace kvkeep::client
