#include "server/state/worker_set.h"

#include <algorithm>
#include <map>
#include <optional>
#include <utility>

#include "absl/strings/str_cat.h"
#include "kernels/base/status_macros.h"

namespace kvkeep {

std::string WorkerSet::GetRingEntryName(const std::string& pool_entry_name, uint64_t worker_id) {
  return absl::StrCat(pool_entry_name, "/worker/", worker_id);
}

absl::Status WorkerSet::RecoverRings(const v1::PoolInfo& pool_info, const WorkerTable& table,
                                     const std::string& pool_entry_name, StoreEntries& entries) {
  for (const v1::StoredWorker& worker : table.workers()) {
    const uint64_t worker_id = worker.info().id();
    std::map<uint32_t, uint64_t> pending_steps;
    for (const auto& [step_id, step] : table.steps()) {
      const WorkerTable::Assignment* const assignment = table.FindAssignment(step_id, worker_id);
      if (assignment != nullptr && !assignment->completed()) {
        pending_steps[assignment->plan_number()] = step_id;
      }
    }
    const std::vector<Fd>& fds = entries[GetRingEntryName(pool_entry_name, worker_id)].fds;
    KVKEEP_ASSIGN_OR_RETURN(rings_[worker_id],
                            PlanRingWriter::RecoverRing(pool_info, worker.info(),
                                                        fds.empty() ? Fd() : fds[0].Duplicate(),
                                                        worker.plan_count(), pending_steps));
  }
  // After an error all entries remain, so that the caller can close every ring.
  for (const auto& [worker_id, ring] : rings_) {
    entries.erase(GetRingEntryName(pool_entry_name, worker_id));
  }
  return absl::OkStatus();
}

void WorkerSet::AddRing(std::unique_ptr<PlanRingWriter> ring) {
  const uint64_t worker_id = ring->info().id();
  rings_[worker_id] = std::move(ring);
}

void WorkerSet::CloseRings() {
  for (const auto& [worker_id, ring] : rings_) ring->CloseRing();
}

absl::StatusOr<WorkerSet::RingList> WorkerSet::SelectRings(const WorkerGroup& group) {
  RingList rings;
  for (const v1::StoredWorker* worker : group) {
    KVKEEP_RETURN_IF_ERROR(rings.emplace_back(&GetRing(worker->info().id()))->CheckCapacity());
  }
  return rings;
}

void WorkerSet::PollCompletions(
    absl::FunctionRef<void(const PlanRingWriter::Completion&)> on_completion) {
  for (const auto& [worker_id, ring] : rings_) {
    while (const auto completion = ring->TakeCompletion(/*has_process_exited=*/false)) {
      on_completion(*completion);
    }
  }
}

uint64_t WorkerSet::GetCompletedFence(const WorkerTable& table, uint64_t client_id) const {
  std::optional<uint64_t> fence;
  for (const v1::StoredWorker& worker : table.workers()) {
    if (worker.bound_client() != client_id) continue;
    fence = std::min(fence.value_or(UINT64_MAX), GetRing(worker.info().id()).GetCompletedFence());
  }
  return fence.value_or(0);
}

absl::InlinedVector<uint64_t, 8> WorkerSet::CancelStep(const v1::StoredStep& step) {
  absl::InlinedVector<uint64_t, 8> worker_ids;
  for (const WorkerTable::Assignment& assignment : step.assignments()) {
    if (!assignment.completed() &&
        GetRing(assignment.worker()).TryCancelPlan(assignment.plan_number())) {
      worker_ids.push_back(assignment.worker());
    }
  }
  return worker_ids;
}

bool WorkerSet::IsStepQueued(const v1::StoredStep& step) const {
  return std::ranges::all_of(step.assignments(), [&](const WorkerTable::Assignment& assignment) {
    return assignment.completed() ||
           GetRing(assignment.worker()).GetPlanState(assignment.plan_number()) >= kQueued;
  });
}

void WorkerSet::PublishMappingVersions(std::vector<uint32_t> shard_versions) {
  mapping_versions_ = std::move(shard_versions);
  for (const auto& [worker_id, ring] : rings_) {
    ring->RequestMappingVersion(mapping_versions_[ring->info().shard()]);
  }
}

bool WorkerSet::IsMappingStale(const PlanRingWriter& ring) const {
  return ring.GetMappedVersion() < mapping_versions_[ring.info().shard()];
}

int32_t WorkerSet::CountStaleWorkers(const WorkerTable& table, bool include_retired) const {
  return static_cast<int32_t>(
      std::ranges::count_if(table.workers(), [&](const v1::StoredWorker& worker) {
        return (include_retired || !worker.retired()) &&
               IsMappingStale(GetRing(worker.info().id()));
      }));
}

}  // namespace kvkeep
