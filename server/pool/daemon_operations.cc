#include "server/pool/daemon_operations.h"

#include <map>
#include <set>

#include "proto/cpp/conversions.h"

namespace kvkeep {

DaemonOperations::SequenceWrite::~SequenceWrite() {
  if (operations_ != nullptr) operations_->EndWrite(client_, plan_.step(), nullptr).IgnoreError();
}

absl::Status DaemonOperations::SequenceWrite::CommitRows(const v1::CommitOrder& commit) {
  return std::exchange(operations_, nullptr)->EndWrite(client_, plan_.step(), &commit);
}

DaemonOperations::StepLaunch::~StepLaunch() {
  if (operations_ != nullptr) operations_->EndLaunch(target_, std::nullopt);
}

void DaemonOperations::StepLaunch::ReportResult(const absl::Status& status) {
  std::exchange(operations_, nullptr)->EndLaunch(target_, status);
}

absl::StatusOr<DaemonOperations::RowRead> DaemonOperations::BeginRead(
    ClientId client, const v1::Record::Read& range, const WaitOptions& wait_options,
    const std::function<absl::Status(const Cache&)>& validate) {
  v1::Record record = MakeClientRecord(client);
  *record.mutable_begin_read() = range;
  while (true) {
    Cache::RowRead read;
    {
      const JournaledState::PollingGuard guard(state_);
      if (validate) KVKEEP_RETURN_IF_ERROR(validate(state_.pool_state().cache()));
      KVKEEP_ASSIGN_OR_RETURN(read, state_.ApplyAndLog<Cache::RowRead>(record));
    }
    if (!read.blocked_by) return RowRead{std::move(read.slots), PageRefGuard(state_, read.id)};
    KVKEEP_RETURN_IF_ERROR(workers_.WaitForStep(std::to_underlying(*read.blocked_by), wait_options,
                                                /*only_if_queued=*/false));
  }
}

absl::StatusOr<DaemonOperations::SequenceWrite> DaemonOperations::BeginWrite(ClientId client,
                                                                             uint64_t sequence_id,
                                                                             int32_t token_count) {
  v1::Record record = MakeClientRecord(client);
  record.mutable_begin_write()->set_sequence(sequence_id);
  record.mutable_begin_write()->set_tokens(token_count);
  LoadTracker::PageReclaimer reclaimer(load_tracker_);
  absl::StatusOr<v1::Plan> plan;
  do {
    const JournaledState::PollingGuard guard(state_);
    KVKEEP_RETURN_IF_ERROR(state_.CheckOpen());
    plan = state_.ApplyAndLog<v1::Plan>(record);
  } while (reclaimer.ReclaimForRetry(plan.status()));
  KVKEEP_RETURN_IF_ERROR(plan.status());
  return SequenceWrite(*this, client, *std::move(plan));
}

absl::Status DaemonOperations::EndWrite(ClientId client, uint64_t step_id,
                                        const v1::CommitOrder* commit) {
  v1::Record record = MakeClientRecord(client);
  if (commit != nullptr) {
    *record.mutable_order()->mutable_commit() = *commit;
    record.mutable_order()->mutable_commit()->set_step(step_id);
  }
  const JournaledState::PollingGuard guard(state_);
  absl::Status status = commit != nullptr ? state_.ApplyAndLog(record) : absl::OkStatus();
  if (commit == nullptr || !status.ok()) {
    record.mutable_order()->mutable_abort()->set_step(step_id);
    state_.ApplyAndLog(record).IgnoreError();
  }
  state_.CompleteAssignment({.step_id = step_id, .worker_id = 0});
  return status;
}

absl::StatusOr<std::optional<DaemonOperations::StepLaunch>> DaemonOperations::BeginLaunch(
    ClientId client, const v1::StepTarget& target) {
  StepLaunch launch;
  launch.target_ = target;
  const JournaledState::PollingGuard guard(state_);
  const WorkerTable& table = state_.pool_state().worker_table();
  const v1::StoredWorker* const worker = table.FindWorker(target.worker());
  if (worker == nullptr || worker->retired() || ClientId{worker->owner()} != client ||
      worker->info().launch() != v1::LAUNCH_DAEMON) {
    return NotFound("this client has no worker %d that uses daemon launches", target.worker());
  }
  const WorkerTable::Assignment* const assignment =
      table.FindAssignment(target.step(), target.worker());
  if (assignment == nullptr || assignment->completed() ||
      assignment->in_flight_launch_count() > 0 ||
      state_.worker_set().GetRing(target.worker()).GetPlanState(assignment->plan_number()) !=
          kRunning) {
    return FailedPrecondition("worker %d is not running step %d, or has a launch in flight",
                              target.worker(), target.step());
  }
  if (!assignment->launch_failure().empty()) {
    return Aborted("step %d has failed: %s", target.step(), assignment->launch_failure());
  }
  if (target.number() != 0 && target.number() <= assignment->last_launch_number()) {
    return std::nullopt;
  }
  launch.worker_ = worker->info();
  launch.plan_ = table.FindStep(target.step())->plan();
  launch.needs_page_operations_ = !assignment->page_operations_done();
  v1::Record record;
  record.mutable_begin_launch()->set_step(target.step());
  record.mutable_begin_launch()->set_worker(target.worker());
  KVKEEP_RETURN_IF_ERROR(state_.ApplyAndLog(record));
  launch.operations_ = this;
  return launch;
}

void DaemonOperations::EndLaunch(const v1::StepTarget& target,
                                 const std::optional<absl::Status>& kernel_status) {
  v1::Record record;
  v1::Record::AssignmentUpdate& update = *record.mutable_end_launch();
  update.set_step(target.step());
  update.set_worker(target.worker());
  update.set_launch_number(target.number());
  update.set_launched(kernel_status.has_value());
  if (kernel_status && !kernel_status->ok()) *update.mutable_failure() = ToRefusal(*kernel_status);
  const JournaledState::PollingGuard guard(state_);
  state_.ApplyAndLog(record).IgnoreError();
}

absl::Status DaemonOperations::ReindexSequence(ClientId client, uint64_t sequence_id) {
  v1::Record record = MakeClientRecord(client);
  record.set_reindex(sequence_id);
  const JournaledState::PollingGuard guard(state_);
  return state_.ApplyAndLog(record);
}

void DaemonOperations::AbortInFlightOperations() {
  std::map<uint64_t, v1::StoredStep> steps;
  std::set<uint64_t> read_ids;
  {
    const absl::MutexLock lock(&state_.state_mutex());
    steps = state_.pool_state().worker_table().steps();
    read_ids = state_.pool_state().read_ids();
  }
  for (const auto& [step_id, step] : steps) {
    if (step.assignments().empty()) {
      // If the write was committed, all its rows are present and the abort is rejected.
      EndWrite(ClientId{step.client()}, step_id, nullptr).IgnoreError();
    }
    for (const WorkerTable::Assignment& assignment : step.assignments()) {
      if (assignment.in_flight_launch_count() == 0) continue;
      v1::StepTarget target;
      target.set_step(step_id);
      target.set_worker(assignment.worker());
      EndLaunch(target, absl::AbortedError("the server exited during a daemon launch"));
    }
  }
  for (const uint64_t read_id : read_ids) {
    const PageRefGuard end_read(state_, PageRefId{read_id});
  }
}

}  // namespace kvkeep
