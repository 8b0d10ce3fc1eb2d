#include "client/cpp/bound_workers.h"

#include <algorithm>

#include "proto/cpp/plan_ring.h"

namespace kvkeep::client {

absl::StatusOr<std::vector<Fd>> FetchTakeoverDescriptors(PoolImpl& pool) {
  v1::LocalRequest request;
  request.mutable_takeover_table()->set_pool(pool.info().id());
  v1::LocalResponse response;
  KVKEEP_ASSIGN_OR_RETURN(std::vector<Fd> descriptors,
                          pool.connection().SendLocalRequest(request, response));
  if (descriptors.empty()) {
    return ResourceExhausted("too many open files: cannot receive the takeover table of pool %s",
                             pool.info().name());
  }
  return descriptors;
}

absl::StatusOr<std::unique_ptr<BoundWorkers>> BoundWorkers::Create(PoolImpl& pool,
                                                                   std::vector<uint64_t> worker_ids,
                                                                   bool uses_mps) {
  KVKEEP_ASSIGN_OR_RETURN(std::vector<Fd> descriptors, FetchTakeoverDescriptors(pool));
  if (descriptors.size() != 1 + worker_ids.size()) {
    return FailedPrecondition(
        "received the plan rings of %d bound workers; expected %d. A worker has detached, or this "
        "process has too many open files",
        descriptors.size() - 1, worker_ids.size());
  }
  KVKEEP_ASSIGN_OR_RETURN(TakeoverTable table,
                          TakeoverTable::Map(std::move(descriptors[0]), pool.info().pages()));
  std::unique_ptr<BoundWorkers> workers(
      new BoundWorkers(std::move(worker_ids), std::move(table), uses_mps));
  for (const Fd& ring : absl::MakeConstSpan(descriptors).subspan(1)) {
    KVKEEP_ASSIGN_OR_RETURN(
        workers->ring_headers_.emplace_back(),
        GetCpuDevice().MapChunks({&ring, 1}, PlanRing::kHeaderBytes, PlanRing::kHeaderBytes));
  }
  return workers;
}

bool BoundWorkers::AreAllAttached() const {
  return std::ranges::all_of(worker_ids_,
                             [this](uint64_t id) { return table_.IsWorkerAttached(id); });
}

uint64_t BoundWorkers::GetCompletedFence() const {
  uint64_t fence = UINT64_MAX;
  for (const DeviceResource& header : ring_headers_) {
    fence = std::min(fence, header.as<PlanRing>()->completed_fence.load());
  }
  return fence;
}

}  // namespace kvkeep::client
