#include "server/state/worker_table.h"

#include <algorithm>
#include <utility>

#include "kernels/base/status_macros.h"

namespace kvkeep {
namespace {

constexpr size_t kMaxWorkerCount = 256;

bool MayAccessPages(const WorkerTable::Assignment& assignment) {
  return !assignment.completed() || assignment.in_flight_launch_count() > 0;
}

}  // namespace

const v1::StoredWorker* WorkerTable::FindWorker(uint64_t worker_id) const {
  const auto worker = std::ranges::find(
      workers_, worker_id, [](const v1::StoredWorker& candidate) { return candidate.info().id(); });
  return worker == workers_.end() ? nullptr : &*worker;
}

const v1::StoredStep* WorkerTable::FindStep(uint64_t step_id) const {
  const auto entry = steps_.find(step_id);
  return entry == steps_.end() ? nullptr : &entry->second;
}

const WorkerTable::Assignment* WorkerTable::FindAssignment(uint64_t step_id,
                                                           uint64_t worker_id) const {
  const v1::StoredStep* const step = FindStep(step_id);
  if (step == nullptr) return nullptr;
  for (const Assignment& assignment : step->assignments()) {
    if (assignment.worker() == worker_id) return &assignment;
  }
  return nullptr;
}

absl::StatusOr<WorkerGroup> WorkerTable::SelectWorkerGroup(
    uint64_t client_id, absl::Span<const uint64_t> worker_ids) const {
  WorkerGroup group(shard_count_);
  for (const uint64_t worker_id : worker_ids) {
    const v1::StoredWorker* worker = FindWorker(worker_id);
    if (worker == nullptr || worker->retired()) {
      return NotFound("pool %s has no worker %d", pool_name_, worker_id);
    }
    if (std::exchange(group[worker->info().shard()], worker) != nullptr) {
      return InvalidArgument(
          "worker %d is a duplicate for shard %d; expected exactly one worker per shard", worker_id,
          worker->info().shard());
    }
  }
  for (const v1::StoredWorker& worker : workers_) {
    if (worker_ids.empty() && worker.owner() == client_id && !worker.retired()) {
      group[worker.info().shard()] = &worker;
    }
  }
  const auto* const missing = std::ranges::find(group, nullptr);
  if (missing != group.end()) {
    return FailedPrecondition(
        "the operation has no worker on shard %d of pool %s: attach a worker, or specify another "
        "client's worker",
        missing - group.begin(), pool_name_);
  }
  return group;
}

absl::Status WorkerTable::BindWorkers(uint64_t client_id, absl::Span<const uint64_t> worker_ids) {
  KVKEEP_ASSIGN_OR_RETURN(const WorkerGroup group, SelectWorkerGroup(client_id, worker_ids));
  for (const v1::StoredWorker& worker : workers_) {
    const bool is_selected = std::ranges::contains(group, &worker);
    if (is_selected && worker.bound_client() != 0 && worker.bound_client() != client_id) {
      return FailedPrecondition("worker %d was bound to another client; attach a new worker",
                                worker.info().id());
    }
    if (!is_selected && worker.bound_client() == client_id) {
      return FailedPrecondition("the client cannot bind other workers until worker %d has detached",
                                worker.info().id());
    }
  }
  for (const v1::StoredWorker* worker : group) {
    workers_[worker - workers_.data()].set_bound_client(client_id);
  }
  return absl::OkStatus();
}

bool WorkerTable::HasBoundWorker(uint64_t client_id) const {
  return std::ranges::contains(workers_, client_id, &v1::StoredWorker::bound_client);
}

absl::Status WorkerTable::AddWorker(uint64_t owner_id, const v1::WorkerInfo& info) {
  if (workers_.size() >= kMaxWorkerCount) {
    return ResourceExhausted("pool %s has reached the limit of %d workers", pool_name_,
                             kMaxWorkerCount);
  }
  if (info.shard() < 0 || info.shard() >= shard_count_ || FindWorker(info.id()) != nullptr) {
    return Internal("cannot add worker %d: its id is in use, or its shard %d is not in [0, %d)",
                    info.id(), info.shard(), shard_count_);
  }
  v1::StoredWorker& worker = workers_.emplace_back();
  *worker.mutable_info() = info;
  worker.set_owner(owner_id);
  return absl::OkStatus();
}

absl::StatusOr<size_t> WorkerTable::FindWorkerIndex(uint64_t worker_id) const {
  const v1::StoredWorker* const worker = FindWorker(worker_id);
  if (worker == nullptr) return Internal("pool %s has no worker %d", pool_name_, worker_id);
  return worker - workers_.data();
}

std::vector<uint64_t> WorkerTable::ListIncompleteSteps(uint64_t worker_id) const {
  std::vector<uint64_t> step_ids;
  for (const auto& [step_id, step] : steps_) {
    const Assignment* const assignment = FindAssignment(step_id, worker_id);
    if (assignment != nullptr && !assignment->completed()) step_ids.push_back(step_id);
  }
  return step_ids;
}

absl::StatusOr<std::vector<uint64_t>> WorkerTable::RetireWorker(uint64_t worker_id) {
  KVKEEP_ASSIGN_OR_RETURN(const size_t index, FindWorkerIndex(worker_id));
  workers_[index].set_retired(true);
  return ListIncompleteSteps(worker_id);
}

absl::StatusOr<v1::StoredWorker> WorkerTable::RemoveWorker(uint64_t worker_id) {
  KVKEEP_ASSIGN_OR_RETURN(const size_t index, FindWorkerIndex(worker_id));
  if (const std::vector<uint64_t> step_ids = ListIncompleteSteps(worker_id); !step_ids.empty()) {
    return FailedPrecondition("cannot remove worker %d: it has not completed step %d", worker_id,
                              step_ids.front());
  }
  v1::StoredWorker worker = std::move(workers_[index]);
  workers_.erase(workers_.begin() + index);
  return worker;
}

v1::StoredStep& WorkerTable::AddStep(uint64_t step_id, uint64_t client_id,
                                     const WorkerGroup& group) {
  v1::StoredStep& step = steps_[step_id];
  step.set_id(step_id);
  step.set_client(client_id);
  for (const v1::StoredWorker* member : group) {
    v1::StoredWorker& worker = workers_[member - workers_.data()];
    Assignment& assignment = *step.add_assignments();
    assignment.set_worker(worker.info().id());
    assignment.set_plan_number(worker.plan_count());
    worker.set_plan_count(worker.plan_count() + 1);
  }
  return step;
}

bool WorkerTable::MarkStepCancelled(uint64_t step_id) {
  const auto entry = steps_.find(step_id);
  if (entry == steps_.end()) return false;
  entry->second.set_cancelled(true);
  return true;
}

absl::StatusOr<bool> WorkerTable::UpdateAssignment(v1::Record::KindCase kind,
                                                   const v1::Record::AssignmentUpdate& update) {
  const auto entry = steps_.find(update.step());
  auto* const assignment = const_cast<Assignment*>(FindAssignment(update.step(), update.worker()));
  const bool is_write = entry != steps_.end() && entry->second.assignments().empty();
  const bool is_pending = assignment != nullptr &&
                          (kind == v1::Record::kEndLaunch ? assignment->in_flight_launch_count() > 0
                                                          : !assignment->completed());
  if (is_write ? kind != v1::Record::kCompleteAssignment : !is_pending) {
    return Internal("worker %d has no pending assignment in step %d", update.worker(),
                    update.step());
  }

  if (kind == v1::Record::kBeginLaunch) {
    assignment->set_in_flight_launch_count(assignment->in_flight_launch_count() + 1);
  } else if (kind == v1::Record::kEndLaunch) {
    assignment->set_in_flight_launch_count(assignment->in_flight_launch_count() - 1);
    if (update.launched()) {
      assignment->set_page_operations_done(true);
      assignment->set_last_launch_number(update.launch_number());
    }
    if (update.has_failure()) assignment->set_launch_failure(update.failure().message());
  } else if (!is_write) {
    assignment->set_completed(true);
  }
  if (std::ranges::any_of(entry->second.assignments(), MayAccessPages)) return false;
  steps_.erase(entry);
  return true;
}

void WorkerTable::SaveSnapshot(v1::StoredPoolState& snapshot) const {
  snapshot.mutable_workers()->Add(workers_.begin(), workers_.end());
  for (const auto& [step_id, step] : steps_) *snapshot.add_steps() = step;
}

absl::Status WorkerTable::LoadSnapshot(v1::StoredPoolState& snapshot) {
  for (v1::StoredWorker& worker : *snapshot.mutable_workers()) {
    if (worker.info().shard() < 0 || worker.info().shard() >= shard_count_) {
      return DataLoss("the snapshot's worker %d is on shard %d; expected a shard in [0, %d)",
                      worker.info().id(), worker.info().shard(), shard_count_);
    }
    workers_.push_back(std::move(worker));
  }
  for (v1::StoredStep& step : *snapshot.mutable_steps()) {
    for (const Assignment& assignment : step.assignments()) {
      if (!assignment.completed() && FindWorker(assignment.worker()) == nullptr) {
        return DataLoss("the snapshot's step %d is assigned to unknown worker %d", step.id(),
                        assignment.worker());
      }
    }
    steps_[step.id()].Swap(&step);
  }
  return absl::OkStatus();
}

}  // namespace kvkeep
