#include "server/pool/worker_manager.h"

#include <algorithm>
#include <string>
#include <thread>
#include <utility>

#include "absl/time/clock.h"
#include "server/state/lease_operations.h"

namespace kvkeep {

absl::Status WorkerManager::AddWorker(ClientId owner, std::unique_ptr<PlanRingWriter> ring) {
  // The ring is stored in the keeper first, so that recovery finds a ring for every journaled
  // worker.
  const std::string entry_name = WorkerSet::GetRingEntryName(config_.entry_name, ring->info().id());
  KVKEEP_RETURN_IF_ERROR(config_.store().PutEntry(entry_name, "", {ring->ring_fd().get()}));
  absl::Status status = RegisterWorker(owner, ring);
  if (!status.ok()) config_.store().RemoveEntry(entry_name);
  return status;
}

absl::Status WorkerManager::RegisterWorker(ClientId owner, std::unique_ptr<PlanRingWriter>& ring) {
  v1::Record record = MakeClientRecord(owner);
  *record.mutable_add_worker() = ring->info();
  const JournaledState::PollingGuard guard(state_);
  KVKEEP_RETURN_IF_ERROR(state_.CheckOpen());
  if (state_.worker_set().IsMappingStale(*ring)) {
    return Aborted("pool %s was resized while worker %d mapped it", config_.info().name(),
                   ring->info().id());
  }
  KVKEEP_RETURN_IF_ERROR(state_.ApplyAndLog(record));
  state_.worker_set().AddRing(std::move(ring));
  return absl::OkStatus();
}

std::vector<uint64_t> WorkerManager::ListWorkerIds(ClientId owner) {
  const JournaledState::PollingGuard guard(state_);
  std::vector<uint64_t> worker_ids;
  for (const v1::StoredWorker& worker : state_.pool_state().workers()) {
    if (ClientId{worker.owner()} == owner) worker_ids.push_back(worker.info().id());
  }
  return worker_ids;
}

bool WorkerManager::RetireWorker(uint64_t worker_id, bool has_process_exited) {
  {
    const JournaledState::PollingGuard guard(state_);
    PlanRingWriter& ring = state_.worker_set().GetRing(worker_id);
    if (has_process_exited) {
      while (const auto completion = ring.TakeCompletion(/*has_process_exited=*/true)) {
        state_.CompleteAssignment(*completion);
      }
    }
    v1::Record record;
    if (!state_.pool_state().worker_table().FindWorker(worker_id)->retired()) {
      record.set_retire_worker(worker_id);
      state_.ApplyAndLog(record).IgnoreError();
    }
    ring.CloseRing();
    state_.CancelUnneededSteps();
    const PoolState& pool_state = state_.pool_state();
    if (MayAccessLeasedPages(pool_state.cache(),
                             *pool_state.worker_table().FindWorker(worker_id)) &&
        !ring.HasStoppedAccess(has_process_exited)) {
      return false;
    }
    record.set_remove_worker(worker_id);
    if (!state_.ApplyAndLog(record).ok()) return false;
    state_.worker_set().RemoveRing(worker_id);
  }
  config_.store().RemoveEntry(WorkerSet::GetRingEntryName(config_.entry_name, worker_id));
  return true;
}

bool WorkerManager::IsStepOwnedByOtherClient(ClientId client, uint64_t step_id) {
  const JournaledState::PollingGuard guard(state_);
  const v1::StoredStep* const step = state_.pool_state().worker_table().FindStep(step_id);
  return step != nullptr && ClientId{step->client()} != client;
}

absl::Status WorkerManager::WaitForStep(uint64_t step_id, const WaitOptions& options,
                                        bool only_if_queued) {
  constexpr absl::Duration kSpinDuration = absl::Microseconds(500);
  constexpr absl::Duration kMaxPollPeriod = absl::Milliseconds(5);
  const auto should_wait = [&] {
    const JournaledState::PollingGuard guard(state_);
    const v1::StoredStep* const step = state_.pool_state().worker_table().FindStep(step_id);
    return step != nullptr && (!only_if_queued || state_.worker_set().IsStepQueued(*step));
  };
  // A GPU cannot wake this thread, so it polls. The period grows with the elapsed time, which
  // limits the added latency to a sixteenth of the wait.
  const absl::Time start_time = absl::Now();
  while (should_wait()) {
    const absl::Duration elapsed = absl::Now() - start_time;
    if (elapsed >= options.timeout) {
      return DeadlineExceeded("step %d has not finished within %s; check that its worker runs it",
                              step_id, absl::FormatDuration(options.timeout));
    }
    if (elapsed < kSpinDuration) {
      std::this_thread::yield();
    } else if (options.is_cancelled()) {
      return absl::CancelledError(absl::StrFormat("the wait for step %d was cancelled", step_id));
    } else {
      absl::SleepFor(std::min(elapsed / 16, kMaxPollPeriod));
    }
  }
  return absl::OkStatus();
}

}  // namespace kvkeep
