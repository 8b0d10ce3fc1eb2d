// The plan rings of a pool's workers.
#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/container/inlined_vector.h"
#include "absl/functional/function_ref.h"
#include "server/keeper/store.h"
#include "server/state/plan_ring_writer.h"
#include "server/state/worker_table.h"

namespace kvkeep {

// Has one ring for each worker in the pool's WorkerTable. The table is the journaled description of
// the workers; this class is the live connection to them.
//
// Not thread-safe. It belongs to JournaledState, and is guarded by its `state_mutex`.
class WorkerSet {
 public:
  using RingList = absl::InlinedVector<PlanRingWriter*, 8>;

  // Returns the name of the keeper entry that has the ring of `worker_id`.
  static std::string GetRingEntryName(const std::string& pool_entry_name, uint64_t worker_id);

  // Maps the ring of each worker in `table`, and erases those rings from `entries`.
  absl::Status RecoverRings(const v1::PoolInfo& pool_info, const WorkerTable& table,
                            const std::string& pool_entry_name, StoreEntries& entries);

  size_t size() const { return rings_.size(); }
  void AddRing(std::unique_ptr<PlanRingWriter> ring);
  void RemoveRing(uint64_t worker_id) { rings_.erase(worker_id); }
  // REQUIRES: the set has a ring for `worker_id`.
  PlanRingWriter& GetRing(uint64_t worker_id) const { return *rings_.at(worker_id); }
  // Notifies every worker that it will receive no more plans.
  void CloseRings();

  // Returns the rings of `group`, or kResourceExhausted if any ring lacks space for another plan.
  absl::StatusOr<RingList> SelectRings(const WorkerGroup& group);
  // Calls `on_completion` for each assignment that a worker has completed since the last call.
  // `on_completion` must not add or remove rings.
  void PollCompletions(absl::FunctionRef<void(const PlanRingWriter::Completion&)> on_completion);
  // Returns the latest fence that all workers bound to `client_id` have written, or 0 if there is
  // no such worker.
  uint64_t GetCompletedFence(const WorkerTable& table, uint64_t client_id) const;
  // Cancels the assignments of `step` that have not begun, and returns the ids of their workers.
  absl::InlinedVector<uint64_t, 8> CancelStep(const v1::StoredStep& step);
  // Returns true if every worker has enqueued or completed its GPU work for `step`.
  bool IsStepQueued(const v1::StoredStep& step) const;

  // Requests that each worker map the chunks of `shard_versions[shard]`. See PoolResizer.
  void PublishMappingVersions(std::vector<uint32_t> shard_versions);
  // Returns true if the worker of `ring` maps an older version than the published one.
  bool IsMappingStale(const PlanRingWriter& ring) const;
  // Counts the workers for which IsMappingStale is true. A retired worker runs no new steps, but
  // still maps its chunks.
  int32_t CountStaleWorkers(const WorkerTable& table, bool include_retired) const;

 private:
  absl::flat_hash_map<uint64_t, std::unique_ptr<PlanRingWriter>> rings_;  // Keyed by worker id.
  std::vector<uint32_t> mapping_versions_;                                // Indexed by shard.
};

}  // namespace kvkeep
