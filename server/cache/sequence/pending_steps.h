// The steps that one sequence depends on, with the data needed to roll each of them back.
#pragma once

#include <cstdint>
#include <memory>
#include <ranges>
#include <utility>
#include <vector>

#include "absl/container/inlined_vector.h"
#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "absl/types/span.h"
#include "server/cache/pages/retired_pages.h"
#include "server/cache/sequence/sequence_context.h"
#include "server/cache/sequence/step_record.h"

namespace kvkeep {

// The rows of an accepted tree path that have not been compacted yet. Token `begin + i` is stored
// in row `source_rows[i]`, and the sequence's next step moves it to row `begin + i`.
struct RowMoves {
  bool empty() const { return source_rows.empty(); }
  void SerializeState(Archive& archive);

  int32_t begin = 0;
  std::vector<int32_t> source_rows;
};

// The trailing pages of a sequence's tables that a step replaced with new pages (copy-on-write).
// Owns one reference to each page.
struct ReplacedPages {
  absl::Span<const PageId> GetGroupPages(int32_t group) const {
    return absl::MakeConstSpan(pages).subspan(static_cast<size_t>(group) * page_count, page_count);
  }

  int32_t first_page_index = 0;
  int32_t page_count = 0;     // The number of replaced pages in each layer group.
  std::vector<PageId> pages;  // [groups, page_count]
  RowMoves row_moves;         // The moves that the step performs.
};

// A step of the sequence, or of a sequence that it was forked from.
struct PendingStep {
  StepRecord::Member& member() const { return step->members[member_index]; }
  bool is_live() const { return member().is_live; }

  StepRecord* step = nullptr;
  int32_t member_index = 0;
  // The sequence's length and its number of dropped tokens before the step.
  int32_t begin = 0;
  int32_t dropped_token_count = 0;
  std::unique_ptr<ReplacedPages> replaced_pages;  // Null if the step only appended pages.
};

// A list of PendingStep in increasing order of step id. It keeps the member flags and counters of
// each StepRecord consistent with the list.
class PendingSteps {
 public:
  using StepFinder = absl::FunctionRef<StepRecord*(StepId)>;

  bool empty() const { return steps_.empty(); }
  size_t size() const { return steps_.size(); }
  auto begin() const { return steps_.begin(); }
  auto end() const { return steps_.end(); }

  // Appends `step`, in which the sequence is the member at `member_index`.
  PendingStep& AddStep(StepRecord& step, int32_t member_index, int32_t begin,
                       int32_t dropped_token_count) {
    PendingStep& pending = steps_.emplace_back();
    pending.step = &step;
    pending.member_index = member_index;
    pending.begin = begin;
    pending.dropped_token_count = dropped_token_count;
    return pending;
  }
  // Attaches `fork`, which owns this list, to each step of `parent_steps`. Copies the lists of
  // replaced pages but adds no page references.
  void InheritSteps(const PendingSteps& parent_steps, Sequence& fork, SequenceId fork_id);

  // REQUIRES: `step` is in the list.
  const PendingStep& GetStep(const StepRecord& step) const;
  // The Find methods return null if no step matches.
  const PendingStep* FindFirstLiveStep() const {
    for (const PendingStep& pending : steps_) {
      if (pending.is_live()) return &pending;
    }
    return nullptr;
  }
  const PendingStep* FindFirstUnfinishedStep() const;

  // Makes the rollback of any step rewind the sequence to at most `length`.
  void LimitRollbackLength(int32_t length);
  // Marks the steps that begin at or after `length` as not live, from newest to oldest. Passes each
  // step's replaced pages, and their references, to `restore_pages`.
  template <typename Function>
  void DiscardStepsFrom(int32_t length, Function restore_pages) {
    for (PendingStep& pending : std::views::reverse(steps_)) {
      if (!pending.is_live() || pending.begin < length) continue;
      pending.member().is_live = false;
      if (pending.member_index < pending.step->batch_size) --pending.step->live_member_count;
      if (const auto replaced = std::move(pending.replaced_pages)) restore_pages(*replaced);
    }
  }
  // Detaches the sequence from each step that can no longer affect it, and releases the pages that
  // the step replaced. Sets `last_step_begin` to the `begin` of the last live step that it removes.
  void RemoveCompletedSteps(SequenceContext& context, int32_t& last_step_begin);

  // Releases one reference to each of `pages`, or transfers the references to `retired_pages` if a
  // step in the list may access the pages.
  void RetirePages(std::vector<PageId> pages, RetiredPages& retired_pages,
                   PageAllocator& allocator) const;
  // Releases or quarantines `retired_pages` according to the current state of the steps.
  void ReleaseRetiredPages(RetiredPages& retired_pages, PageAllocator& allocator) const;

  // Checks the steps against the other state of `owner`, the sequence that owns this list.
  absl::Status CheckInvariants(const Sequence* owner, const SequenceState& state, bool is_released,
                               const Window& window) const;
  // Loading attaches `owner` to the steps, which must be loaded already, and adds no references.
  void SerializeState(Archive& archive, Sequence* owner, StepFinder find_step);

 private:
  absl::InlinedVector<PendingStep, 2> steps_;
};

}  // namespace kvkeep
