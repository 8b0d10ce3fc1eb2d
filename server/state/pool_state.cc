#include "server/state/pool_state.h"

#include <xxhash.h>

#include <algorithm>
#include <cstring>

#include "kernels/base/status_macros.h"
#include "kernels/ops/error_flag.h"
#include "proto/cpp/conversions.h"
#include "server/cache/index/prompt_content.h"
#include "server/state/lease_operations.h"
#include "server/state/operations.h"
#include "server/state/plan_ring_writer.h"
#include "server/state/proto_conversions.h"

namespace kvkeep {
namespace {

// Converts the status of a record whose kind has no result.
absl::StatusOr<PoolState::RecordResult> ToRecordResult(absl::Status status) {
  if (!status.ok()) return status;
  return std::monostate();
}

// Sets the worker group id of `request`, and lowers its limits to those of every worker in `group`.
absl::Status ApplyWorkerLimits(const WorkerGroup& group, int32_t capacity_pages,
                               StepRequest& request) {
  uint64_t group_id = 0;  // Worker ids are random, so their sum identifies the set.
  for (const v1::StoredWorker* member : group) {
    const v1::WorkerInfo& worker = member->info();
    if (std::ssize(request.sequences) > worker.max_sequences()) {
      return OutOfRange("the step has %d sequences, and worker %d's max_sequences is %d",
                        request.sequences.size(), worker.id(), worker.max_sequences());
    }
    request.max_step_tokens = std::min(request.max_step_tokens, worker.max_step_tokens());
    // A page table that exceeds the pool's capacity must be reported as a page shortfall instead.
    if (worker.max_table_pages() < capacity_pages) {
      request.max_table_pages = std::min(request.max_table_pages, worker.max_table_pages());
    }
    group_id += worker.id();
  }
  request.worker_group = WorkerGroupId{group_id};
  return absl::OkStatus();
}

bool UsesDaemonLaunches(const v1::StoredWorker* worker) {
  return worker->info().launch() == v1::LAUNCH_DAEMON;
}

bool SkipsZeroing(const v1::StoredWorker* worker) { return worker->info().skip_zeroing(); }

}  // namespace

PoolState::PoolState(const PoolStateOptions& options) : PoolState(options, Cache(options.cache)) {}

PoolState::PoolState(const PoolStateOptions& options, Cache cache)
    : cache_(std::move(cache)),
      worker_table_(options.pool_name, options.shard_count),
      compute_times_(options.cache.capacity_pages),
      sequence_budget_(options.host_memory_limit_bytes) {
  cache_.AddObserver(compute_times_);
}

std::string PoolState::SaveSnapshot() const {
  v1::StoredPoolState snapshot;
  worker_table_.SaveSnapshot(snapshot);
  response_cache_.SaveSnapshot(snapshot);
  snapshot.mutable_reads()->Add(read_ids_.begin(), read_ids_.end());
  scopes_.SaveSnapshot(cache_, snapshot);
  const uint64_t message_bytes = snapshot.ByteSizeLong();
  std::string bytes(reinterpret_cast<const char*>(&message_bytes), sizeof(message_bytes));
  snapshot.AppendToString(&bytes);
  cache_.SaveSnapshot(bytes);
  return bytes;
}

absl::StatusOr<std::unique_ptr<PoolState>> PoolState::LoadSnapshot(const PoolStateOptions& options,
                                                                   absl::string_view bytes) {
  uint64_t message_bytes = 0;
  if (bytes.size() < sizeof(message_bytes)) {
    return DataLoss("the snapshot has %d bytes; expected at least %d", bytes.size(),
                    sizeof(message_bytes));
  }
  std::memcpy(&message_bytes, bytes.data(), sizeof(message_bytes));
  bytes.remove_prefix(sizeof(message_bytes));
  v1::StoredPoolState snapshot;
  if (message_bytes > bytes.size() || !snapshot.ParseFromArray(bytes.data(), message_bytes)) {
    return DataLoss("cannot parse a StoredPoolState of %d bytes from a snapshot of %d bytes",
                    message_bytes, bytes.size());
  }
  KVKEEP_ASSIGN_OR_RETURN(Cache cache,
                          Cache::LoadSnapshot(options.cache, bytes.substr(message_bytes)));

  std::unique_ptr<PoolState> state(new PoolState(options, std::move(cache)));
  KVKEEP_RETURN_IF_ERROR(state->worker_table_.LoadSnapshot(snapshot));
  // A step that only the cache has would never finish, and a read of its rows would retry forever.
  const std::vector<StepId> cache_steps = state->cache_.ListUnfinishedSteps();
  const auto get_step_id = [](const auto& entry) { return StepId{entry.first}; };
  if (!std::ranges::equal(cache_steps, state->worker_table_.steps(), {}, {}, get_step_id)) {
    return DataLoss(
        "the snapshot's %d unfinished cache steps do not match the %d steps of its worker table",
        cache_steps.size(), state->worker_table_.steps().size());
  }
  KVKEEP_RETURN_IF_ERROR(state->response_cache_.LoadSnapshot(snapshot));
  state->read_ids_.insert(snapshot.reads().begin(), snapshot.reads().end());
  state->scopes_.LoadSnapshot(snapshot);
  return state;
}

absl::StatusOr<PoolState::RecordResult> PoolState::ApplyRecord(
    const v1::Record& record, const std::optional<Prompt>& prompt) {
  const v1::Order& order = record.order();
  if (order.has_admit() || order.has_fork()) {
    KVKEEP_RETURN_IF_ERROR(
        sequence_budget_.CheckGrowth(cache_.GetSequenceBytes(ClientId{record.client()}),
                                     order.has_admit() ? prompt->CountBytes() : 0));
  }
  absl::StatusOr<RecordResult> result = ApplyInMode(record, prompt, ApplyMode::kLive);
  sequence_budget_.SetUsage(cache_.GetSequenceBytes());
  return result;
}

absl::StatusOr<PoolState::PlannedStep> PoolState::ApplyStep(const v1::Record& record,
                                                            ApplyMode mode) {
  BeginRecord(record, mode);
  const v1::StepOrder& order = record.order().step();
  KVKEEP_ASSIGN_OR_RETURN(v1::ScheduleResponse* const open_response,
                          response_cache_.GetOpenResponse(record));
  KVKEEP_ASSIGN_OR_RETURN(const WorkerGroup group,
                          worker_table_.SelectWorkerGroup(record.client(), order.workers()));
  std::vector<Extension> extensions;
  extensions.reserve(order.extensions_size());
  for (const v1::Extension& extension : order.extensions()) {
    extensions.push_back({extension.index(), extension.clip_to_prompt(), extension.lookahead(),
                          extension.parents()});
  }
  StepRequest request = {order.sequences(), order.counts(), extensions};
  KVKEEP_RETURN_IF_ERROR(ApplyWorkerLimits(group, cache_.options().capacity_pages, request));

  KVKEEP_RETURN_IF_ERROR(cache_.PlanStep(ClientId{record.client()}, request, plan_));

  if (std::ranges::all_of(group, SkipsZeroing)) plan_.zeroes.clear();
  v1::StoredStep& step = RegisterStep(record.client(), group);
  if (std::ranges::any_of(group, UsesDaemonLaunches)) *step.mutable_plan() = plan_proto_;
  PlannedStep planned = {.plan = &plan_proto_};
  v1::StepResult& step_result = *planned.result.mutable_step();
  step_result.set_step(step.id());
  AssignRepeatedField(*step_result.mutable_counts(), plan_.query_lengths);
  AssignRepeatedField(*step_result.mutable_lengths(), plan_.lengths);
  RegisterResult(planned.result, open_response);
  EndRecord();
  if (mode == ApplyMode::kLive) sequence_budget_.SetUsage(cache_.GetSequenceBytes());
  return planned;
}

absl::Status PoolState::ReplayRecord(const v1::Record& record) {
  KVKEEP_ASSIGN_OR_RETURN(const std::optional<Prompt> prompt,
                          HashPrompt(record.order(), cache_.options()));
  cancelled_step_ids_.clear();
  return ApplyInMode(record, prompt, ApplyMode::kReplay).status();
}

absl::StatusOr<v1::Result> PoolState::ExecuteQuery(ClientId client, const v1::Order& order,
                                                   const std::optional<Prompt>& prompt) {
  v1::Result result;
  KVKEEP_RETURN_IF_ERROR(
      ApplyOperationToCache(cache_, client, order, prompt, absl::Time(), result));
  return result;
}

void PoolState::BeginRecord(const v1::Record& record, ApplyMode mode) {
  const bool is_live = mode == ApplyMode::kLive;
  const v1::Order& order = record.order();
  compute_times_.SetRecording(
      is_live && (order.has_step() || order.has_allocate_pages() || record.has_begin_write()));
  cache_.SetObsoletePageMarking(is_live || record.marks_obsolete_pages());
  result_digest_ = 0;
}

void PoolState::EndRecord() {
  for (const StepId step : cache_.TakeCancelledSteps()) {
    const uint64_t step_id = std::to_underlying(step);
    if (worker_table_.MarkStepCancelled(step_id)) cancelled_step_ids_.push_back(step_id);
  }
  const PageCounts pages = cache_.GetStats().pages;
  UpdateDigest({static_cast<int32_t>(pages.free), static_cast<int32_t>(pages.held),
                static_cast<int32_t>(pages.cached)});
}

absl::StatusOr<PoolState::RecordResult> PoolState::ApplyInMode(const v1::Record& record,
                                                               const std::optional<Prompt>& prompt,
                                                               ApplyMode mode) {
  if (record.order().has_step()) {
    KVKEEP_ASSIGN_OR_RETURN(PlannedStep step, ApplyStep(record, mode));
    return std::move(step.result);
  }
  BeginRecord(record, mode);
  absl::StatusOr<RecordResult> result = DispatchRecord(record, prompt);
  if (result.ok()) EndRecord();
  return result;
}

absl::StatusOr<PoolState::RecordResult> PoolState::DispatchRecord(
    const v1::Record& record, const std::optional<Prompt>& prompt) {
  const ClientId client{record.client()};
  switch (const v1::Record::KindCase kind = record.kind_case()) {
    case v1::Record::kBeginRequest:
      return AttemptCount{response_cache_.BeginRequest(record)};
    case v1::Record::kOrder:
    case v1::Record::kResult:
      return ApplyOperation(record, prompt);
    case v1::Record::kEndRequest:
      return ApplyEndRequest(record);
    case v1::Record::kDropClient:
      cache_.RemoveClient(client);
      CloseClientLease(cache_, worker_table_, client);
      response_cache_.RemoveClient(record.client());
      return std::monostate();
    case v1::Record::kExpirePins:
      if (cache_.ExpirePins(absl::FromUnixNanos(record.now_unix_nanos()))) return std::monostate();
      // Rejecting the record keeps it out of the journal. Usually no pin has expired, so the status
      // has no message, which avoids an allocation.
      return absl::Status(absl::StatusCode::kNotFound, {});
    case v1::Record::kEndPins:
      cache_.RemovePins(record.end_pins().owner(), ScopeTag{record.end_pins().scope()});
      return std::monostate();
    case v1::Record::kAddWorker:
      return ToRecordResult(worker_table_.AddWorker(record.client(), record.add_worker()));
    case v1::Record::kRetireWorker:
      return ToRecordResult(ApplyRetireWorker(record.retire_worker()));
    case v1::Record::kRemoveWorker: {
      KVKEEP_ASSIGN_OR_RETURN(const v1::StoredWorker worker,
                              worker_table_.RemoveWorker(record.remove_worker()));
      HandleWorkerRemoval(cache_, worker_table_, worker);
      return std::monostate();
    }
    case v1::Record::kCompleteFence:
      cache_.leases().CompleteFence(client, record.complete_fence());
      return std::monostate();
    case v1::Record::kCompleteAssignment:
      return ToRecordResult(ApplyAssignmentUpdate(kind, record.complete_assignment()));
    case v1::Record::kBeginLaunch:
      return ToRecordResult(ApplyAssignmentUpdate(kind, record.begin_launch()));
    case v1::Record::kEndLaunch:
      return ToRecordResult(ApplyAssignmentUpdate(kind, record.end_launch()));
    case v1::Record::kBeginWrite:
      return ApplyBeginWrite(record);
    case v1::Record::kBeginRead:
      return ApplyBeginRead(record);
    case v1::Record::kEndRead:
      read_ids_.erase(record.end_read());
      cache_.ReleasePageRefs(PageRefId{record.end_read()});
      return std::monostate();
    case v1::Record::kReindex:
      return ToRecordResult(cache_.ReindexSequence(client, SequenceId{record.reindex()}));
    case v1::Record::kAcquirePages: {
      std::vector<PageId> pages;
      for (const int32_t page : record.acquire_pages().pages()) pages.push_back(PageId{page});
      return RegisterPageRefs(cache_.AcquirePages(std::move(pages)));
    }
    case v1::Record::kIndexPages:
      return ToRecordResult(ApplyIndexPages(record.index_pages()));
    case v1::Record::kSetCapacity:
      return RegisterPageRefs(cache_.SetCapacity(record.set_capacity()));
    case v1::Record::kRelocatePages:
      return ToRecordResult(cache_.RelocatePages(record.relocate_pages().pages(),
                                                 PageRefId{record.relocate_pages().read()}));
    case v1::Record::KIND_NOT_SET:
      break;
  }
  return absl::InternalError("cannot apply a journal record whose `kind` is unset or unknown");
}

absl::StatusOr<PoolState::RecordResult> PoolState::ApplyOperation(
    const v1::Record& record, const std::optional<Prompt>& prompt) {
  KVKEEP_ASSIGN_OR_RETURN(v1::ScheduleResponse* const open_response,
                          response_cache_.GetOpenResponse(record));
  v1::Result result = record.result();
  if (IsLeaseOperation(record.order())) {
    KVKEEP_RETURN_IF_ERROR(ApplyLeaseOperation(cache_, worker_table_, ClientId{record.client()},
                                               record.order(), prompt, result));
  } else if (record.has_order()) {
    KVKEEP_RETURN_IF_ERROR(
        ApplyOperationToCache(cache_, ClientId{record.client()}, record.order(), prompt,
                              absl::FromUnixNanos(record.now_unix_nanos()), result));
  }
  UpdateScopeTable(record, prompt);
  RegisterResult(result, open_response);
  return result;
}

absl::StatusOr<PoolState::RecordResult> PoolState::ApplyEndRequest(const v1::Record& record) {
  KVKEEP_ASSIGN_OR_RETURN(v1::ScheduleResponse* const open_response,
                          response_cache_.GetOpenResponse(record));
  StepFailures failures;
  for (const Cache::StepFailure& failure : cache_.TakeFailures(ClientId{record.client()})) {
    v1::StepFailure& failure_proto = *failures.Add();
    failure_proto.set_step(std::to_underlying(failure.step));
    failure_proto.set_cause(TruncateStatusMessage(failure.cause));
  }
  if (open_response != nullptr) {
    if (record.end_request().code() != 0) *open_response->mutable_refusal() = record.end_request();
    *open_response->mutable_failures() = failures;
    response_cache_.EndRequest(record.client());
  }
  return failures;
}

absl::Status PoolState::ApplyRetireWorker(uint64_t worker_id) {
  KVKEEP_ASSIGN_OR_RETURN(const std::vector<uint64_t> step_ids,
                          worker_table_.RetireWorker(worker_id));
  for (const uint64_t step_id : step_ids) {
    cache_.FailStep(StepId{step_id}, MakeWorkerDetachedError(worker_id));
  }
  return absl::OkStatus();
}

absl::Status PoolState::ApplyAssignmentUpdate(v1::Record::KindCase kind,
                                              const v1::Record::AssignmentUpdate& update) {
  KVKEEP_ASSIGN_OR_RETURN(const bool is_step_finished,
                          worker_table_.UpdateAssignment(kind, update));
  const StepId step{update.step()};
  if (update.has_failure()) {
    // Rows with unrotated keys are valid for their own sequence, but must not be shared.
    const absl::Status failure = ToStatus(update.failure());
    const bool has_unrotated_keys =
        kind == v1::Record::kCompleteAssignment && IsUnrotatedKeysError(failure);
    if (!has_unrotated_keys || !cache_.ExcludeFromIndex(step)) cache_.FailStep(step, failure);
  }
  if (is_step_finished) cache_.FinishStep(step);
  return absl::OkStatus();
}

absl::StatusOr<PoolState::RecordResult> PoolState::ApplyBeginWrite(const v1::Record& record) {
  const uint64_t sequence_id = record.begin_write().sequence();
  const int32_t token_count = record.begin_write().tokens();
  // Writes may complete in any order, so each one gets a unique worker group id.
  const WorkerGroupId group_id{~static_cast<uint64_t>(cache_.GetStats().steps)};
  const StepRequest request = {{&sequence_id, 1}, {&token_count, 1}, {}, group_id};
  KVKEEP_RETURN_IF_ERROR(cache_.PlanStep(ClientId{record.client()}, request, plan_));
  RegisterStep(record.client(), /*group=*/{});
  return plan_proto_;
}

absl::StatusOr<PoolState::RecordResult> PoolState::ApplyBeginRead(const v1::Record& record) {
  const v1::Record::Read& range = record.begin_read();
  KVKEEP_ASSIGN_OR_RETURN(
      Cache::RowRead read,
      cache_.BeginRead(ClientId{record.client()}, SequenceId{range.sequence()}, range.group(),
                       range.begin(), range.has_end() ? std::optional(range.end()) : std::nullopt));
  if (!read.blocked_by) read_ids_.insert(std::to_underlying(read.id));
  return read;
}

absl::Status PoolState::ApplyIndexPages(const v1::Record::IndexPages& update) {
  std::vector<PageKey> keys(update.keys().size() / sizeof(PageKey));
  update.keys().copy(reinterpret_cast<char*>(keys.data()), keys.size() * sizeof(PageKey));
  return cache_.IndexLoadedPages(PageRefId{update.read()}, update.indices(), keys,
                                 ScopeTag{update.scope()});
}

v1::StoredStep& PoolState::RegisterStep(uint64_t client_id, const WorkerGroup& group) {
  compute_times_.CopyTimes(plan_);
  ToProto(plan_, plan_proto_);
  plan_proto_.set_workers(group.size());
  for (const auto* words : {&plan_.tables, &plan_.lengths, &plan_.copies, &plan_.moves}) {
    UpdateDigest(*words);
  }
  for (const GroupPlan& group_plan : plan_.groups) {
    UpdateDigest(group_plan.slots);
    UpdateDigest(group_plan.table_edits);
  }
  return worker_table_.AddStep(plan_proto_.step(), client_id, group);
}

absl::StatusOr<PoolState::RecordResult> PoolState::RegisterPageRefs(
    absl::StatusOr<Cache::PageRefSet> page_refs) {
  KVKEEP_RETURN_IF_ERROR(page_refs.status());
  read_ids_.insert(std::to_underlying(page_refs->id));
  UpdateDigest(
      {reinterpret_cast<const int32_t*>(page_refs->pages.data()), page_refs->pages.size()});
  return *std::move(page_refs);
}

void PoolState::RegisterResult(const v1::Result& result, v1::ScheduleResponse* open_response) {
  UpdateDigest({result.tokens(), result.sequence().length(), result.sequence().reserved()});
  if (result.has_lease()) UpdateDigest(result.lease().pages());
  if (open_response != nullptr) *open_response->add_results() = result;
}

void PoolState::UpdateScopeTable(const v1::Record& record, const std::optional<Prompt>& prompt) {
  const v1::Order& order = record.order();
  if (order.has_admit() || order.has_pin() || order.has_acquire_pages()) {
    scopes_.AddName(prompt->content().scope, FindPrompt(order)->scope(), cache_);
  } else if (order.has_publish_pages()) {
    scopes_.AddName(prompt->content().scope, order.publish_pages().scope(), cache_);
  } else if (order.has_drop_scope()) {
    scopes_.RecordDrop(ComputeScopeTag(order.drop_scope().scope()),
                       absl::FromUnixNanos(record.now_unix_nanos()));
  }
}

void PoolState::UpdateDigest(absl::Span<const int32_t> words) {
  result_digest_ =
      XXH3_64bits_withSeed(words.data(), words.size() * sizeof(int32_t), result_digest_);
}

}  // namespace kvkeep
