// The producer end of one worker's PlanRing: it sends plans, and reads their completions.
#pragma once

#include <cstdint>
#include <deque>
#include <map>
#include <memory>
#include <optional>

#include "absl/status/statusor.h"
#include "kernels/device/device.h"
#include "kvkeep/v1/local.pb.h"
#include "proto/cpp/plan_ring.h"

namespace kvkeep {

// Returns the failure of a step whose worker detached or exited without completing it.
absl::Status MakeWorkerDetachedError(uint64_t worker_id);

// The worker can write the whole ring, so no value from the ring is used as an unchecked address.
//
// Not thread-safe. Once it is in a WorkerSet, JournaledState's `state_mutex` guards it.
class PlanRingWriter {
 public:
  // Reports that a worker no longer accesses the pages of a step.
  struct Completion {
    uint64_t step_id = 0;
    uint64_t worker_id = 0;
    absl::Status status;
  };

  // Creates the ring of a new worker. It assigns the worker's id, and replaces each limit in
  // `worker_info` that is 0 with its default.
  static absl::StatusOr<std::unique_ptr<PlanRingWriter>> Create(const v1::PoolInfo& pool_info,
                                                                v1::WorkerInfo worker_info);
  // Maps a ring for which a previous server journaled `plan_count` plans. `pending_steps` maps the
  // number of each plan that is not complete to its step id.
  static absl::StatusOr<std::unique_ptr<PlanRingWriter>> RecoverRing(
      const v1::PoolInfo& pool_info, const v1::WorkerInfo& worker_info, Fd ring_fd,
      uint32_t plan_count, const std::map<uint32_t, uint64_t>& pending_steps);

  const v1::WorkerInfo& info() const { return info_; }
  const Fd& ring_fd() const { return fd_; }
  int64_t ring_bytes() const { return mapping_.bytes(); }
  void SetUsesMps(bool uses_mps) { info_.set_uses_mps(uses_mps); }
  // Returns a descriptor of the ring for the worker. It carries a shared lock, which lasts while
  // any process, including a forked child, has the descriptor or a mapping of it.
  absl::StatusOr<Fd> OpenRingForWorker() const;

  // Returns kResourceExhausted unless the ring has space for the largest plan that the worker's
  // limits allow.
  absl::Status CheckCapacity();
  // Writes `plan` to the ring. The plan is not visible to the worker until PublishPlans.
  // REQUIRES: CheckCapacity has succeeded since the last WritePlan.
  void WritePlan(const v1::Plan& plan);
  void PublishPlans();

  int32_t GetPlanState(uint32_t plan_number) const { return ring().entry(plan_number).state; }
  // Cancels plan `plan_number` and returns true, unless the worker has begun it. A cancelled plan
  // never runs, and TakeCompletion does not report it.
  bool TryCancelPlan(uint32_t plan_number);
  // Returns the completion of the oldest pending plan, if it is complete. With `has_process_exited`
  // an incomplete plan is reported as failed, unless a forked child or MPS may still be running the
  // worker's GPU work.
  std::optional<Completion> TakeCompletion(bool has_process_exited);

  // Returns the latest lease fence that the worker's stream has written.
  uint64_t GetCompletedFence() const { return ring().completed_fence; }
  // Returns true if the worker has detached, or if its GPU work has ended with its process.
  bool HasStoppedAccess(bool has_process_exited) const {
    return ring().is_detached != 0 || (has_process_exited && !CanWorkOutliveProcess());
  }

  // Requests that the worker map `version` of an elastic pool's chunks.
  void RequestMappingVersion(uint32_t version);
  uint32_t GetMappedVersion() const { return ring().applied_mapping_version; }

  // Notifies the worker that it will receive no more plans.
  void CloseRing();
  // Like CloseRing, for the ring of a pool that could not be recovered.
  static void CloseRing(const Fd& ring_fd);

 private:
  struct SentPlan {
    uint64_t step_id = 0;
    int64_t offset = 0;
    int64_t bytes = 0;
    bool is_complete = false;
  };

  PlanRing& ring() const { return *mapping_.as<PlanRing>(); }
  absl::Status MapRing(const v1::PoolInfo& pool_info);
  bool CanWorkOutliveProcess() const;
  // Returns an offset at which `bytes` overlap no plan that the worker has not consumed.
  std::optional<int64_t> FindFreeOffset(int64_t bytes) const;

  v1::WorkerInfo info_;
  int64_t max_plan_bytes_ = 0;
  Fd fd_;
  DeviceResource mapping_;
  // The plans from `first_plan_number_` on. The first `completed_count_` of them are complete, and
  // the worker has consumed the first `consumed_count_`.
  std::deque<SentPlan> sent_plans_;
  uint32_t first_plan_number_ = 0;
  uint32_t completed_count_ = 0;
  uint32_t consumed_count_ = 0;
};

}  // namespace kvkeep
