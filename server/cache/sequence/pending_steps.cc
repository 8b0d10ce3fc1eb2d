#include "server/cache/sequence/pending_steps.h"

#include <algorithm>
#include <optional>

#include "kernels/base/status_macros.h"

namespace kvkeep {

void RowMoves::SerializeState(Archive& archive) {
  archive.SerializeInt(begin);
  archive.SerializeArray(source_rows);
}

void PendingSteps::InheritSteps(const PendingSteps& parent_steps, Sequence& fork,
                                SequenceId fork_id) {
  for (const PendingStep& inherited : parent_steps) {
    StepRecord& step = *inherited.step;
    // Reuses the member entry of an earlier fork that has detached from the step.
    if (std::ssize(step.members) > step.batch_size && step.members.back().sequence == nullptr) {
      step.members.pop_back();
    }
    PendingStep& pending = AddStep(step, static_cast<int32_t>(step.members.size()), inherited.begin,
                                   /*dropped_token_count=*/0);
    if (inherited.replaced_pages) {
      pending.replaced_pages = std::make_unique<ReplacedPages>(*inherited.replaced_pages);
    }
    step.members.push_back({.sequence = &fork, .id = fork_id, .is_live = inherited.is_live()});
    ++step.attached_member_count;
  }
}

const PendingStep& PendingSteps::GetStep(const StepRecord& step) const {
  return *std::ranges::find(steps_, &step, &PendingStep::step);
}

const PendingStep* PendingSteps::FindFirstUnfinishedStep() const {
  for (const PendingStep& pending : steps_) {
    if (!pending.step->is_finished) return &pending;
  }
  return nullptr;
}

void PendingSteps::LimitRollbackLength(int32_t length) {
  for (PendingStep& pending : steps_) pending.begin = std::min(pending.begin, length);
}

void PendingSteps::RemoveCompletedSteps(SequenceContext& context, int32_t& last_step_begin) {
  size_t retained_count = 0;
  for (PendingStep& pending : steps_) {
    StepRecord& step = *pending.step;
    StepRecord::Member& member = pending.member();
    // A live step is also retained while an earlier step is retained, because the earlier step can
    // still fail.
    if (!step.is_finished || (member.is_live && (retained_count > 0 || !step.is_committed))) {
      if (&pending != &steps_[retained_count]) steps_[retained_count] = std::move(pending);
      ++retained_count;
      continue;
    }
    if (member.is_live) last_step_begin = pending.begin;
    if (pending.replaced_pages) {
      context.allocator.ReleaseRefsInReverse(pending.replaced_pages->pages);
    }
    member.is_live = false;
    member.sequence = nullptr;
    if (--step.attached_member_count == 0) context.unreferenced_steps.push_back(&step);
  }
  while (steps_.size() > retained_count) steps_.pop_back();
}

void PendingSteps::RetirePages(std::vector<PageId> pages, RetiredPages& retired_pages,
                               PageAllocator& allocator) const {
  if (steps_.empty()) return allocator.ReleaseRefsInReverse(pages);
  retired_pages.AddPages(steps_.back().step->id, std::move(pages));
}

void PendingSteps::ReleaseRetiredPages(RetiredPages& retired_pages,
                                       PageAllocator& allocator) const {
  std::optional<StepId> first_unfinished_step;
  std::optional<StepId> first_active_step;
  for (const PendingStep& pending : steps_) {
    if (pending.step->is_finished) continue;
    if (!first_unfinished_step) first_unfinished_step = pending.step->id;
    if (pending.step->is_cancelled) continue;
    first_active_step = pending.step->id;
    break;
  }
  retired_pages.ReleaseUnusedPages(first_unfinished_step, first_active_step, allocator);
}

absl::Status PendingSteps::CheckInvariants(const Sequence* owner, const SequenceState& state,
                                           bool is_released, const Window& window) const {
  int32_t uncommitted_end = state.length;
  int32_t previous_begin = 0;
  StepId previous_step = {};
  for (const PendingStep& pending : steps_) {
    const StepRecord& step = *pending.step;
    const StepRecord::Member& member = pending.member();
    bool is_valid = member.sequence == owner && std::exchange(previous_step, step.id) < step.id;
    if (!member.is_live) {
      is_valid &= !step.is_finished && !pending.replaced_pages;
    } else {
      const int32_t max_dropped_tokens =
          window.tokens == 0 ? 0 : std::max(0, pending.begin - window.sink_tokens);
      is_valid &= !step.is_cancelled &&
                  std::exchange(previous_begin, pending.begin) <= pending.begin &&
                  pending.dropped_token_count <= max_dropped_tokens;
      if (step.is_committed) {
        is_valid &= pending.begin < state.length;
      } else {
        is_valid &=
            !is_released && member.token_count > 0 && pending.begin == member.begin &&
            std::exchange(uncommitted_end, member.begin + member.token_count) == member.begin;
      }
    }
    if (!is_valid) {
      return Internal("pending step %d (begin=%d) is inconsistent with its step record",
                      std::to_underlying(step.id), pending.begin);
    }
  }
  if (state.reserved != uncommitted_end) {
    return Internal("the reserved length is %d, but the pending steps end at %d", state.reserved,
                    uncommitted_end);
  }
  return absl::OkStatus();
}

void PendingSteps::SerializeState(Archive& archive, Sequence* owner, StepFinder find_step) {
  archive.SerializeElements(steps_, [&](PendingStep& pending) {
    StepId step_id = archive.is_loading() ? StepId{} : pending.step->id;
    bool has_replaced_pages = pending.replaced_pages != nullptr;
    archive.SerializeRaw(step_id);
    archive.SerializeInt(pending.member_index);
    archive.SerializeInt(pending.begin);
    archive.SerializeInt(pending.dropped_token_count);
    archive.SerializeBools(has_replaced_pages);
    if (archive.is_loading()) {
      pending.step = find_step(step_id);
      const bool is_attachable = pending.step != nullptr &&
                                 pending.member_index < std::ssize(pending.step->members) &&
                                 pending.member().sequence == nullptr;
      if (!archive.CheckCondition(is_attachable, "step %d has no unattached member at index %d",
                                  std::to_underlying(step_id), pending.member_index)) {
        return;
      }
      pending.member().sequence = owner;
      ++pending.step->attached_member_count;
      if (has_replaced_pages) pending.replaced_pages = std::make_unique<ReplacedPages>();
    }
    if (!has_replaced_pages) return;
    archive.SerializeInt(pending.replaced_pages->first_page_index);
    archive.SerializeInt(pending.replaced_pages->page_count);
    archive.SerializePages(pending.replaced_pages->pages);
    pending.replaced_pages->row_moves.SerializeState(archive);
  });
}

}  // namespace kvkeep
