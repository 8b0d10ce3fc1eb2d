// Observes the workers of a PageLease through shared memory, without the daemon. Internal;
// thread-safe.
#pragma once

#include <cstdint>
#include <memory>
#include <utility>
#include <vector>

#include "absl/status/statusor.h"
#include "client/cpp/pool_impl.h"
#include "proto/cpp/takeover_table.h"

namespace kvkeep::client {

// Returns a new description of the takeover table of the opaque `pool`, followed by the plan rings
// of the workers that are bound to the client.
absl::StatusOr<std::vector<Fd>> FetchTakeoverDescriptors(PoolImpl& pool);

class BoundWorkers {
 public:
  // Maps the takeover table of the opaque `pool`, and the rings of the bound `worker_ids`.
  static absl::StatusOr<std::unique_ptr<BoundWorkers>> Create(PoolImpl& pool,
                                                              std::vector<uint64_t> worker_ids,
                                                              bool uses_mps);

  const std::vector<uint64_t>& ids() const { return worker_ids_; }
  const TakeoverTable& table() const { return table_; }
  // Whether any worker of the pool was an MPS client when the lease was created.
  bool uses_mps() const { return uses_mps_; }

  // Returns false once any of the workers has detached or exited.
  bool AreAllAttached() const;
  // Returns the latest fence that all of the workers have signaled.
  uint64_t GetCompletedFence() const;

 private:
  BoundWorkers(std::vector<uint64_t> worker_ids, TakeoverTable table, bool uses_mps)
      : worker_ids_(std::move(worker_ids)), table_(std::move(table)), uses_mps_(uses_mps) {}

  const std::vector<uint64_t> worker_ids_;
  const TakeoverTable table_;
  const bool uses_mps_;
  std::vector<DeviceResource> ring_headers_;
};

}  // namespace kvkeep::client
