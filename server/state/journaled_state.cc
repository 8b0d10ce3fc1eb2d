#include "server/state/journaled_state.h"

#include <map>

#include "absl/time/clock.h"
#include "proto/cpp/conversions.h"

namespace kvkeep {
namespace {

constexpr absl::Duration kBusyTimeout = absl::Milliseconds(100);
constexpr absl::Duration kTryLockPeriod = absl::Microseconds(100);

}  // namespace

v1::Record MakeClientRecord(ClientId client) {
  v1::Record record;
  record.set_client(std::to_underlying(client));
  return record;
}

JournaledState::JournaledState(std::string pool_name, std::unique_ptr<PoolState> pool_state,
                               std::unique_ptr<Journal> journal)
    : pool_name_(std::move(pool_name)),
      pool_state_(std::move(pool_state)),
      journal_(std::move(journal)) {}

absl::StatusOr<std::unique_ptr<JournaledState>> JournaledState::Create(
    const Journal::Options& options) {
  auto pool_state = std::make_unique<PoolState>(options.pool_state);
  KVKEEP_ASSIGN_OR_RETURN(std::unique_ptr<Journal> journal, Journal::Create(options));
  return std::unique_ptr<JournaledState>(
      new JournaledState(options.pool_state.pool_name, std::move(pool_state), std::move(journal)));
}

absl::StatusOr<std::unique_ptr<JournaledState>> JournaledState::RecoverFromKeeper(
    const Journal::Options& options, StoreEntries& entries) {
  std::unique_ptr<PoolState> pool_state;
  KVKEEP_ASSIGN_OR_RETURN(std::unique_ptr<Journal> journal,
                          Journal::RecoverFromKeeper(options, entries, pool_state));
  if (const absl::Status status = pool_state->cache().CheckInvariants(); !status.ok()) {
    return absl::DataLossError(status.message());
  }
  return std::unique_ptr<JournaledState>(
      new JournaledState(options.pool_state.pool_name, std::move(pool_state), std::move(journal)));
}

void JournaledState::LockWhenNotFrozen() {
  state_mutex_.Lock();
  if (!accepts_calls_) state_mutex_.Await(absl::Condition(&accepts_calls_));
}

bool JournaledState::TryLockUnlessBusy() {
  const absl::Time deadline = absl::Now() + kBusyTimeout;
  while (!state_mutex_.TryLock()) {  // absl::Mutex has no lock function with a timeout.
    if (is_busy_ || absl::Now() >= deadline) {
      is_busy_ = true;
      return false;
    }
    absl::SleepFor(kTryLockPeriod);
  }
  if (accepts_calls_) return true;
  state_mutex_.Unlock();
  return false;
}

void JournaledState::PollWorkersAndExpirePins() {
  is_busy_.store(false, std::memory_order_relaxed);
  worker_set_.PollCompletions(
      [this](const PlanRingWriter::Completion& completion)
          ABSL_EXCLUSIVE_LOCKS_REQUIRED(state_mutex_) { CompleteAssignment(completion); });
  PollFences();
  v1::Record record;
  record.set_expire_pins(true);
  record.set_now_unix_nanos(absl::GetCurrentTimeNanos());
  ApplyAndLog(record).IgnoreError();  // The record is rejected unless a pin has expired.
  CancelUnneededSteps();
}

void JournaledState::PollFences() {
  for (const auto& [client, oldest_fence] : pool_state_->cache().leases().ListPendingFences()) {
    const uint64_t fence =
        worker_set_.GetCompletedFence(pool_state_->worker_table(), std::to_underlying(client));
    if (fence < oldest_fence) continue;
    v1::Record record = MakeClientRecord(client);
    record.set_complete_fence(fence);
    ApplyAndLog(record).IgnoreError();
  }
}

void JournaledState::FlushAndUnlock() {
  CancelUnneededSteps();
  pool_state_->cache().FlushObservers();
  state_mutex_.Unlock();
}

void JournaledState::InspectState(absl::FunctionRef<void(const PoolState&)> inspect) {
  const PollingGuard guard(*this);
  inspect(*pool_state_);
}

bool JournaledState::TryInspectState(absl::FunctionRef<void(const PoolState&)> inspect) {
  if (!TryLockUnlessBusy()) return false;
  PollWorkersAndExpirePins();
  inspect(*pool_state_);
  FlushAndUnlock();
  return true;
}

void JournaledState::PollWorkers() { const PollingGuard guard(*this); }

void JournaledState::AddObserver(PageObserver& observer) {
  const absl::MutexLock lock(&state_mutex_, absl::Condition(&accepts_calls_));
  pool_state_->AddObserver(observer);
}

void JournaledState::CancelRecoveredSteps() {
  const absl::MutexLock lock(&state_mutex_);
  // Cancelling a step can remove it from the table, so the loop iterates over a copy.
  const std::map<uint64_t, v1::StoredStep> steps = pool_state_->worker_table().steps();
  for (const auto& [step_id, step] : steps) {
    if (step.cancelled()) CancelStep(step_id);
  }
}

// Journal::PrefaultPages is the one thread-safe method of Journal.
void JournaledState::PrefaultJournal(int64_t record_bytes) const ABSL_NO_THREAD_SAFETY_ANALYSIS {
  journal_->PrefaultPages(record_bytes);
}

void JournaledState::CloseJournalAndRings() {
  const PollingGuard guard(*this);
  is_closed_ = true;
  journal_->StopKeeperWrites();
  worker_set_.CloseRings();
}

absl::Status JournaledState::CheckpointForShutdown() {
  const absl::MutexLock lock(&state_mutex_);
  accepts_calls_ = false;
  return journal_->WriteCheckpoint(*pool_state_);
}

void JournaledState::UnfreezeState() {
  const absl::MutexLock lock(&state_mutex_);
  accepts_calls_ = true;
}

absl::Status JournaledState::CheckOpen() const {
  return is_closed_ ? NotFound("pool %s has been deleted", pool_name_) : absl::OkStatus();
}

absl::Status JournaledState::ApplyAndLog(const v1::Record& record) {
  KVKEEP_RETURN_IF_ERROR(pool_state_->ApplyRecord(record).status());
  journal_->AppendRecord(record, *pool_state_);
  return absl::OkStatus();
}

void JournaledState::LogAndPublishStep(const v1::Record& record, const v1::Plan& plan,
                                       const WorkerSet::RingList& rings) {
  for (PlanRingWriter* ring : rings) ring->WritePlan(plan);
  journal_->AppendRecord(record, *pool_state_);
  for (PlanRingWriter* ring : rings) ring->PublishPlans();
}

void JournaledState::CompleteAssignment(const PlanRingWriter::Completion& completion) {
  v1::Record record;
  v1::Record::AssignmentUpdate& update = *record.mutable_complete_assignment();
  update.set_step(completion.step_id);
  update.set_worker(completion.worker_id);
  if (!completion.status.ok()) *update.mutable_failure() = ToRefusal(completion.status);
  ApplyAndLog(record).IgnoreError();
}

void JournaledState::CancelUnneededSteps() {
  for (const uint64_t step_id : pool_state_->TakeCancelledSteps()) CancelStep(step_id);
}

void JournaledState::CancelStep(uint64_t step_id) {
  const v1::StoredStep* const step = pool_state_->worker_table().FindStep(step_id);
  if (step == nullptr) return;
  for (const uint64_t worker_id : worker_set_.CancelStep(*step)) {
    CompleteAssignment({.step_id = step_id, .worker_id = worker_id});
  }
}

}  // namespace kvkeep
