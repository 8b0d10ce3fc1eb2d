// Adds workers to a pool, retires them, and waits for their steps.
#pragma once

#include <cstdint>
#include <memory>
#include <vector>

#include "absl/status/status.h"
#include "absl/time/time.h"
#include "server/base/timed_wait.h"
#include "server/pool/pool_config.h"
#include "server/state/journaled_state.h"

namespace kvkeep {

// Ends a wait after `timeout`, or once `is_cancelled` returns true.
struct WaitOptions {
  absl::Duration timeout;
  CancelCheck is_cancelled;
};

// Keeps the journaled WorkerTable, the live WorkerSet and the keeper's ring entries consistent.
// Thread-safe. Each method takes `state_mutex`, but not while it calls the keeper or sleeps.
class WorkerManager {
 public:
  WorkerManager(const PoolConfig& config, JournaledState& state) : config_(config), state_(state) {}

  // Makes the worker of `ring` eligible for steps. Returns kAborted if the pool has been resized
  // since the worker mapped it.
  absl::Status AddWorker(ClientId owner, std::unique_ptr<PlanRingWriter> ring)
      ABSL_LOCKS_EXCLUDED(state_.state_mutex());
  // Returns the workers of `owner`, including those that are retired but not yet removed.
  std::vector<uint64_t> ListWorkerIds(ClientId owner) ABSL_LOCKS_EXCLUDED(state_.state_mutex());
  // Fails the worker's incomplete steps, and returns true if the worker has been removed from the
  // pool. Unless `has_process_exited`, a step that the worker has begun keeps its pages until it
  // completes, and the caller must retry until then. A worker that may access leased pages is
  // removed only once it has detached or exited. REQUIRES: the pool has the worker.
  bool RetireWorker(uint64_t worker_id, bool has_process_exited)
      ABSL_LOCKS_EXCLUDED(state_.state_mutex());

  // Returns true if `step_id` is in flight and belongs to a client other than `client`.
  bool IsStepOwnedByOtherClient(ClientId client, uint64_t step_id)
      ABSL_LOCKS_EXCLUDED(state_.state_mutex());
  // Blocks until all workers have completed `step_id`, or `options` ends the wait
  // (kDeadlineExceeded or kCancelled). With `only_if_queued`, returns OK at once unless every
  // worker has enqueued the step.
  absl::Status WaitForStep(uint64_t step_id, const WaitOptions& options, bool only_if_queued)
      ABSL_LOCKS_EXCLUDED(state_.state_mutex());

 private:
  // Journals the worker, and on success takes ownership of `ring`.
  absl::Status RegisterWorker(ClientId owner, std::unique_ptr<PlanRingWriter>& ring)
      ABSL_LOCKS_EXCLUDED(state_.state_mutex());

  const PoolConfig& config_;
  JournaledState& state_;
};

}  // namespace kvkeep
