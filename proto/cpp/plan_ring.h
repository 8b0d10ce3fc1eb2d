// The shared memory through which the daemon sends plans to one worker and reads their outcomes.
// It consists of a PlanRing header followed by the serialized plans.
#pragma once

#include <atomic>
#include <cstdint>

#include "absl/time/time.h"

namespace kvkeep {

// The state of one ring entry. Only the transition from kPending is contended, and both sides make
// it by compare-and-swap. A worker that loses the race never writes the step's pages, so the daemon
// can reuse them without an acknowledgement.
//
//   kPending --worker--> kRunning --worker--> kQueued --worker's stream--> kFinished or kFailed
//            --daemon--> kCancelled
enum EntryState : int32_t {
  kPending = 1,
  kRunning,
  kQueued,  // All of the step's work has been enqueued on the worker's stream.
  kCancelled,
  kFinished,
  kFailed,
};

constexpr bool IsTerminalState(int32_t state) { return state >= kCancelled; }

struct PlanRing {
  static constexpr int32_t kVersion = 1;
  static constexpr uint32_t kEntryCount = 1024;
  static constexpr int64_t kHeaderBytes = 64 << 10;

  struct Entry {
    uint64_t step;
    int64_t offset;  // The byte offset of the serialized plan from the start of the ring.
    int64_t bytes;
    std::atomic<int32_t> error_flag;  // The kernels' error flag, stored before a terminal state.
    std::atomic<int32_t> state;
  };

  // Sets `published_count` to `count`, and wakes the worker if it is blocked in WaitForPlan.
  void PublishPlans(uint32_t count);
  // Blocks until `published_count` differs from `last_value` or `timeout` expires. May return
  // spuriously.
  void WaitForPlan(uint32_t last_value, absl::Duration timeout);
  // Wakes the threads that are blocked in WaitForMappingVersion.
  void NotifyMappingVersion();
  // Blocks until `requested_mapping_version` differs from `last_value`. May return spuriously.
  void WaitForMappingVersion(uint32_t last_value);

  // Returns the entry of the worker's `number`-th plan.
  Entry& entry(uint32_t number) { return entries[number % kEntryCount]; }

  // The number of plans that the daemon has written.
  alignas(64) std::atomic<uint32_t> published_count;
  std::atomic<uint32_t> closed;  // Nonzero once the daemon sends no more plans.
  // The number of plans that the worker has read.
  alignas(64) std::atomic<uint32_t> consumed_count;
  std::atomic<uint32_t> waiter_count;
  alignas(64) Entry entries[kEntryCount];
  // The ChunkVersions::version of an elastic pool's shard, and of the worker's mapping.
  std::atomic<uint32_t> requested_mapping_version;
  std::atomic<uint32_t> applied_mapping_version;
  // The latest fence of the page leases (see orders.proto), which the worker's stream writes.
  alignas(64) std::atomic<uint64_t> completed_fence;
  // Nonzero once the worker's device is idle and the worker will not access the pool again.
  std::atomic<uint32_t> is_detached;
};

static_assert(sizeof(PlanRing) <= PlanRing::kHeaderBytes);

}  // namespace kvkeep
