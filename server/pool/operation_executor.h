// Executes the operations (v1::Order) of Schedule requests on one pool.
//
// docs/design/architecture.md traces a step from the RPC to page allocation. Within the pool:
//   OperationExecutor::ExecuteRequest   holds no pool lock, and iterates over the operations
//   OperationExecutor::ExecuteStep      acquires `state_mutex`
//   PoolState::ApplyStep                under `state_mutex`; calls Cache::PlanStep
// ExecuteStep then journals the step and publishes its plan, before it releases `state_mutex`.
//
// An admission reaches a tier through ExecuteNonStepOperation and PrefixLoader::LoadForOperation,
// both without a pool lock; see prefix_loader.h.
#pragma once

#include <cstdint>
#include <optional>

#include "absl/container/flat_hash_set.h"
#include "absl/synchronization/mutex.h"
#include "kvkeep/v1/scheduler.pb.h"
#include "proto/cpp/takeover_table.h"
#include "server/pool/event_publisher_set.h"
#include "server/pool/pool_config.h"
#include "server/pool/prefix_loader.h"
#include "server/pool/worker_manager.h"
#include "server/state/journaled_state.h"
#include "server/tiers/tier_set.h"

namespace kvkeep {

// Thread-safe. Each operation acquires `state_mutex` separately, so that a long request does not
// block other clients.
class OperationExecutor {
 public:
  // `takeover_table` may be null.
  OperationExecutor(const PoolConfig& config, JournaledState& state, TierSet& tiers,
                    const EventPublisherSet& events, WorkerManager& workers, PrefixLoader& loader,
                    TakeoverTable* takeover_table)
      : config_(config),
        state_(state),
        tiers_(tiers),
        events_(events),
        workers_(workers),
        loader_(loader),
        takeover_table_(takeover_table) {}

  // Executes the operations of `request` until one fails, and reports results and errors in
  // `response`. A numbered request is executed exactly once: a repetition gets the cached response,
  // and a request that a server crash interrupted resumes at its first operation without a result.
  // A number that is reused for other operations is rejected.
  // REQUIRES: the numbered requests of one client do not overlap.
  void ExecuteRequest(const v1::ScheduleRequest& request, v1::ScheduleResponse& response)
      ABSL_LOCKS_EXCLUDED(state_.state_mutex());
  // Executes one operation that belongs to no request. Its result is not cached.
  absl::Status ExecuteOperation(ClientId client, const v1::Order& order, v1::Result& result)
      ABSL_LOCKS_EXCLUDED(state_.state_mutex());

  // Returns true if `order` may load pages from a tier or a peer.
  bool MayLoadPrefix(const v1::Order& order) const;
  // Interrupts the operations of `client` that wait for a load, a sync, a drop or a step. Its later
  // operations do not wait either, until DropClient. This call does not take `state_mutex`.
  void CancelWaits(ClientId client) ABSL_LOCKS_EXCLUDED(cancellation_mutex_);
  // Releases the sequences of `client`, aborts its uncommitted steps and erases its responses.
  void DropClient(ClientId client) ABSL_LOCKS_EXCLUDED(state_.state_mutex());
  // Removes the pins in `scope` whose PinOrder.owner is `owner`.
  void EndPins(uint64_t owner, ScopeTag scope) ABSL_LOCKS_EXCLUDED(state_.state_mutex());

 private:
  // In the following methods, `record` has the client and the request number. They set its kind,
  // and reuse it for each record of the request.

  // Copies the cached part of the response to `response`. Returns the number of attempts at the
  // request including this one, or 0 if the cached response is complete.
  absl::StatusOr<int32_t> BeginRequest(const v1::ScheduleRequest& request, v1::Record& record,
                                       v1::ScheduleResponse& response)
      ABSL_LOCKS_EXCLUDED(state_.state_mutex());
  // Completes the cached response, and adds the client's step failures to `response`.
  void EndRequest(v1::Record& record, v1::ScheduleResponse& response)
      ABSL_LOCKS_EXCLUDED(state_.state_mutex());

  // Allocates the pages of a step, journals it, and publishes its plan to its workers.
  absl::Status ExecuteStep(v1::Record& record, const v1::Order& order, v1::Result& result)
      ABSL_LOCKS_EXCLUDED(state_.state_mutex());
  // Does the slow part of an operation (hashing, waiting, loading) without `state_mutex`, and then
  // calls ApplyOperation.
  absl::Status ExecuteNonStepOperation(v1::Record& record, const v1::Order& order,
                                       v1::Result& result)
      ABSL_LOCKS_EXCLUDED(state_.state_mutex());
  // Executes drop_scope, or a clear that empties the index, in the pool and in its tiers.
  absl::Status ExecuteDrop(v1::Record& record, const v1::Order& order, v1::Result& result,
                           CancelCheck is_cancelled) ABSL_LOCKS_EXCLUDED(state_.state_mutex());
  // Cancels loads if that lets `client` allocate `page_count` pages.
  void ReclaimLoadedPages(ClientId client, int32_t page_count)
      ABSL_LOCKS_EXCLUDED(state_.state_mutex());
  // Blocks until the tiers have durably stored every indexed page.
  absl::Status SyncTiers(CancelCheck is_cancelled) ABSL_LOCKS_EXCLUDED(state_.state_mutex());
  // Acquires `state_mutex`, and applies and journals an operation that is not a step.
  absl::Status ApplyOperation(v1::Record& record, const v1::Order& order,
                              const std::optional<Prompt>& prompt, v1::Result& result)
      ABSL_LOCKS_EXCLUDED(state_.state_mutex());
  // Journals `result` for the response cache, unless the request is unnumbered.
  absl::Status LogResult(v1::Record& record, const v1::Result& result)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(state_.state_mutex());

  // If `order` is large, prefaults the journal for it, yields the CPU, and returns true.
  bool PrepareLargeOperation(const v1::Order& order) const;
  bool AreWaitsCancelled(ClientId client) const ABSL_LOCKS_EXCLUDED(cancellation_mutex_);

  const PoolConfig& config_;
  JournaledState& state_;
  TierSet& tiers_;
  const EventPublisherSet& events_;
  WorkerManager& workers_;
  PrefixLoader& loader_;
  TakeoverTable* const takeover_table_;

  // A leaf lock: cancellation checks acquire it while they hold other locks.
  mutable absl::Mutex cancellation_mutex_ ABSL_ACQUIRED_AFTER(state_.state_mutex());
  absl::flat_hash_set<ClientId> cancelled_clients_ ABSL_GUARDED_BY(cancellation_mutex_);
};

}  // namespace kvkeep
