// One pool: the KV cache of one model. Pool owns the following components, and callers use them
// directly. PoolFactory creates and recovers pools.
//
//   JournaledState     the cache and the workers' rings, their journal, and `state_mutex`
//   PoolMemory         the shards' device memory
//   TierSet            the host and disk tiers
//   EventPublisherSet  the KV event streams
//   WorkerManager      adds and retires workers, and waits for their steps
//   PrefixLoader       loads pages from the tiers and from peers
//   OperationExecutor  executes Schedule requests
//   DaemonOperations   row reads, sequence writes and daemon launches
//   PoolResizer        changes the capacity of an elastic pool
//
// Lock order, outermost first:
//   1. PoolResizer::resize_mutex_
//   2. JournaledState::state_mutex_
//   3. The locks that are acquired under `state_mutex_`:
//      - in the tiers: TierIndex::mutex_, WriteRequestQueue::mutex_, Tier::mutex_, DiskTier::mutex_
//      - in the event streams: PageChangeQueue::mutex_, EventPublisher::mutex_
//      - LoadTracker::mutex_, SnapshotFiles::mutex_, Pool::cached_status_mutex_
//   4. OperationExecutor::cancellation_mutex_, a leaf that cancellation checks also acquire under
//      LoadTracker::mutex_ and the tiers' locks
// PoolPages::mapping_mutex is acquired after `resize_mutex_` or HostBackend::reader_mutex_, and is
// never held together with `state_mutex_`.
#pragma once

#include <atomic>
#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"
#include "proto/cpp/takeover_table.h"
#include "server/memory/pool_memory.h"
#include "server/pool/daemon_operations.h"
#include "server/pool/event_publisher_set.h"
#include "server/pool/operation_executor.h"
#include "server/pool/pool_config.h"
#include "server/pool/pool_resizer.h"
#include "server/pool/prefix_loader.h"
#include "server/pool/worker_manager.h"
#include "server/state/journaled_state.h"
#include "server/tiers/tier_set.h"

namespace kvkeep {

// Thread-safe. No method may be called with `state_mutex` held.
class Pool {
 public:
  // The components whose construction can fail. Each may refer to those before it.
  struct Resources {
    std::unique_ptr<const PoolConfig> config;
    // Null unless the pool is opaque. Its lock must outlast every component that writes pages.
    std::unique_ptr<TakeoverTable> takeover_table;
    std::unique_ptr<PoolMemory> memory;
    std::unique_ptr<EventPublisherSet> events;
    std::unique_ptr<JournaledState> state;
    std::unique_ptr<TierSet> tiers;
  };

  // `target_pages` is the target capacity of an elastic pool.
  Pool(Resources resources, int32_t target_pages);
  Pool(const Pool&) = delete;
  Pool& operator=(const Pool&) = delete;
  ~Pool();

  // Returns the name of the keeper entry with the pool's descriptor. The name is the prefix of the
  // pool's other entry names.
  static std::string GetEntryName(uint64_t pool_id);
  // Returns the name of the entry that marks the pool with `entry_name` as deleted.
  static std::string GetTombstoneName(const std::string& entry_name);

  const v1::StoredPool& descriptor() const { return resources_.config->descriptor; }
  const v1::PoolInfo& info() const { return descriptor().info(); }
  int64_t created_unix_nanos() const { return descriptor().created_unix_nanos(); }
  const CacheOptions& cache_options() const { return resources_.config->cache_options; }
  const PoolPages& pages() const { return memory().pages(); }
  // True once StopServing has begun. It takes no lock.
  bool is_shut_down() const { return is_shut_down_; }

  JournaledState& state() const { return *resources_.state; }
  const PoolMemory& memory() const { return *resources_.memory; }
  WorkerManager& workers() { return workers_; }
  PrefixLoader& loader() { return loader_; }
  OperationExecutor& operations() { return operations_; }
  DaemonOperations& daemon_operations() { return daemon_operations_; }
  PoolResizer& resizer() { return resizer_; }

  // Returns kFailedPrecondition, with a message that names `operation`, if the pool is opaque.
  absl::Status CheckHasSequences(const char* operation) const;

  // Returns the current status, and caches it.
  v1::PoolStatus GetStatus() ABSL_LOCKS_EXCLUDED(cached_status_mutex_);
  // Like GetStatus, but returns the cached status if the pool is busy, as defined by
  // JournaledState::TryInspectState.
  v1::PoolStatus GetCurrentOrCachedStatus() ABSL_LOCKS_EXCLUDED(cached_status_mutex_);
  // Returns the time of the latest drop of `scope` by this pool, or by an earlier pool of the same
  // name that the drop log covers, or else absl::InfinitePast(). Fails if the log cannot be read.
  absl::StatusOr<absl::Time> FindScopeDropTime(ScopeTag scope);

  // Appends the descriptors of a TakeoverTableRequest's response to `descriptors`: the table, and
  // then the rings of the workers that are bound to `client`.
  absl::Status ExportTakeoverTable(ClientId client, std::vector<Fd>& descriptors);

  // Waits, until `deadline`, for a recovered pool to open its disk tier in the background.
  void WaitForDiskTier(absl::Time deadline);
  // Indexes the pages of completed steps, and syncs the disk tier without a rate limit. Fails on an
  // I/O error, or if the disk stops making progress.
  // REQUIRES: JournaledState::CheckpointForShutdown has not been called.
  absl::Status FlushDiskTier();

  // Marks the pool as deleted in the keeper, so that a later server would remove its files, and
  // calls StopServing. Unless `force`, returns kFailedPrecondition if it has workers, sequences or
  // leased pages.
  absl::Status MarkDeleted(bool force);
  // Removes the disk tier's files and, even if that fails, the pool's entries in the keeper.
  // REQUIRES: MarkDeleted has succeeded.
  absl::Status DeletePersistentState();
  // Rejects new steps, workers and loads, notifies the workers, and stops the event streams.
  void StopServing();

 private:
  v1::PoolStatus BuildAndCacheStatus(JournaledState& state)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(state.state_mutex()) ABSL_LOCKS_EXCLUDED(cached_status_mutex_);

  const Resources resources_;
  std::atomic<bool> is_shut_down_ = false;
  absl::Mutex cached_status_mutex_;
  v1::PoolStatus cached_status_ ABSL_GUARDED_BY(cached_status_mutex_);

  WorkerManager workers_;
  PrefixLoader loader_;
  OperationExecutor operations_;
  DaemonOperations daemon_operations_;
  PoolResizer resizer_;
};

}  // namespace kvkeep
