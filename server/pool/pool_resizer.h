// Reconciles an elastic pool's capacity and memory with its target capacity.
//
// To grow: allocate the chunks, wait until every worker has mapped them, and raise the capacity.
// To shrink: lower the capacity, wait until no page above it is referenced, free the chunks, and
// wait until every worker has unmapped them. Each pass resumes from the current state, so a resize
// continues after a server restart.
#pragma once

#include <atomic>
#include <cstdint>
#include <string>

#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"
#include "proto/cpp/takeover_table.h"
#include "server/base/task_queue.h"
#include "server/memory/pool_memory.h"
#include "server/pool/pool_config.h"
#include "server/state/journaled_state.h"

namespace kvkeep {

// Thread-safe. A fixed-size pool has a resizer too, which rejects every request.
class PoolResizer {
 public:
  // Returns the target capacity that is stored in `entries`, or else the initial capacity.
  static absl::StatusOr<int32_t> RecoverTargetCapacity(const PoolConfig& config,
                                                       StoreEntries& entries);

  // Publishes the memory's mapping versions to the workers, without polling them. The resizer
  // keeps the usable page count of `takeover_table`, which may be null, current.
  PoolResizer(const PoolConfig& config, JournaledState& state, PoolMemory& memory,
              TakeoverTable* takeover_table, int32_t target_pages);

  // While `resize_mutex_` is held, the pool's capacity and chunks do not change.
  absl::Mutex& resize_mutex() ABSL_LOCK_RETURNED(resize_mutex_) { return resize_mutex_; }

  // Sets the target capacity to `size` (such as "8GiB") or to `page_count`, of which exactly one
  // must be given, and starts the resize. FillStatus reports its progress. Returns
  // kResourceExhausted if the device has too little free memory.
  absl::Status RequestResize(const std::string& size, int32_t page_count)
      ABSL_LOCKS_EXCLUDED(resize_mutex_, state_.state_mutex());
  // Runs passes on a background thread, until the pool has its target capacity or is closed.
  void StartResizeLoop();

  // Sets `status.memory_bytes` and, for an elastic pool, `status.resize`.
  // REQUIRES: `state_mutex` is held. This is asserted at run time.
  void FillStatus(v1::PoolStatus& status) const;

 private:
  absl::StatusOr<int32_t> ParseTargetPages(const std::string& size, int32_t page_count) const;
  void RunResizeLoop() ABSL_LOCKS_EXCLUDED(resize_mutex_);
  // Persists the target, and runs one pass.
  absl::Status SetTargetCapacity(int32_t page_count) ABSL_EXCLUSIVE_LOCKS_REQUIRED(resize_mutex_);
  // Makes as much progress as is possible without waiting. With `retries_relocation`, it tries
  // again to relocate the indexed pages above the capacity.
  absl::Status RunResizePass(bool retries_relocation) ABSL_EXCLUSIVE_LOCKS_REQUIRED(resize_mutex_);
  // Sets the cache's capacity, and relocates the indexed pages that lie above it.
  absl::Status SetCacheCapacity(int32_t page_count) ABSL_EXCLUSIVE_LOCKS_REQUIRED(resize_mutex_);
  // Copies `source_pages` to the pages of `destination`, which replace them in the index. Then ends
  // the read of `destination`.
  absl::Status RelocatePages(absl::Span<const PageId> source_pages,
                             const Cache::PageRefSet& destination, PageCopier& copier)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(resize_mutex_);

  // Applies an acquire_pages or set_capacity record.
  absl::StatusOr<Cache::PageRefSet> ApplyPageRefRecord(const v1::Record& record)
      ABSL_LOCKS_EXCLUDED(state_.state_mutex());
  // Returns kNotFound if the pool is closed.
  absl::StatusOr<CacheStats> GetOpenCacheStats() ABSL_LOCKS_EXCLUDED(state_.state_mutex());
  void PublishUsablePageCount(int32_t page_count);
  void PublishMappingStatus(PoolMemory::MappingStatus mapping)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(state_.state_mutex());
  v1::ResizeStatus GetResizeStatus() const ABSL_EXCLUSIVE_LOCKS_REQUIRED(state_.state_mutex());

  const PoolConfig& config_;
  JournaledState& state_;
  PoolMemory& memory_;
  TakeoverTable* const takeover_table_;

  absl::Mutex resize_mutex_ ABSL_ACQUIRED_BEFORE(state_.state_mutex());
  // `target_pages_` is written under `resize_mutex_`, and is atomic because FillStatus reads it
  // without that lock.
  std::atomic<int32_t> target_pages_;

  // The allocated bytes of each shard, as last published to the workers.
  int64_t allocated_shard_bytes_ ABSL_GUARDED_BY(state_.state_mutex()) = 0;
  // The target capacity for which exactly the required chunks are allocated, or 0.
  int32_t mapped_capacity_pages_ ABSL_GUARDED_BY(state_.state_mutex()) = 0;
  // The error message of the last background pass.
  std::string last_error_ ABSL_GUARDED_BY(state_.state_mutex());

  TaskQueue resize_thread_{1, 1};  // Declared last, so that it stops first.
};

}  // namespace kvkeep
