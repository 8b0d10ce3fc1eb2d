#include "server/cache/step/step_planner.h"

#include <algorithm>
#include <utility>

#include "kernels/base/page_shortfall.h"
#include "kernels/base/status_macros.h"
#include "server/cache/step/plan_builder.h"

namespace kvkeep {
namespace {

// Checks that `sequence` can join a step of `worker_group`.
absl::Status ValidateSequenceState(const Sequence& sequence, WorkerGroupId worker_group) {
  if (sequence.is_failed()) {
    return FailedPrecondition("a previous step failed; truncate the sequence to %d tokens or fewer",
                              sequence.length());
  }
  if (sequence.pending_steps().size() >= kMaxSequenceSteps) {
    return ResourceExhausted("the sequence has reached the limit of %d steps in flight",
                             kMaxSequenceSteps);
  }
  if (worker_group == sequence.worker_group()) return absl::OkStatus();
  const PendingStep* unfinished = sequence.pending_steps().FindFirstUnfinishedStep();
  if (unfinished == nullptr) return absl::OkStatus();
  return FailedPrecondition(
      "the sequence must use the same workers as step %d until that step finishes",
      std::to_underlying(unfinished->step->id));
}

}  // namespace

absl::Status StepPlanner::ValidateRequest(const ClientRecord* client, const StepRequest& request) {
  KVKEEP_RETURN_IF_ERROR(ResolveSequences(client, request));
  const Sequence& first = *allocations_[0].sequence;
  ++request_count_;
  token_count_ = page_count_ = 0;
  for (SequenceAllocation& allocation : allocations_) {
    Sequence& sequence = *allocation.sequence;
    if (!sequence.MarkVisited(request_count_)) {
      return InvalidArgument("sequence %d is in the step twice", std::to_underlying(sequence.id()));
    }
    if (sequence.rope_mode() != first.rope_mode()) {
      return InvalidArgument(
          "sequences %d and %d have different RoPE modes; all sequences of a step must have the "
          "same rope_mode",
          std::to_underlying(first.id()), std::to_underlying(sequence.id()));
    }
    if (absl::Status status = ComputeAllocation(request, allocation); !status.ok()) {
      return AddSequenceContext(sequence.id(), status);
    }
    token_count_ += allocation.token_count;
    page_count_ += allocation.page_count();
  }
  if (token_count_ > request.max_step_tokens) {
    return OutOfRange("the step has %d tokens, but its workers accept at most %d", token_count_,
                      request.max_step_tokens);
  }
  page_count_ *= std::ssize(context_.options.groups);
  return CheckPagesAvailable(page_count_, context_.allocator.available_page_count());
}

void StepPlanner::ReserveBatch(const StepRequest& request, StepRecord& step, Plan& plan) {
  new_pages_.resize(page_count_);
  context_.allocator.AllocatePages(absl::MakeSpan(new_pages_));

  const auto batch_size = static_cast<int32_t>(allocations_.size());
  PlanBuilder builder(context_, batch_size, token_count_, plan);
  plan.step = step.id;
  plan.rope_mode = allocations_[0].sequence->rope_mode();
  step.members.resize(batch_size);
  const size_t group_count = context_.options.groups.size();
  const PageId* next_pages = new_pages_.data();
  for (const SequenceAllocation& allocation : allocations_) {
    const Sequence::Reservation reservation =
        allocation.sequence->ReserveRows(allocation, request.worker_group, next_pages, step);
    builder.AddSequence(allocation, reservation);
    next_pages += allocation.page_count() * group_count;
  }
  step.attached_member_count = step.live_member_count = batch_size;
}

absl::Status StepPlanner::ResolveSequences(const ClientRecord* client, const StepRequest& request) {
  const size_t batch_size = request.sequences.size();
  if (batch_size == 0 || batch_size > kMaxClientSequences) {
    return InvalidArgument("a step must have 1 to %d sequences; got %d", kMaxClientSequences,
                           batch_size);
  }
  if (!request.counts.empty() && request.counts.size() != batch_size) {
    return InvalidArgument("the step has %d sequences but %d counts", batch_size,
                           request.counts.size());
  }
  allocations_.resize(batch_size);
  for (size_t i = 0; i < batch_size; ++i) {
    const SequenceId id{request.sequences[i]};
    Sequence* sequence = client == nullptr ? nullptr : client->FindSequence(id);
    if (sequence == nullptr) return MakeSequenceNotFoundError(id);
    allocations_[i] = {.sequence = sequence,
                       .token_count = request.counts.empty() ? 1 : request.counts[i]};
  }
  for (const Extension& extension : request.extensions) {
    if (extension.index < 0 || extension.index >= std::ssize(allocations_)) {
      return InvalidArgument("an extension has index %d, but the step has %d sequences",
                             extension.index, batch_size);
    }
    if (std::exchange(allocations_[extension.index].extension, &extension) != nullptr) {
      return InvalidArgument("two extensions of the step have index %d", extension.index);
    }
  }
  return absl::OkStatus();
}

absl::Status StepPlanner::ComputeAllocation(const StepRequest& request,
                                            SequenceAllocation& allocation) const {
  const Sequence& sequence = *allocation.sequence;
  KVKEEP_RETURN_IF_ERROR(ValidateSequenceState(sequence, request.worker_group));
  if (allocation.token_count <= 0) {
    return InvalidArgument("the token count is %d; expected 1 or more", allocation.token_count);
  }
  int32_t lookahead = 0;
  if (allocation.extension != nullptr) {
    lookahead = allocation.extension->lookahead;
    if (lookahead < 0 || lookahead > kMaxLookahead) {
      return InvalidArgument("lookahead is %d; expected 0 to %d", lookahead, kMaxLookahead);
    }
    if (allocation.extension->clip_to_prompt) {
      const int32_t prompt_tokens = sequence.history().prefix().tokens;
      allocation.token_count =
          std::min(allocation.token_count, prompt_tokens - sequence.reserved_length());
      if (allocation.token_count <= 0) {
        return InvalidArgument("clip_to_prompt is set, but all %d prompt tokens are reserved",
                               prompt_tokens);
      }
    }
  }
  KVKEEP_RETURN_IF_ERROR(ValidateNewTokens(allocation));

  const int32_t row_count = sequence.reserved_length() + allocation.token_count + lookahead;
  allocation.first_page_index = sequence.FindFirstPageToAllocate();
  // Most decode steps fit in the existing pages, and the comparison then saves a division.
  const bool needs_pages =
      row_count > int64_t{allocation.first_page_index} * context_.options.page_tokens;
  allocation.end_page_index =
      needs_pages ? context_.CountPagesForRows(row_count) : allocation.first_page_index;
  for (const GroupState& group : sequence.groups()) {
    const int32_t table_size = allocation.end_page_index - group.table().dropped_page_count();
    if (table_size > request.max_table_pages) {
      return OutOfRange("the page table would have %d pages, but the workers' limit is %d",
                        table_size, request.max_table_pages);
    }
  }
  return absl::OkStatus();
}

absl::Status StepPlanner::ValidateNewTokens(const SequenceAllocation& allocation) const {
  const Sequence& sequence = *allocation.sequence;
  const TokenTree& tree = sequence.tree();
  const absl::Span<const int32_t> parents = allocation.tree_parents();
  // One past the highest position, before the shift that custom positions add.
  int64_t end_position = int64_t{sequence.reserved_length()} + allocation.token_count;
  if (end_position > kMaxSequenceTokens) {
    return OutOfRange(
        "the sequence would have %d tokens, more than its max_tokens of %d and the limit of %d",
        end_position, sequence.max_tokens(), kMaxSequenceTokens);
  }
  if (!parents.empty()) {
    if (sequence.has_window() || sequence.rope_mode() == RopeMode::kInline ||
        context_.options.mla) {
      return InvalidArgument(
          "a tree cannot be combined with a window, inline RoPE or MLA; got %d tree parents",
          parents.size());
    }
    if (std::ssize(parents) != allocation.token_count) {
      return InvalidArgument("got %d tree parents for %d tokens", parents.size(),
                             allocation.token_count);
    }
    KVKEEP_ASSIGN_OR_RETURN(const int32_t max_depth, tree.ValidateNodes(parents));
    end_position = (tree.is_open() ? tree.base_row() : sequence.reserved_length()) + max_depth + 1;
  } else if (tree.is_open()) {
    return FailedPrecondition(
        "the sequence has an open tree of %d nodes; pass tree parents, or accept a path",
        tree.size());
  }
  if (sequence.window().relative_positions) {
    end_position -= sequence.CountDroppedTokens(sequence.reserved_length());
  }
  if (end_position > sequence.max_tokens()) {
    return OutOfRange("the sequence would have %d tokens, more than its max_tokens of %d",
                      end_position, sequence.max_tokens());
  }
  const TokenHistory& history = sequence.history();
  if (sequence.has_custom_positions() &&
      (!parents.empty() || end_position > history.prefix().tokens)) {
    end_position +=
        parents.empty() ? history.prefix().position_shift : sequence.ComputeTreePositionShift();
    if (end_position > history.prompt().rope_rows) {
      return OutOfRange("position %d is outside the RoPE table's %d rows", end_position - 1,
                        history.prompt().rope_rows);
    }
  }
  return absl::OkStatus();
}

}  // namespace kvkeep
