// The journaled description of a pool's workers and of the steps that they have not completed.
#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <vector>

#include "absl/container/inlined_vector.h"
#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "kvkeep/v1/stored.pb.h"

namespace kvkeep {

// The workers that run one step, indexed by shard. The pointers are valid until a worker is added
// or removed.
using WorkerGroup = absl::InlinedVector<const v1::StoredWorker*, 8>;

// A component of PoolState. Deterministic and not thread-safe. A call that returns an error has
// changed nothing.
class WorkerTable {
 public:
  using Assignment = v1::StoredStep::Assignment;

  // `pool_name` is used in error messages.
  WorkerTable(std::string pool_name, int32_t shard_count)
      : pool_name_(std::move(pool_name)), shard_count_(shard_count) {}

  // Workers are in the order of their addition, and include retired workers.
  const std::vector<v1::StoredWorker>& workers() const { return workers_; }
  // The steps whose pages may still be accessed, by step id.
  const std::map<uint64_t, v1::StoredStep>& steps() const { return steps_; }

  // Each Find function returns null if the table has no such entry.
  const v1::StoredWorker* FindWorker(uint64_t worker_id) const;
  const v1::StoredStep* FindStep(uint64_t step_id) const;
  const Assignment* FindAssignment(uint64_t step_id, uint64_t worker_id) const;

  // Returns one active worker for each shard: those in `worker_ids` or, if that is empty, the
  // newest workers of `client_id`.
  absl::StatusOr<WorkerGroup> SelectWorkerGroup(uint64_t client_id,
                                                absl::Span<const uint64_t> worker_ids) const;

  // Binds the workers that SelectWorkerGroup returns to the page lease of `client_id`. Fails if the
  // client has other bound workers, or if one of the workers was bound to another client.
  absl::Status BindWorkers(uint64_t client_id, absl::Span<const uint64_t> worker_ids);
  bool HasBoundWorker(uint64_t client_id) const;

  absl::Status AddWorker(uint64_t owner_id, const v1::WorkerInfo& info);
  // Excludes the worker from new steps, and returns the ids of the steps that it has not completed.
  absl::StatusOr<std::vector<uint64_t>> RetireWorker(uint64_t worker_id);
  // Returns the removed worker, or kFailedPrecondition while it has a step that it has not
  // completed.
  absl::StatusOr<v1::StoredWorker> RemoveWorker(uint64_t worker_id);

  // Adds a step with one assignment for each worker of `group`, which is empty for a sequence
  // write.
  v1::StoredStep& AddStep(uint64_t step_id, uint64_t client_id, const WorkerGroup& group);
  // Returns false if the table has no such step.
  bool MarkStepCancelled(uint64_t step_id);
  // Applies a complete_assignment, begin_launch or end_launch record. Once all assignments of the
  // step are complete and no launch is in flight, removes the step and returns true.
  absl::StatusOr<bool> UpdateAssignment(v1::Record::KindCase kind,
                                        const v1::Record::AssignmentUpdate& update);

  void SaveSnapshot(v1::StoredPoolState& snapshot) const;
  // Moves the workers and steps out of `snapshot`. Returns kDataLoss if they are inconsistent.
  absl::Status LoadSnapshot(v1::StoredPoolState& snapshot);

 private:
  // Returns kInternal for an unknown worker, which only a corrupt journal can refer to.
  absl::StatusOr<size_t> FindWorkerIndex(uint64_t worker_id) const;
  std::vector<uint64_t> ListIncompleteSteps(uint64_t worker_id) const;

  const std::string pool_name_;
  const int32_t shard_count_;
  std::vector<v1::StoredWorker> workers_;
  std::map<uint64_t, v1::StoredStep> steps_;
};

}  // namespace kvkeep
