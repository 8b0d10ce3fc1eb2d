#include "tests/unit/cache/reference_model.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <tuple>

namespace kvkeep {
namespace {

auto FindUndoRecord(ReferenceSequence& sequence, StepId step) {
  return std::ranges::find(sequence.undo_records, step, &ReferenceSequence::UndoRecord::step);
}

}  // namespace

ReferenceSequence* ReferenceModel::FindSequence(uint64_t id) const {
  const auto entry = active_sequences_.find(id);
  return entry == active_sequences_.end() ? nullptr : entry->second;
}

ReferenceSequence* ReferenceModel::FindDependentSequence(StepId step,
                                                         const ReferenceStep::Member& member) {
  for (ReferenceSequence& sequence : all_sequences_) {
    if (sequence.serial_number == member.serial_number &&
        FindUndoRecord(sequence, step) != sequence.undo_records.end()) {
      return &sequence;
    }
  }
  return nullptr;
}

int32_t ReferenceModel::CountFinalizedTokens(const PromptSpec& spec, int32_t max_tokens) const {
  int32_t token_count = 0;
  for (const uint64_t prefix : ReferenceSequence(options_, spec).HashPromptPrefixes()) {
    if (!finalized_prefixes_.contains(prefix) || token_count + options_.page_tokens > max_tokens) {
      break;
    }
    token_count += options_.page_tokens;
  }
  return token_count;
}

std::optional<bool> ReferenceModel::CanFork(uint64_t parent, uint64_t child,
                                            std::optional<int32_t> length) const {
  const ReferenceSequence* source = FindSequence(parent);
  if (source == nullptr || FindSequence(child) != nullptr || !source->tree.empty()) return false;
  if (!length && (source->length != source->reserved() || source->failed)) return false;
  const int32_t fork_length = length.value_or(source->length);
  if (source->window.tokens != 0 && fork_length > source->window.sink_tokens) return false;
  return source->CanRewindTo(fork_length);
}

std::optional<bool> ReferenceModel::CanTruncate(uint64_t id, int32_t length) const {
  const ReferenceSequence* sequence = FindSequence(id);
  if (sequence == nullptr || sequence->length != sequence->reserved() ||
      length > sequence->tree_base()) {
    return false;
  }
  return sequence->CanRewindTo(length);
}

bool ReferenceModel::CanAcceptTreePath(uint64_t id, int32_t leaf) const {
  const ReferenceSequence* sequence = FindSequence(id);
  return sequence != nullptr && !sequence->tree.empty() && leaf >= -1 &&
         leaf < std::ssize(sequence->tree) && sequence->length == sequence->reserved();
}

bool ReferenceModel::CanSetWindow(uint64_t id, Window window) const {
  const ReferenceSequence* sequence = FindSequence(id);
  return sequence != nullptr && sequence->window.tokens == 0 && sequence->tree.empty() &&
         sequence->length == sequence->reserved() && window.sink_tokens >= 0 &&
         std::max(window.sink_tokens, sequence->shared_tokens) < window.tokens &&
         std::ranges::none_of(options_.groups, &GroupOptions::window_tokens) &&
         (!window.relative_positions ||
          (sequence->rope_mode == RopeMode::kInline && !sequence->custom_positions));
}

bool ReferenceModel::CanPlanStep(const std::vector<BatchEntry>& batch, int32_t worker_group) const {
  std::set<uint64_t> ids;
  return std::ranges::all_of(batch, [&](const BatchEntry& entry) {
    const ReferenceSequence* sequence = FindSequence(entry.id);
    return sequence != nullptr && ids.insert(entry.id).second && sequence->CanExtend(entry) &&
           sequence->rope_mode == FindSequence(batch[0].id)->rope_mode &&
           (sequence->unfinished_steps.empty() ||
            sequence->worker_group == WorkerGroupId(worker_group));
  });
}

void ReferenceModel::AdmitSequence(uint64_t id, const PromptSpec& spec, int32_t hit_tokens) {
  ReferenceSequence& sequence = all_sequences_.emplace_back(options_, spec);
  active_sequences_[id] = &sequence;
  sequence.serial_number = ++last_serial_number_;
  failures_.try_emplace(ToClientId(id));
  while (sequence.reserved() < hit_tokens) sequence.AppendRow(0, std::nullopt, 0);
  sequence.length = sequence.max_length_reached = sequence.cached_tokens = hit_tokens;
}

void ReferenceModel::ForkSequence(uint64_t parent, uint64_t child, std::optional<int32_t> length) {
  ReferenceSequence& source = *FindSequence(parent);
  const int32_t fork_length = length.value_or(source.length);
  ReferenceSequence& fork = all_sequences_.emplace_back(source);
  active_sequences_[child] = &fork;
  fork.serial_number = ++last_serial_number_;
  TruncateSequence(child, fork_length);
  fork.window = {};
  fork.cached_tokens = 0;
  fork.shared_tokens = fork_length - fork_length % options_.page_tokens;
  source.shared_tokens = std::max(source.shared_tokens, fork.shared_tokens);
}

void ReferenceModel::TruncateSequence(uint64_t id, int32_t length) {
  ReferenceSequence& sequence = *FindSequence(id);
  sequence.RewindTo(length);
  sequence.TruncatePrompt(length);
  sequence.failed = false;
}

void ReferenceModel::SetWindow(uint64_t id, Window window) {
  ReferenceSequence& sequence = *FindSequence(id);
  sequence.window = window;
  sequence.window.sink_tokens = std::max(window.sink_tokens, sequence.shared_tokens);
  sequence.dropped_token_count = sequence.CountDroppedTokens(sequence.length);
}

void ReferenceModel::ReleaseSequence(uint64_t id) {
  ReferenceSequence& sequence = *active_sequences_.extract(id).mapped();
  sequence.RewindTo(sequence.length);
  sequence.released = true;
}

void ReferenceModel::ReleaseClientSequences(ClientId client) {
  for (const auto& [id, sequence] : auto(active_sequences_)) {
    if (ToClientId(id) == client) ReleaseSequence(id);
  }
}

void ReferenceModel::MarkClientRemoved(ClientId client) {
  for (auto& [id, step] : steps_) step.is_client_removed |= step.client == client;
  failures_.erase(client);
}

void ReferenceModel::DropScopes(const std::optional<std::string>& scope) {
  const auto is_dropped = [&](const std::string& name) { return !scope || name == *scope; };
  for (ReferenceSequence& sequence : all_sequences_) {
    sequence.indexable &= !is_dropped(sequence.scope);
  }
  std::erase_if(finalized_prefixes_, [&](const auto& entry) { return is_dropped(entry.second); });
}

void ReferenceModel::AddStep(const std::vector<BatchEntry>& batch, int32_t worker_group,
                             const Plan& plan, std::mt19937_64& random) {
  last_step_ = plan.step;
  ReferenceStep& step = steps_[plan.step];
  step = {.client = ToClientId(batch[0].id), .worker_group = worker_group, .plan = plan};
  for (const BatchEntry& entry : batch) ExtendSequence(entry, step, random);
}

void ReferenceModel::ExtendSequence(const BatchEntry& entry, ReferenceStep& step,
                                    std::mt19937_64& random) {
  const Plan& plan = step.plan;
  ReferenceSequence& sequence = *FindSequence(entry.id);
  const int32_t begin = sequence.reserved();
  const int32_t count = sequence.GetTokenCount(entry);
  const int32_t dropped_token_count = sequence.CountDroppedTokens(begin);
  const size_t index = step.members.size();
  ASSERT_EQ(std::tuple(plan.sequences[index], plan.query_lengths[index], plan.lengths[index]),
            std::tuple(ToSequenceId(entry.id), count, begin + count));
  step.members.push_back({sequence.serial_number, begin});
  sequence.undo_records.push_back(
      {plan.step, begin, dropped_token_count, std::exchange(sequence.first_unmoved_row, {})});
  sequence.unfinished_steps.insert(plan.step);
  sequence.worker_group = WorkerGroupId(step.worker_group);
  const size_t step_token_count = plan.groups[0].slots.size();
  step.expected_values.resize(options_.groups.size() * step_token_count);
  for (int32_t i = 0; i < count; ++i) {
    const auto parent = entry.parents.empty() ? std::nullopt : std::optional(entry.parents[i]);
    sequence.AppendRow(random() % 2, parent, dropped_token_count);
    const ReferenceRow& row = sequence.rows.back();
    const size_t token_index = step.token_ids.size();
    for (int32_t axis = 0; axis < options_.position_axes; ++axis) {
      const size_t offset = axis * step_token_count + token_index;
      ASSERT_EQ(plan.positions[offset], row.position[axis]);
      if (options_.table_rows.size() < 2) continue;
      ASSERT_EQ(plan.rope_rows[offset], row.position[axis] + sequence.rope_offset);
      ASSERT_EQ(plan.rope_offsets[index], sequence.rope_offset);
    }
    step.token_ids.push_back(row.token);
    step.inputs.push_back(row.input);
    for (size_t group = 0; group < options_.groups.size(); ++group) {
      step.expected_values[group * step_token_count + token_index] = row.values[group];
    }
  }
}

void ReferenceModel::CommitStep(StepId id, const std::vector<bool>& has_token_ids) {
  ReferenceStep& step = steps_.at(id);
  step.is_committed = true;
  for (size_t i = 0; i < step.members.size(); ++i) {
    ReferenceSequence* sequence = FindDependentSequence(id, step.members[i]);
    if (sequence == nullptr) continue;
    const int32_t end = sequence->length + step.plan.query_lengths[i];
    // The cache records the id of a tree node only if it has the ids of all earlier nodes.
    for (int32_t row = sequence->length; row < end; ++row) {
      sequence->rows[row].has_known_id |=
          has_token_ids[i] &&
          (row <= sequence->tree_base() || sequence->rows[row - 1].has_known_id);
    }
    sequence->length = end;
    sequence->max_length_reached = std::max(sequence->max_length_reached, end);
    sequence->dropped_token_count = sequence->CountDroppedTokens(end);
  }
}

void ReferenceModel::MarkCancelled(StepId id, absl::StatusCode code) {
  steps_.at(id).cancel_code = code;
  if (!steps_.at(id).is_finished) cancelled_steps_.insert(id);
}

void ReferenceModel::CancelStep(StepId first_step, bool is_failure) {
  std::set<StepId> steps_to_cancel = {first_step};
  for (const StepId id : steps_to_cancel) {
    for (ReferenceSequence& sequence : all_sequences_) {
      for (auto undo = FindUndoRecord(sequence, id); undo != sequence.undo_records.end(); ++undo) {
        steps_to_cancel.insert(undo->step);
      }
    }
  }
  for (const StepId id : steps_to_cancel) {
    MarkCancelled(id, absl::StatusCode::kAborted);
    const ReferenceStep& step = steps_.at(id);
    if (is_failure && !step.is_client_removed) failures_[step.client].push_back(id);
    for (ReferenceSequence& sequence : all_sequences_) {
      const auto undo = FindUndoRecord(sequence, id);
      if (undo == sequence.undo_records.end()) continue;
      sequence.dropped_token_count =
          std::min(sequence.dropped_token_count, undo->dropped_token_count);
      sequence.RewindTo(is_failure ? std::min(undo->begin, sequence.tree_base()) : undo->begin);
      sequence.dropped_token_count = sequence.CountDroppedTokens(sequence.length);
      sequence.failed |= is_failure;
    }
  }
}

void ReferenceModel::FinishStep(StepId id) {
  steps_.at(id).is_finished = true;
  for (ReferenceSequence& sequence : all_sequences_) sequence.unfinished_steps.erase(id);
}

void ReferenceModel::FinalizeCompletedSteps() {
  std::set<StepId> referenced_steps;
  for (ReferenceSequence& sequence : all_sequences_) {
    // A step is final only after all earlier steps of the sequence have finished, including those
    // that its rows no longer depend on.
    while (!sequence.undo_records.empty()) {
      const StepId id = sequence.undo_records[0].step;
      if (!steps_.at(id).is_committed) break;
      if (!sequence.unfinished_steps.empty() && *sequence.unfinished_steps.begin() <= id) break;
      sequence.undo_records.erase(sequence.undo_records.begin());
    }
    for (const auto& undo : sequence.undo_records) referenced_steps.insert(undo.step);
    for (const uint64_t prefix : sequence.HashFinalizedPrefixes()) {
      finalized_prefixes_.try_emplace(prefix, sequence.scope);
    }
  }
  all_sequences_.remove_if([](const ReferenceSequence& sequence) {
    return sequence.released && sequence.undo_records.empty();
  });
  for (auto& [id, step] : steps_) {
    if (step.is_committed || step.cancel_code || referenced_steps.contains(id)) continue;
    MarkCancelled(id, absl::StatusCode::kOk);
  }
  // The last three steps are retained, so that tests can commit or abort them a second time.
  std::erase_if(steps_, [&](const auto& entry) {
    const auto& [id, step] = entry;
    return step.has_run && step.is_finished && !referenced_steps.contains(id) &&
           std::to_underlying(id) + 2 < std::to_underlying(last_step_);
  });
}

std::map<ClientId, std::vector<StepId>> ReferenceModel::TakeFailures() {
  std::map<ClientId, std::vector<StepId>> failures;
  for (auto& [client, steps] : failures_) failures[client] = std::exchange(steps, {});
  return failures;
}

}  // namespace kvkeep
