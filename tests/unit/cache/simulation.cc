#include "tests/unit/cache/simulation.h"

#include <algorithm>
#include <set>

#include "tests/support/status_testing.h"
#include "tests/unit/cache/fake_attention.h"

namespace kvkeep {
namespace {

auto ToTuple(const PageCounts& counts) {
  return std::tuple(counts.free, counts.held, counts.cached, counts.quarantined);
}

}  // namespace

Simulation::Simulation(const CacheOptions& options, uint64_t seed)
    : options_(options),
      cache_(options),
      random_(seed),
      rows_(static_cast<size_t>(options.capacity_pages + 1) * options.page_tokens, kPoison),
      workers_(kWorkerGroupCount, FakeWorker(options_, rows_)),
      last_page_counts_(GetPageCounts()) {
  EXPECT_OK(CheckCacheOptions(options));
}

std::vector<StepId> Simulation::ListSteps(StepFilter filter) const {
  std::vector<StepId> ids;
  for (const auto& [id, step] : model_.steps()) {
    const bool is_open = !step.is_committed && !step.cancel_code;
    const bool is_unreported = !step.is_finished && (step.has_run || step.cancel_code);
    if (filter == StepFilter::kRecent || (filter == StepFilter::kOpen ? is_open : is_unreported)) {
      ids.push_back(id);
    }
  }
  return ids;
}

bool Simulation::CheckStatus(const absl::Status& status, std::optional<bool> expected_ok) {
  const bool matches = status.ok() == expected_ok.value_or(status.ok());
  EXPECT_TRUE(matches) << "the reference model predicted the opposite of this status: " << status;
  if (!status.ok()) {
    EXPECT_EQ(ToTuple(GetPageCounts()), ToTuple(last_page_counts_)) << status;
    CheckState();
  }
  return matches && status.ok();
}

void Simulation::CheckState() {
  if (random_() % 64 == 0) cache_.ReloadFromSnapshot();
  model_.FinalizeCompletedSteps();
  ASSERT_OK(cache().CheckInvariants());
  last_page_counts_ = GetPageCounts();
  for (const auto& [id, expected] : sequences()) {
    ASSERT_OK_AND_ASSIGN(const SequenceState state,
                         cache().GetSequenceState(ToClientId(id), ToSequenceId(id)));
    ASSERT_EQ(std::tuple(state.length, state.reserved, state.cached_tokens, state.failed),
              std::tuple(expected->length, expected->reserved(), expected->cached_tokens,
                         expected->failed))
        << "sequence " << id;
  }
  ASSERT_EQ(cache().GetStats().sequences, std::ssize(sequences()));
  const std::vector<StepId> cancelled_steps = cache_.CallMethod(&Cache::TakeCancelledSteps);
  ASSERT_EQ(std::set(cancelled_steps.begin(), cancelled_steps.end()), model_.TakeCancelledSteps());
  for (const auto& [client, expected_steps] : model_.TakeFailures()) {
    std::vector<StepId> failed_steps;
    for (const Cache::StepFailure& failure : cache_.CallMethod(&Cache::TakeFailures, client)) {
      failed_steps.push_back(failure.step);
    }
    ASSERT_EQ(failed_steps, expected_steps);
  }
  for (const auto& [hash, pin] : pins_) {
    if (pin.token_count < pin.prompt.length()) {
      ASSERT_GE(cache().MatchPrefix(pin.prompt), pin.token_count);
    }
  }
}

// Only finalized tokens may hit. Before the first eviction or resize, all finalized tokens must
// hit.
void Simulation::CheckHitLength(const PromptSpec& spec, int32_t hit_tokens,
                                int32_t max_tokens) const {
  const int32_t finalized_tokens = model_.CountFinalizedTokens(spec, max_tokens);
  EXPECT_LE(hit_tokens, finalized_tokens);
  EXPECT_EQ(hit_tokens % options_.page_tokens, 0);
  if (cache().GetStats().evicted_pages == 0 && !has_resized_) {
    EXPECT_EQ(hit_tokens, finalized_tokens);
  }
}

absl::StatusOr<SequenceState> Simulation::AdmitSequence(uint64_t id, const PromptSpec& spec) {
  KVKEEP_ASSIGN_OR_RETURN(const Prompt prompt, Prompt::Create(options_, spec));
  const int32_t hit_tokens = cache().MatchPrefix(prompt);
  auto result = cache_.CallMethod(&Cache::AdmitSequence, ToClientId(id), ToSequenceId(id), prompt);
  if (!CheckStatus(result.status(), !sequences().contains(id))) return result;
  CheckHitLength(spec, hit_tokens, prompt.length() - 1);
  model_.AdmitSequence(id, spec, hit_tokens);
  CheckState();
  for (int32_t group = 0; group < std::ssize(options_.groups); ++group) CheckContents(id, group);
  return result;
}

absl::StatusOr<SequenceState> Simulation::ForkSequence(uint64_t parent, uint64_t child,
                                                       std::optional<int32_t> length) {
  auto result = cache_.CallMethod(&Cache::ForkSequence, ToClientId(parent), ToSequenceId(parent),
                                  ToSequenceId(child), length);
  if (!CheckStatus(result.status(), model_.CanFork(parent, child, length))) return result;
  EXPECT_EQ(GetPageCounts().free, last_page_counts_.free);
  model_.ForkSequence(parent, child, length);
  CheckState();
  return result;
}

void Simulation::TruncateModel(uint64_t id, int32_t length, const absl::Status& status) {
  if (!CheckStatus(status, model_.CanTruncate(id, length))) return;
  model_.TruncateSequence(id, length);
  CheckState();
}

absl::StatusOr<SequenceState> Simulation::TruncateSequence(uint64_t id, int32_t length) {
  auto result =
      cache_.CallMethod(&Cache::TruncateSequence, ToClientId(id), ToSequenceId(id), length);
  TruncateModel(id, length, result.status());
  return result;
}

absl::StatusOr<SequenceState> Simulation::PopTokens(uint64_t id, int32_t count) {
  auto result = cache_.CallMethod(&Cache::PopTokens, ToClientId(id), ToSequenceId(id), count);
  const ReferenceSequence* sequence = model_.FindSequence(id);
  if (sequence == nullptr || count != 0 || sequence->failed) {
    TruncateModel(id, sequence == nullptr ? 0 : sequence->length - count, result.status());
  } else if (CheckStatus(result.status(), true)) {
    CheckState();
  }
  return result;
}

absl::StatusOr<SequenceState> Simulation::AcceptTreePath(uint64_t id, int32_t leaf, bool with_ids) {
  ReferenceSequence* sequence = model_.FindSequence(id);
  const bool expected_ok = model_.CanAcceptTreePath(id, leaf);
  std::vector<uint32_t> token_ids;
  if (expected_ok && with_ids) {
    for (const int32_t node : sequence->GetPathToNode(leaf)) {
      token_ids.push_back(sequence->rows[sequence->tree_base() + node].token);
    }
  }
  auto result =
      cache_.CallMethod(&Cache::AcceptTreePath, ToClientId(id), ToSequenceId(id), leaf, token_ids);
  if (!CheckStatus(result.status(), expected_ok)) return result;
  sequence->AcceptTreePath(leaf, with_ids);
  CheckState();
  return result;
}

absl::StatusOr<SequenceState> Simulation::SetWindow(uint64_t id, Window window) {
  auto result = cache_.CallMethod(&Cache::SetWindow, ToClientId(id), ToSequenceId(id), window);
  if (!CheckStatus(result.status(), model_.CanSetWindow(id, window))) return result;
  model_.SetWindow(id, window);
  CheckState();
  return result;
}

absl::Status Simulation::ReleaseSequence(uint64_t id, bool preempt) {
  absl::Status status =
      cache_.CallMethod(&Cache::ReleaseSequence, ToClientId(id), ToSequenceId(id), preempt);
  if (!CheckStatus(status, sequences().contains(id))) return status;
  model_.ReleaseSequence(id);
  CheckState();
  return status;
}

void Simulation::DropModelScopes(const std::optional<std::string>& scope) {
  model_.DropScopes(scope);
  transfers_.DropScopes(scope);
  std::erase_if(pins_, [&](const auto& entry) { return !scope || entry.second.scope == *scope; });
}

void Simulation::ReleaseClientSequences(ClientId client, bool drop_all_scopes) {
  cache_.CallMethod(&Cache::ReleaseClientSequences, client, drop_all_scopes);
  model_.ReleaseClientSequences(client);
  if (drop_all_scopes) DropModelScopes(std::nullopt);
  CheckState();
}

void Simulation::RemoveClient(ClientId client) {
  cache_.CallMethod(&Cache::RemoveClient, client);
  model_.MarkClientRemoved(client);
  ReleaseClientSequences(client, /*drop_all_scopes=*/false);
}

int64_t Simulation::DropScope(const std::string& scope) {
  const int64_t page_count = cache_.CallMethod(&Cache::DropScope, scope);
  DropModelScopes(scope);
  CheckState();
  return page_count;
}

int32_t Simulation::PinPrefix(const PromptSpec& spec, int64_t expiry_seconds) {
  const Prompt prompt = *Prompt::Create(options_, spec);
  const int32_t token_count = *cache_.CallMethod(
      &Cache::PinPrefix, prompt, absl::FromUnixSeconds(expiry_seconds), /*owner=*/7);
  CheckHitLength(spec, token_count, prompt.length());
  const std::vector<uint64_t> hashes = ReferenceSequence(options_, spec).HashPromptPrefixes();
  if (!hashes.empty()) {
    pins_.insert_or_assign(
        hashes.back(), ExpectedPin{std::string(spec.scope), prompt, token_count, expiry_seconds});
  }
  CheckState();
  return token_count;
}

int32_t Simulation::SetPriority(const PromptSpec& spec, int32_t priority) {
  return cache_.CallMethod(&Cache::SetPriority, *Prompt::Create(options_, spec), priority).value();
}

void Simulation::ExpirePins(int64_t now_seconds) {
  cache_.CallMethod(&Cache::ExpirePins, absl::FromUnixSeconds(now_seconds));
  std::erase_if(pins_,
                [&](const auto& entry) { return entry.second.expiry_seconds <= now_seconds; });
  CheckState();
}

int64_t Simulation::ComputeMaxStepPages(const std::vector<BatchEntry>& batch) const {
  int64_t pages_per_group = 0;
  for (const BatchEntry& entry : batch) {
    const ReferenceSequence* sequence = model_.FindSequence(entry.id);
    if (sequence == nullptr) continue;
    const int32_t moved_rows =
        sequence->reserved() - sequence->first_unmoved_row.value_or(sequence->reserved());
    pages_per_group += (moved_rows + entry.count + entry.lookahead) / options_.page_tokens + 2;
  }
  return pages_per_group * std::ssize(options_.groups);
}

absl::StatusOr<StepId> Simulation::PlanStep(const std::vector<BatchEntry>& batch,
                                            int32_t worker_group) {
  std::vector<uint64_t> sequence_ids;
  std::vector<int32_t> counts;
  std::vector<Extension> extensions;
  for (const BatchEntry& entry : batch) {
    if (entry.clip_to_prompt || entry.lookahead != 0 || !entry.parents.empty()) {
      extensions.push_back({static_cast<int32_t>(counts.size()), entry.clip_to_prompt,
                            entry.lookahead, entry.parents});
    }
    sequence_ids.push_back(std::to_underlying(ToSequenceId(entry.id)));
    counts.push_back(entry.count);
  }
  const absl::Status status =
      cache_.PlanStep(ToClientId(batch[0].id),
                      {sequence_ids, counts, extensions, WorkerGroupId(worker_group)}, plan_);
  bool expected_ok = model_.CanPlanStep(batch, worker_group);
  if (const std::optional<int64_t> shortfall = GetPageShortfall(status)) {
    EXPECT_TRUE(expected_ok);
    EXPECT_GT(*shortfall, 0);
    EXPECT_LE(*shortfall + GetPageCounts().free + GetPageCounts().cached,
              ComputeMaxStepPages(batch));
    expected_ok = false;
  }
  if (!CheckStatus(status, expected_ok)) {
    return status.ok() ? absl::InternalError("PlanStep accepted an invalid batch") : status;
  }
  model_.AddStep(batch, worker_group, plan_, random_);
  plan_queues_[worker_group].push_back(plan_.step);
  CheckState();
  return plan_.step;
}

absl::Status Simulation::CommitStep(StepId id, CommitIds commit_ids) {
  const ReferenceStep& step = model_.GetStep(id);
  const std::vector<int32_t>& lengths = step.plan.query_lengths;
  std::vector<uint32_t> token_ids;
  std::vector<uint64_t> sequence_ids;
  std::vector<int32_t> counts;
  std::vector<bool> has_token_ids(lengths.size(), commit_ids == CommitIds::kByRow);
  if (commit_ids == CommitIds::kByRow) token_ids = step.token_ids;
  const bool is_aborted = step.cancel_code == absl::StatusCode::kAborted;
  bool expected_ok = !step.is_committed && !step.is_client_removed && !is_aborted;
  // Iterates backward, so that kBySequence lists the sequences in a different order than the batch.
  auto member_end = step.token_ids.end();
  for (int32_t i = std::ssize(lengths) - 1; i >= 0; member_end -= lengths[i--]) {
    const ReferenceSequence* sequence = model_.FindDependentSequence(id, step.members[i]);
    expected_ok &= sequence == nullptr || sequence->length == step.members[i].begin;
    if (commit_ids != CommitIds::kBySequence || random_() % 4 == 0) continue;
    int32_t count = lengths[i];
    if (sequence != nullptr && expected_ok && random_() % 2 == 0) {
      const auto rows = absl::MakeConstSpan(sequence->rows).subspan(sequence->length, lengths[i]);
      count = std::ranges::count(rows, false, &ReferenceRow::has_known_id);
    }
    has_token_ids[i] = true;
    sequence_ids.push_back(std::to_underlying(step.plan.sequences[i]));
    counts.push_back(count);
    token_ids.insert(token_ids.end(), member_end - count, member_end);
  }
  absl::Status status = cache_.CallMethod(&Cache::CommitStep, step.client,
                                          CommitRequest{id, token_ids, sequence_ids, counts});
  if (is_aborted && !step.is_client_removed) {
    EXPECT_TRUE(absl::IsAborted(status)) << status;
  }
  if (!CheckStatus(status, expected_ok)) return status;
  model_.CommitStep(id, has_token_ids);
  CheckState();
  return status;
}

absl::Status Simulation::AbortStep(StepId id) {
  const ReferenceStep& step = model_.GetStep(id);
  absl::Status status = cache_.CallMethod(&Cache::AbortStep, step.client, id);
  const bool expected_ok = !step.is_client_removed &&
                           (!step.is_committed || step.cancel_code == absl::StatusCode::kAborted);
  if (!CheckStatus(status, expected_ok)) return status;
  if (!step.cancel_code) model_.CancelStep(id, /*is_failure=*/false);
  CheckState();
  return status;
}

std::vector<uint64_t> Simulation::ReadSlots(const std::vector<int32_t>& slots) const {
  std::vector<uint64_t> values(slots.size());
  std::ranges::transform(slots, values.begin(), [&](int32_t slot) { return rows_[slot]; });
  return values;
}

int32_t Simulation::BeginRead(uint64_t id, int32_t group, int32_t begin,
                              std::optional<int32_t> end) {
  const absl::StatusOr<Cache::RowRead> read =
      cache_.CallMethod(&Cache::BeginRead, ToClientId(id), ToSequenceId(id), group, begin, end);
  const ReferenceSequence* sequence = model_.FindSequence(id);
  const int32_t end_row = end.value_or(sequence == nullptr ? 0 : sequence->length);
  if (!CheckStatus(read.status(),
                   sequence != nullptr && begin <= end_row && end_row <= sequence->length)) {
    return -1;
  }
  const bool expected_blocked = std::ranges::any_of(sequence->undo_records, [&](const auto& undo) {
    return undo.begin < end_row && !model_.GetStep(undo.step).is_finished;
  });
  EXPECT_EQ(read->blocked_by.has_value(), expected_blocked);
  if (read->blocked_by) return -1;

  // A windowed group may omit leading rows, but none that the next token attends to.
  std::vector<uint64_t> expected_values;
  for (int32_t row = end_row - 1; row >= begin; --row) {
    if (!AttendsTo(options_.groups[group], sequence->length, row) &&
        expected_values.size() >= read->slots.size()) {
      break;
    }
    if (sequence->IsRowDropped(row, sequence->dropped_token_count)) continue;
    expected_values.push_back(sequence->rows[row].values[group]);
  }
  std::ranges::reverse(expected_values);
  EXPECT_EQ(ReadSlots(read->slots), expected_values) << "sequence " << id << ", group " << group;
  open_reads_.push_back({*read, expected_values});
  last_page_counts_ = GetPageCounts();
  return static_cast<int32_t>(expected_values.size());
}

void Simulation::ReleasePageRefs() {
  EXPECT_EQ(ReadSlots(open_reads_.back().read.slots), open_reads_.back().expected_values);
  cache_.CallMethod(&Cache::ReleasePageRefs, open_reads_.back().read.id);
  open_reads_.pop_back();
  last_page_counts_ = GetPageCounts();
}

int32_t Simulation::CheckContents(uint64_t id, int32_t group) {
  const int32_t row_count = BeginRead(id, group, 0, std::nullopt);
  if (row_count >= 0) ReleasePageRefs();
  return row_count;
}

void Simulation::RunNextPlan(int32_t worker_group, WorkerOutcome outcome) {
  std::deque<StepId>& queue = plan_queues_[worker_group];
  if (queue.empty()) return;
  ReferenceStep& step = model_.GetStep(queue.front());
  queue.pop_front();
  step.has_run = true;
  FakeWorker& worker = workers_[worker_group];
  ASSERT_OK(worker.ApplyTableEdits(step.plan));
  if (step.is_finished || (step.cancel_code && outcome == WorkerOutcome::kSkipIfCancelled)) return;
  if (outcome == WorkerOutcome::kFail) {
    step.has_worker_failure = true;
    return worker.RunPlanWithFailure(step.plan, random_);
  }
  const absl::StatusOr<std::vector<uint64_t>> written_values =
      worker.RunPlan(step.plan, step.inputs);
  // A failure that has not been reported yet may have corrupted the rows that this step read.
  const bool has_unreported_failure = std::ranges::any_of(model_.steps(), [&](const auto& entry) {
    const ReferenceStep& other = entry.second;
    return other.worker_group == worker_group && other.has_worker_failure && !other.is_finished;
  });
  if (!step.cancel_code && !has_unreported_failure) CheckWrittenValues(step, written_values);
}

// The rows of a member that no longer depends on the step may have any value.
void Simulation::CheckWrittenValues(const ReferenceStep& step,
                                    const absl::StatusOr<std::vector<uint64_t>>& written_values) {
  const auto is_dependent = [&](const ReferenceStep::Member& member) {
    return model_.FindDependentSequence(step.plan.step, member) != nullptr;
  };
  if (!written_values.ok()) {
    ASSERT_FALSE(std::ranges::all_of(step.members, is_dependent)) << written_values.status();
    return;
  }
  const std::vector<int32_t>& lengths = step.plan.query_lengths;
  for (size_t i = 0, first_token = 0; i < step.members.size(); first_token += lengths[i++]) {
    if (!is_dependent(step.members[i])) continue;
    for (size_t offset = first_token; offset < step.expected_values.size();
         offset += step.token_ids.size()) {
      const uint64_t* expected = &step.expected_values[offset];
      ASSERT_TRUE(std::equal(expected, expected + lengths[i], &(*written_values)[offset]))
          << "step " << std::to_underlying(step.plan.step) << " wrote wrong rows for batch index "
          << i;
    }
  }
}

void Simulation::ReportStep(StepId id) {
  const ReferenceStep& step = model_.GetStep(id);
  if (step.is_finished || (!step.has_run && !step.cancel_code)) return;
  if (step.has_worker_failure) {
    cache_.CallMethod(&Cache::FailStep, id, absl::InternalError("injected failure"));
    if (!step.cancel_code) model_.CancelStep(id, /*is_failure=*/true);
    CheckState();
  }
  cache_.CallMethod(&Cache::FinishStep, id);
  model_.FinishStep(id);
  CheckState();
}

absl::Status Simulation::RunForwardPass(const std::vector<BatchEntry>& batch,
                                        CommitIds commit_ids) {
  KVKEEP_ASSIGN_OR_RETURN(const StepId step, PlanStep(batch));
  while (!plan_queues_[0].empty()) RunNextPlan(0);
  ReportStep(step);
  KVKEEP_RETURN_IF_ERROR(CommitStep(step, commit_ids));
  for (const auto& [id, sequence] : sequences()) {
    for (int32_t group = 0; group < std::ssize(options_.groups); ++group) CheckContents(id, group);
  }
  return absl::OkStatus();
}

int32_t Simulation::BeginLoad(const PromptSpec& spec) {
  const absl::StatusOr<int32_t> page_count = transfers_.BeginLoad(spec);
  if (!CheckStatus(page_count.status(), std::nullopt)) return 0;
  CheckState();
  return *page_count;
}

int32_t Simulation::BeginResize(int32_t capacity) {
  const int32_t page_count = transfers_.BeginResize(capacity);
  has_resized_ = true;
  CheckState();
  return page_count;
}

bool Simulation::EndTransfer() {
  if (!transfers_.EndTransfer()) return false;
  CheckState();
  return true;
}

void Simulation::ReleaseAllResources() {
  while (!open_reads_.empty()) ReleasePageRefs();
  while (EndTransfer()) {
  }
  while (!sequences().empty()) RemoveClient(ToClientId(sequences().begin()->first));
  for (int32_t worker_group = 0; worker_group < kWorkerGroupCount; ++worker_group) {
    while (!plan_queues_[worker_group].empty()) RunNextPlan(worker_group);
  }
  for (const StepId id : ListSteps()) {
    if (model_.steps().contains(id)) ReportStep(id);
  }
  ExpirePins(INT32_MAX);
  EXPECT_EQ(GetPageCounts().free + GetPageCounts().cached, cache().GetStats().usable_pages);
}

}  // namespace kvkeep
