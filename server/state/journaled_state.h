// A pool's live PoolState, its Journal and its WorkerSet, and the lock that guards them.
#pragma once

#include <atomic>
#include <cstdint>
#include <memory>
#include <optional>
#include <utility>
#include <variant>

#include "absl/functional/function_ref.h"
#include "absl/synchronization/mutex.h"
#include "kernels/base/status_macros.h"
#include "server/state/journal.h"
#include "server/state/pool_state.h"
#include "server/state/worker_set.h"

namespace kvkeep {

// Returns a record of `client` whose kind is not set yet.
v1::Record MakeClientRecord(ClientId client);

// Every change is appended to the journal before `state_mutex` is released, and thus before any
// client or worker can observe it. No background thread polls the workers. Instead PollingGuard
// polls them on every acquisition, so callers never read stale state and an idle pool uses no CPU.
//
// Thread-safe. Never wait for a GPU, a disk or a socket while holding `state_mutex`. The journal
// has two rare exceptions: an append waits for the previous compaction when its segment is full,
// and the first snapshot after a recovery from state format 1 or 2 calls the keeper, with a
// timeout.
class JournaledState {
 public:
  // Holds `state_mutex` for a scope, and updates the state:
  // - The constructor locks, applies the completions and fences in the workers' rings, and expires
  // pins.
  // - The destructor cancels steps that have become unnecessary, flushes the cache's observers, and
  //   unlocks.
  class ABSL_SCOPED_LOCKABLE PollingGuard {
   public:
    explicit PollingGuard(JournaledState& state) ABSL_EXCLUSIVE_LOCK_FUNCTION(state.state_mutex())
        : state_(state) {
      state.LockWhenNotFrozen();
      state.PollWorkersAndExpirePins();
    }
    PollingGuard(const PollingGuard&) = delete;
    PollingGuard& operator=(const PollingGuard&) = delete;
    ~PollingGuard() ABSL_UNLOCK_FUNCTION() { state_.FlushAndUnlock(); }

   private:
    JournaledState& state_;
  };

  // Creates an empty state, and stores its journal in the keeper.
  static absl::StatusOr<std::unique_ptr<JournaledState>> Create(const Journal::Options& options);
  // Rebuilds the state from the journal in `entries`, and checks the cache's invariants. The caller
  // must call WorkerSet::RecoverRings and CancelRecoveredSteps before it constructs a PollingGuard.
  static absl::StatusOr<std::unique_ptr<JournaledState>> RecoverFromKeeper(
      const Journal::Options& options, StoreEntries& entries);

  // Locking `state_mutex` without a PollingGuard polls no workers, and is only for pool
  // construction.
  absl::Mutex& state_mutex() const ABSL_LOCK_RETURNED(state_mutex_) { return state_mutex_; }

  // Calls `inspect` under a PollingGuard, so it must return quickly.
  void InspectState(absl::FunctionRef<void(const PoolState&)> inspect)
      ABSL_LOCKS_EXCLUDED(state_mutex_);
  // Like InspectState, but returns false without calling `inspect` if the pool is busy. A pool is
  // busy once `state_mutex` has been unavailable for 100 ms, and until it is next acquired; calls
  // in between do not wait.
  bool TryInspectState(absl::FunctionRef<void(const PoolState&)> inspect)
      ABSL_LOCKS_EXCLUDED(state_mutex_);
  // Applies the completions in the workers' rings, which indexes their pages.
  void PollWorkers() ABSL_LOCKS_EXCLUDED(state_mutex_);
  // `observer` must outlive the last change to the state. This call polls no workers.
  void AddObserver(PageObserver& observer) ABSL_LOCKS_EXCLUDED(state_mutex_);
  // Completes the cancellations that the previous server journaled. Must be called before the first
  // poll, which would report a ring entry cancelled by the previous server as a failure.
  void CancelRecoveredSteps() ABSL_LOCKS_EXCLUDED(state_mutex_);
  // See Journal::PrefaultPages. It does not take `state_mutex`.
  void PrefaultJournal(int64_t record_bytes) const;

  // Closes the pool, stops the journal's writes to the keeper, and closes the workers' rings.
  void CloseJournalAndRings() ABSL_LOCKS_EXCLUDED(state_mutex_);
  // Writes a snapshot and freezes the state: every later attempt to lock it blocks until
  // UnfreezeState.
  absl::Status CheckpointForShutdown() ABSL_LOCKS_EXCLUDED(state_mutex_);
  // Unblocks the pool's background threads, so that they can exit and the pool can be destroyed.
  void UnfreezeState() ABSL_LOCKS_EXCLUDED(state_mutex_);

  const PoolState& pool_state() const ABSL_EXCLUSIVE_LOCKS_REQUIRED(state_mutex_) {
    return *pool_state_;
  }
  // Use the result only for PoolState::ExecuteQuery, and for PoolState::ApplyStep followed by
  // LogAndPublishStep. All other changes must use ApplyAndLog.
  PoolState& mutable_pool_state() ABSL_EXCLUSIVE_LOCKS_REQUIRED(state_mutex_) {
    return *pool_state_;
  }
  WorkerSet& worker_set() ABSL_EXCLUSIVE_LOCKS_REQUIRED(state_mutex_) { return worker_set_; }

  // A closed pool accepts no new steps, writes, workers, loads or resizes.
  void set_closed(bool is_closed) ABSL_EXCLUSIVE_LOCKS_REQUIRED(state_mutex_) {
    is_closed_ = is_closed;
  }
  // Returns kNotFound if the pool is closed.
  absl::Status CheckOpen() const ABSL_EXCLUSIVE_LOCKS_REQUIRED(state_mutex_);

  // Applies `record` and, unless it is rejected, appends it to the journal. `Result` is the
  // alternative of PoolState::RecordResult for the record's kind.
  template <typename Result>
  absl::StatusOr<Result> ApplyAndLog(const v1::Record& record,
                                     const std::optional<Prompt>& prompt = {})
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(state_mutex_) {
    absl::StatusOr<PoolState::RecordResult> result = pool_state_->ApplyRecord(record, prompt);
    if (!result.ok()) return std::move(result).status();
    journal_->AppendRecord(record, *pool_state_);
    return std::get<Result>(*std::move(result));
  }
  // An overload of ApplyAndLog that discards the record's result.
  absl::Status ApplyAndLog(const v1::Record& record) ABSL_EXCLUSIVE_LOCKS_REQUIRED(state_mutex_);

  // Writes `plan` to `rings`, appends `record` to the journal, and then publishes the plan. After a
  // crash at any point, the next server can thus either publish the plan or overwrite it.
  // REQUIRES: PoolState::ApplyStep has just applied `record`.
  void LogAndPublishStep(const v1::Record& record, const v1::Plan& plan,
                         const WorkerSet::RingList& rings)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(state_mutex_);
  // Journals that a worker, or with worker id 0 a sequence write, no longer accesses a step's
  // pages.
  void CompleteAssignment(const PlanRingWriter::Completion& completion)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(state_mutex_);
  // Cancels, in the workers' rings, the steps that records have cancelled since the last call.
  void CancelUnneededSteps() ABSL_EXCLUSIVE_LOCKS_REQUIRED(state_mutex_);

 private:
  JournaledState(std::string pool_name, std::unique_ptr<PoolState> pool_state,
                 std::unique_ptr<Journal> journal);

  void LockWhenNotFrozen() ABSL_EXCLUSIVE_LOCK_FUNCTION(state_mutex_);
  bool TryLockUnlessBusy() ABSL_EXCLUSIVE_TRYLOCK_FUNCTION(true, state_mutex_);
  void PollWorkersAndExpirePins() ABSL_EXCLUSIVE_LOCKS_REQUIRED(state_mutex_);
  void PollFences() ABSL_EXCLUSIVE_LOCKS_REQUIRED(state_mutex_);
  void FlushAndUnlock() ABSL_UNLOCK_FUNCTION(state_mutex_);
  void CancelStep(uint64_t step_id) ABSL_EXCLUSIVE_LOCKS_REQUIRED(state_mutex_);

  const std::string pool_name_;
  // Set when TryLockUnlessBusy times out, and cleared by the next poll.
  std::atomic<bool> is_busy_ = false;

  // The lock order is in server/pool/pool.h.
  mutable absl::Mutex state_mutex_;
  const std::unique_ptr<PoolState> pool_state_ ABSL_PT_GUARDED_BY(state_mutex_);
  const std::unique_ptr<Journal> journal_ ABSL_PT_GUARDED_BY(state_mutex_);
  WorkerSet worker_set_ ABSL_GUARDED_BY(state_mutex_);
  bool is_closed_ ABSL_GUARDED_BY(state_mutex_) = false;
  bool accepts_calls_ ABSL_GUARDED_BY(state_mutex_) = true;  // False while the state is frozen.
};

}  // namespace kvkeep
