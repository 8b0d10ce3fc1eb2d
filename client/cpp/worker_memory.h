// The memory that a worker maps and allocates. Internal.
#pragma once

#include <memory>

#include "client/cpp/plan_arrays.h"
#include "client/cpp/plan_reader.h"
#include "client/cpp/pool_impl.h"
#include "client/cpp/shard_mapping.h"
#include "client/cpp/worker.h"

namespace kvkeep::client {

// Tensors that point into this memory share its ownership, so it can outlive the worker.
struct WorkerMemory {
  Device& device;
  std::unique_ptr<ShardMapping> mapping;
  std::shared_ptr<void> mapping_registration;  // The result of RegisterPoolMapping.
  PoolView view;
  PlanReader reader;
  std::unique_ptr<PlanArrays> arrays;  // Null for an opaque pool.
  // Holds the worker's lock on an opaque pool's TakeoverTable, until the worker detaches.
  Fd takeover_lock;
};

// Creates a worker in the daemon, maps its memory and activates it. Sets `info` to the worker's id
// and limits. On error the daemon retains no worker.
absl::StatusOr<std::shared_ptr<WorkerMemory>> AttachWorkerMemory(PoolImpl& pool,
                                                                 const WorkerOptions& options,
                                                                 v1::WorkerInfo& info);

absl::Status SendDetachRequest(PoolImpl& pool, uint64_t worker_id);

}  // namespace kvkeep::client
