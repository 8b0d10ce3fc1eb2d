#include "server/pool/operation_executor.h"

#include <xxhash.h>

#include <algorithm>
#include <string>
#include <thread>
#include <utility>

#include "absl/cleanup/cleanup.h"
#include "absl/time/clock.h"
#include "proto/cpp/conversions.h"
#include "server/state/lease_operations.h"
#include "server/state/operations.h"

namespace kvkeep {
namespace {

constexpr size_t kLargeOperationBytes = 64 << 10;
// A request during which this many servers have crashed is assumed to be the cause.
constexpr int32_t kMaxRequestAttempts = 3;
// Enqueued GPU work needs no further host action, so the timeout expires only if a worker's GPU
// hangs.
constexpr absl::Duration kCommitWaitTimeout = absl::Seconds(30);

// Returns a hash of the operations of `request`. It is never 0, which means unknown. Operations
// have no map fields, so equal operations serialize to equal bytes.
uint64_t ComputeRequestDigest(const v1::ScheduleRequest& request) {
  uint64_t digest = 0;
  std::string bytes;
  for (const v1::Order& order : request.orders()) {
    order.SerializeToString(&bytes);
    digest = XXH3_64bits_withSeed(bytes.data(), bytes.size(), digest);
  }
  return digest | 1;
}

// Makes `record` refer to `order`, without copying it, until the result is destroyed.
[[nodiscard]] auto AttachOperation(v1::Record& record, const v1::Order& order) {
  const bool needs_time = order.has_pin() || order.has_drop_scope();
  record.set_now_unix_nanos(needs_time ? absl::GetCurrentTimeNanos() : 0);
  record.unsafe_arena_set_allocated_order(const_cast<v1::Order*>(&order));
  return absl::MakeCleanup([&record] { record.unsafe_arena_release_order(); });
}

}  // namespace

void OperationExecutor::ExecuteRequest(const v1::ScheduleRequest& request,
                                       v1::ScheduleResponse& response) {
  v1::Record record = MakeClientRecord(ClientId{request.client()});
  record.set_request_number(request.number());
  absl::Status status;
  if (request.number() != 0) {
    const absl::StatusOr<int32_t> attempt_count = BeginRequest(request, record, response);
    if (!attempt_count.ok()) {
      *response.mutable_refusal() = ToRefusal(attempt_count.status());
      response.mutable_refusal()->set_whole_message(true);
      return;
    }
    if (*attempt_count == 0) return;
    if (*attempt_count > kMaxRequestAttempts) {
      status = Aborted("the server crashed %d times while executing operation %d of request %d",
                       kMaxRequestAttempts, response.results_size(), request.number());
    }
  }
  for (int i = response.results_size(); i < request.orders_size() && status.ok(); ++i) {
    const v1::Order& order = request.orders(i);
    v1::Result& result = *response.add_results();
    status = order.has_step() ? ExecuteStep(record, order, result)
                              : ExecuteNonStepOperation(record, order, result);
    if (!status.ok()) response.mutable_results()->RemoveLast();
  }
  if (!status.ok()) *response.mutable_refusal() = ToRefusal(status);
  EndRequest(record, response);
}

absl::Status OperationExecutor::ExecuteOperation(ClientId client, const v1::Order& order,
                                                 v1::Result& result) {
  v1::Record record = MakeClientRecord(client);
  return order.has_step() ? ExecuteStep(record, order, result)
                          : ExecuteNonStepOperation(record, order, result);
}

absl::StatusOr<int32_t> OperationExecutor::BeginRequest(const v1::ScheduleRequest& request,
                                                        v1::Record& record,
                                                        v1::ScheduleResponse& response) {
  record.set_begin_request(true);
  record.set_request_digest(ComputeRequestDigest(request));
  const absl::Cleanup clear_digest = [&] { record.clear_request_digest(); };
  const JournaledState::PollingGuard guard(state_);
  KVKEEP_ASSIGN_OR_RETURN(const ResponseCache::CachedResponse cached,
                          state_.pool_state().response_cache().FindResponse(record));
  if (cached.response != nullptr) response = *cached.response;
  if (cached.is_complete) return 0;
  KVKEEP_ASSIGN_OR_RETURN(const PoolState::AttemptCount attempt_count,
                          state_.ApplyAndLog<PoolState::AttemptCount>(record));
  return std::to_underlying(attempt_count);
}

void OperationExecutor::EndRequest(v1::Record& record, v1::ScheduleResponse& response) {
  *record.mutable_end_request() = response.refusal();
  const JournaledState::PollingGuard guard(state_);
  auto failures = state_.ApplyAndLog<PoolState::StepFailures>(record);
  if (failures.ok()) response.mutable_failures()->Swap(&*failures);
}

absl::Status OperationExecutor::ExecuteStep(v1::Record& record, const v1::Order& order,
                                            v1::Result& result) {
  PrepareLargeOperation(order);
  const auto attachment = AttachOperation(record, order);
  LoadTracker::PageReclaimer reclaimer(loader_.tracker());
  absl::Status status;
  do {
    const JournaledState::PollingGuard guard(state_);
    KVKEEP_RETURN_IF_ERROR(state_.CheckOpen());
    KVKEEP_ASSIGN_OR_RETURN(const WorkerGroup group,
                            state_.pool_state().worker_table().SelectWorkerGroup(
                                record.client(), order.step().workers()));
    KVKEEP_ASSIGN_OR_RETURN(const WorkerSet::RingList rings,
                            state_.worker_set().SelectRings(group));
    absl::StatusOr<PoolState::PlannedStep> step = state_.mutable_pool_state().ApplyStep(record);
    if (step.ok()) {
      state_.LogAndPublishStep(record, *step->plan, rings);
      result = std::move(step->result);
    }
    status = step.status();
  } while (reclaimer.ReclaimForRetry(status));
  return status;
}

absl::Status OperationExecutor::ExecuteNonStepOperation(v1::Record& record, const v1::Order& order,
                                                        v1::Result& result) {
  const ClientId client{record.client()};
  const auto is_cancelled = [&] { return AreWaitsCancelled(client); };
  const bool is_large = PrepareLargeOperation(order);
  KVKEEP_ASSIGN_OR_RETURN(const std::optional<Prompt> prompt,
                          HashPrompt(order, config_.cache_options));
  if (is_large) std::this_thread::yield();

  if (order.has_drop_scope() || (order.has_clear() && !order.clear().keep_index())) {
    return ExecuteDrop(record, order, result, is_cancelled);
  }
  if (order.has_allocate_pages()) ReclaimLoadedPages(client, order.allocate_pages().count());
  if (order.has_sync()) KVKEEP_RETURN_IF_ERROR(SyncTiers(is_cancelled));
  if (order.commit().settle() &&
      !workers_.IsStepOwnedByOtherClient(client, order.commit().step())) {
    workers_
        .WaitForStep(order.commit().step(), {kCommitWaitTimeout, is_cancelled},
                     /*only_if_queued=*/true)
        .IgnoreError();
  }
  if (const std::string& peer_name = GetPeerName(order); !peer_name.empty()) {
    if (config_.dependencies.peers == nullptr) {
      return FailedPrecondition(
          "the operation sets `peer`, but this daemon has no peers configured");
    }
    KVKEEP_RETURN_IF_ERROR(config_.dependencies.peers->CheckPeerName(peer_name));
  }
  ReferencedPrefix loaded_prefix;  // Prevents eviction until the operation references the pages.
  if (prompt && MayLoadPrefix(order)) {
    if (order.has_prefetch()) {
      KVKEEP_RETURN_IF_ERROR(loader_.SchedulePrefetch(order, *prompt));
    } else {
      loaded_prefix = loader_.LoadForOperation(client, order, *prompt, is_cancelled);
    }
  }
  return ApplyOperation(record, order, prompt, result);
}

absl::Status OperationExecutor::ExecuteDrop(v1::Record& record, const v1::Order& order,
                                            v1::Result& result, CancelCheck is_cancelled) {
  std::optional<ScopeTag> scope;
  if (order.has_drop_scope()) scope = ComputeScopeTag(order.drop_scope().scope());
  const LoadTracker::InvalidationGuard invalidate_loads(loader_.tracker(), scope);
  const absl::Cleanup notify_drop = [&] {
    if (scope) events_.OnScopeDropped(*scope);
    if (takeover_table_ != nullptr) ++takeover_table_->header().drop_count;
  };
  const absl::StatusOr<uint64_t> epoch = tiers_.LogDrop(scope, is_cancelled);
  if (epoch.ok() && tiers_.empty()) return ApplyOperation(record, order, std::nullopt, result);

  // The pool drops its pages first, or the tiers would write them again. `unnumbered_record`
  // belongs to no request, so after a crash or an error the operation has no cached result and is
  // executed again.
  v1::Record unnumbered_record;
  KVKEEP_RETURN_IF_ERROR(ApplyOperation(unnumbered_record, order, std::nullopt, result));
  int64_t tier_page_count = 0;
  KVKEEP_RETURN_IF_ERROR(
      tiers_.DropPages(scope, epoch.value_or(DropLog::kNoEpoch), tier_page_count, is_cancelled));
  KVKEEP_RETURN_IF_ERROR(epoch.status());
  if (order.has_clear()) {
    v1::Order release_sequences;
    release_sequences.mutable_clear()->set_keep_index(true);
    return ApplyOperation(record, release_sequences, std::nullopt, result);
  }
  result.set_pages(std::max(result.pages(), tier_page_count));
  const JournaledState::PollingGuard guard(state_);
  return LogResult(record, result);
}

void OperationExecutor::ReclaimLoadedPages(ClientId client, int32_t page_count) {
  LoadTracker::PageReclaimer reclaimer(loader_.tracker());
  int64_t shortfall = 0;
  do {
    const JournaledState::PollingGuard guard(state_);
    shortfall = page_count - state_.pool_state().cache().leases().CountAvailablePages(client);
  } while (shortfall > 0 && reclaimer.ReclaimForRetry(AttachPageShortfall(
                                absl::ResourceExhaustedError("too few pages"), shortfall)));
}

absl::Status OperationExecutor::SyncTiers(CancelCheck is_cancelled) {
  state_.PollWorkers();
  absl::Status sync_status = tiers_.SyncTiers(is_cancelled);
  const JournaledState::PollingGuard guard(state_);
  KVKEEP_RETURN_IF_ERROR(state_.CheckOpen());  // Deleting the pool interrupts the sync.
  return sync_status;
}

absl::Status OperationExecutor::ApplyOperation(v1::Record& record, const v1::Order& order,
                                               const std::optional<Prompt>& prompt,
                                               v1::Result& result) {
  const JournaledState::PollingGuard guard(state_);
  if (IsLeaseOperation(order)) KVKEEP_RETURN_IF_ERROR(state_.CheckOpen());
  if (!IsReadOnly(order)) {
    const auto attachment = AttachOperation(record, order);
    KVKEEP_ASSIGN_OR_RETURN(result, state_.ApplyAndLog<v1::Result>(record, prompt));
    return absl::OkStatus();
  }
  KVKEEP_ASSIGN_OR_RETURN(
      result, state_.mutable_pool_state().ExecuteQuery(ClientId{record.client()}, order, prompt));
  if (prompt && !tiers_.empty() && !order.match().resident_only()) {
    result.set_tokens(loader_.MatchPrefixWithTiers(state_.pool_state().cache(), *prompt));
  }
  return LogResult(record, result);
}

absl::Status OperationExecutor::LogResult(v1::Record& record, const v1::Result& result) {
  if (record.request_number() == 0) return absl::OkStatus();
  *record.mutable_result() = result;
  return state_.ApplyAndLog(record);
}

bool OperationExecutor::PrepareLargeOperation(const v1::Order& order) const {
  const size_t bytes = order.ByteSizeLong();
  if (bytes <= kLargeOperationBytes) return false;
  if (!IsReadOnly(order)) state_.PrefaultJournal(bytes);
  // Without the yield, a thread that was woken on this core for another client's step could wait
  // until the whole request completes. `state_mutex` is not held, so the woken thread can proceed.
  std::this_thread::yield();
  return true;
}

bool OperationExecutor::MayLoadPrefix(const v1::Order& order) const {
  if (order.admit().resident_only() || order.acquire_pages().resident_only()) return false;
  return !GetPeerName(order).empty() ||
         (!tiers_.empty() && (order.has_admit() || order.has_acquire_pages() ||
                              order.pin().seconds() > 0 || order.has_prefetch()));
}

void OperationExecutor::CancelWaits(ClientId client) {
  const absl::MutexLock lock(&cancellation_mutex_);
  cancelled_clients_.insert(client);
}

bool OperationExecutor::AreWaitsCancelled(ClientId client) const {
  const absl::MutexLock lock(&cancellation_mutex_);
  return cancelled_clients_.contains(client);
}

void OperationExecutor::DropClient(ClientId client) {
  {
    const absl::MutexLock lock(&cancellation_mutex_);
    cancelled_clients_.erase(client);
  }
  v1::Record record = MakeClientRecord(client);
  record.set_drop_client(true);
  const JournaledState::PollingGuard guard(state_);
  state_.ApplyAndLog(record).IgnoreError();
}

void OperationExecutor::EndPins(uint64_t owner, ScopeTag scope) {
  v1::Record record;
  record.mutable_end_pins()->set_owner(owner);
  record.mutable_end_pins()->set_scope(std::to_underlying(scope));
  const JournaledState::PollingGuard guard(state_);
  state_.ApplyAndLog(record).IgnoreError();
}

}  // namespace kvkeep
