// Keeps a worker's mapping of an elastic pool current, even while the worker is idle. Internal;
// thread-safe.
#pragma once

#include <atomic>
#include <future>
#include <memory>
#include <optional>
#include <thread>

#include "client/cpp/annotated_mutex.h"
#include "client/cpp/worker_memory.h"

namespace kvkeep::client {

// A background thread fetches each new version of the shard's chunks. Chunks are remapped only
// between steps, after the previous step's GPU work has finished, because a cancelled step may
// still read pages that the pool has released. A worker that only accesses leased pages is never in
// a step, and needs no such wait, because a chunk with a leased page does not change.
class ResizeWatcher {
 public:
  // Starts the background thread.
  static absl::StatusOr<std::unique_ptr<ResizeWatcher>> Create(std::shared_ptr<PoolImpl> pool,
                                                               std::shared_ptr<WorkerMemory> memory,
                                                               int32_t shard);
  ~ResizeWatcher();

  // Returns an error if a remapping has failed.
  absl::Status CheckMappingValid() ABSL_LOCKS_EXCLUDED(mutex_);
  // Defers remapping until EndStep. Returns an error if an earlier remapping failed.
  absl::Status BeginStep() ABSL_LOCKS_EXCLUDED(mutex_);
  // Applies a deferred remapping, after the work on `stream`.
  absl::Status EndStep(Stream stream) ABSL_LOCKS_EXCLUDED(mutex_);

 private:
  ResizeWatcher(std::shared_ptr<PoolImpl> pool, std::shared_ptr<WorkerMemory> memory, int32_t shard,
                DeviceResource fence_stream);

  void RunWatchLoop() ABSL_LOCKS_EXCLUDED(mutex_);
  void ApplyPendingUpdate() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  const std::shared_ptr<PoolImpl> pool_;
  const std::shared_ptr<WorkerMemory> memory_;
  const int32_t shard_;
  // A stream that depends on each step's GPU work, and is synchronized before remapping. The
  // worker's own streams cannot be synchronized, because they may be capturing a CUDA graph.
  const DeviceResource fence_stream_;

  AnnotatedMutex mutex_;
  bool is_in_step_ ABSL_GUARDED_BY(mutex_) = false;
  std::optional<ShardChunks> pending_update_ ABSL_GUARDED_BY(mutex_);
  absl::Status mapping_status_ ABSL_GUARDED_BY(mutex_);  // The first remapping error.

  // Whether `mapping_status_` is an error, for callers that must not wait for a remapping.
  std::atomic<bool> has_failed_ = false;

  std::atomic<bool> is_stopping_ = false;
  std::future<void> thread_finished_;
  std::thread thread_;
};

}  // namespace kvkeep::client
