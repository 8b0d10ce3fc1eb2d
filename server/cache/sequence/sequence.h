// One sequence: its lengths, token ids, page tables and pending steps.
#pragma once

#include <algorithm>
#include <cstdint>
#include <optional>
#include <utility>
#include <vector>

#include "absl/container/inlined_vector.h"
#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "server/cache/base/limits.h"
#include "server/cache/base/requests.h"
#include "server/cache/index/token_history.h"
#include "server/cache/pages/prefix_match.h"
#include "server/cache/pages/retired_pages.h"
#include "server/cache/sequence/group_state.h"
#include "server/cache/sequence/pending_steps.h"
#include "server/cache/sequence/sequence_context.h"
#include "server/cache/sequence/token_tree.h"

namespace kvkeep {

// The rows and pages that one sequence requires in a step.
struct SequenceAllocation {
  int32_t page_count() const { return end_page_index - first_page_index; }
  absl::Span<const int32_t> tree_parents() const {
    return extension == nullptr ? absl::Span<const int32_t>() : extension->parents;
  }

  Sequence* sequence = nullptr;
  const Extension* extension = nullptr;  // Null if the request has none for the sequence.
  int32_t token_count = 0;
  // The page index range for which every layer group gets new pages. The new pages replace any
  // existing pages in the range.
  int32_t first_page_index = 0;
  int32_t end_page_index = 0;
};

// A sequence has three lengths, each at most the next:
// - Rows below the *finalized* length cannot be rolled back. No other rows are indexed or dropped.
// - Rows below length() are committed, but the failure of their step rolls them back.
// - Rows below reserved_length() have slots.
//
// A step never overwrites rows that a rollback would need: it either appends to pages that only
// this sequence references, or replaces the trailing pages of the tables with copies.
//
// The caller must call FinalizeCompletedSteps after a change to a pending step, and after any
// mutation other than ReserveRows and CommitRows. A method that returns an error changes nothing.
class Sequence {
 public:
  // Adds references to the pages of `match`. `index` is the sequence's entry in Plan::tables.
  Sequence(SequenceContext& context, int32_t index, SequenceId id, Prompt prompt,
           PrefixMatch match);
  // Creates a fork of `parent`. `length` must be a result of parent.ValidateFork.
  Sequence(Sequence& parent, int32_t index, SequenceId id, int32_t length);

  int32_t index() const { return index_; }
  SequenceId id() const { return id_; }
  int32_t length() const { return length_; }
  int32_t reserved_length() const { return reserved_length_; }
  int32_t max_tokens() const { return max_tokens_; }
  SequenceState state() const { return {length_, reserved_length_, cached_tokens_, is_failed_}; }
  const Prompt& prompt() const { return history_.shared_prompt(); }
  ScopeTag scope() const { return history_.prompt().scope; }
  RopeMode rope_mode() const { return rope_mode_; }
  WorkerGroupId worker_group() const { return worker_group_; }
  const Window& window() const { return window_; }
  bool has_window() const { return window_.tokens != 0; }
  bool has_custom_positions() const { return has_custom_positions_; }
  bool is_failed() const { return is_failed_; }
  bool is_released() const { return is_released_; }
  // Whether the sequence is released and owns no page references any more.
  bool is_destroyable() const { return is_released_ && pending_steps_.empty(); }
  const TokenHistory& history() const { return history_; }
  const TokenTree& tree() const { return tree_; }
  const RowMoves& row_moves() const { return row_moves_; }
  const PendingSteps& pending_steps() const { return pending_steps_; }
  absl::Span<const GroupState> groups() const { return groups_; }
  absl::Span<GroupState> groups() { return absl::MakeSpan(groups_); }

  // Returns how many tokens after the sink have left the sequence's window at `length`.
  int32_t CountDroppedTokens(int32_t length) const {
    return has_window() ? std::max(dropped_token_count_, length - window_.tokens) : 0;
  }
  // Returns whether the sequence began with a prefix hit, or shares indexed pages through a fork.
  bool HasIndexedPrefix() const {
    return cached_tokens_ > 0 ||
           (is_indexable_ && indexed_page_count_ > 0 && forked_page_count_ > 0);
  }
  // Returns position minus row index for a root of the open tree, or of a tree that starts next.
  int32_t ComputeTreePositionShift() const;

  // Returns the length of a fork at `length`, which defaults to the committed length.
  absl::StatusOr<int32_t> ValidateFork(std::optional<int32_t> length) const;
  // The methods from TruncateSequence to ComputeFingerprint implement the Cache methods of the same
  // names.
  absl::Status TruncateSequence(int32_t length);
  absl::Status AcceptTreePath(int32_t leaf, absl::Span<const uint32_t> token_ids);
  absl::Status SetWindow(Window window);
  void ReleaseSequence(bool preempt);
  void ReindexSequence();
  absl::StatusOr<PageKey> ComputeFingerprint(int32_t length) const;
  // Prevents all further pages of the sequence, and of later forks, from being indexed.
  void DisableIndexing() { is_indexable_ = false; }

  // Returns false if the previous call had the same `visit_id`, which indicates that a batch lists
  // the sequence twice.
  bool MarkVisited(uint64_t visit_id) { return std::exchange(visit_id_, visit_id) != visit_id; }
  // Returns the first page index for which the next step needs a new page. The index is within the
  // page tables if the step must copy rows, either because a page is shared or to compact a tree
  // path.
  int32_t FindFirstPageToAllocate() const;
  // The result of ReserveRows, from which PlanBuilder derives the sequence's part of the plan.
  struct Reservation {
    const PendingStep& pending;
    bool has_stale_rows = false;  // Existing pages may contain nonzero rows after the new ones.
  };
  // Adds the sequence to the batch of `step`, and takes ownership of `new_pages`, whose shape is
  // [groups, allocation.page_count()].
  Reservation ReserveRows(const SequenceAllocation& allocation, WorkerGroupId worker_group,
                          const PageId* new_pages, StepRecord& step);
  // `token_ids` has the ids of all rows of `member`, of its rows beyond the prompt, or of none.
  absl::Status ValidateCommit(const StepRecord::Member& member,
                              absl::Span<const uint32_t> token_ids) const;
  void CommitRows(const StepRecord::Member& member, absl::Span<const uint32_t> token_ids);
  // Rewinds to the state before `step`, in which the sequence must be live.
  void RollBackStep(const StepRecord& step, bool is_failure);
  // Detaches from completed steps, indexes the pages that became final, and releases the pages
  // that are no longer needed.
  void FinalizeCompletedSteps();

  int64_t CountPages() const;
  // Returns the host memory of the sequence, excluding its prompt.
  int64_t CountBytes() const;
  // Adds the sequence's page references to `refs`.
  void CountRefs(PageArray<PageRefCounts>& refs) const;
  // Returns the first violated invariant. CheckInvariants also validates loaded snapshots, so it
  // must check every assumption of the other methods.
  absl::Status CheckInvariants() const;
  // Serializes all state except the constructor's arguments. Loading adds no page references.
  void SerializeState(Archive& archive, PendingSteps::StepFinder find_step);

 private:
  int32_t page_tokens() const { return context_.options.page_tokens; }
  void SetLength(int32_t length) {
    if (!is_released_) context_.sequence_tokens += length - length_;
    length_ = length;
  }
  void RetirePages(std::vector<PageId> pages) {
    pending_steps_.RetirePages(std::move(pages), retired_pages_, context_.allocator);
  }
  // Visits the pages in the page tables, and the pages that pending steps replaced.
  template <typename Visitor>
  void ForEachPage(Visitor visit) const {
    for (const GroupState& group : groups_) std::ranges::for_each(group.table().pages(), visit);
    for (const PendingStep& pending : pending_steps_) {
      if (pending.replaced_pages) std::ranges::for_each(pending.replaced_pages->pages, visit);
    }
  }

  absl::Status CheckNoUncommittedStep(const char* operation) const;
  // Returns an error unless the sequence has all rows that it needs to continue from `length`.
  absl::Status ValidateRewind(int32_t length) const;
  // Discards the rows from `length` on, and returns the pages that it removed from the tables.
  [[nodiscard]] std::vector<PageId> RewindTo(int32_t length);
  void ApplyWindow(Window window);
  void InstallPages(const SequenceAllocation& allocation, const PageId* new_pages,
                    PendingStep& pending);
  int32_t CountPromptRows(const StepRecord::Member& member) const;
  void HashAndPrefetchPages();

  int32_t ComputeFinalizedLength() const;
  // Returns the first token after the sink that `group` needs to continue from `length` or later.
  int32_t GetFirstRetainedToken(const GroupState& group, int32_t length) const;
  void IndexPages(int32_t begin, int32_t end);
  void DropPagesOutsideWindows(int32_t finalized_length);
  void ReleaseAllPages();
  absl::Status CheckTableInvariants() const;

  // For cache locality, the members that a decode step reads come first, up to `history_`.
  SequenceContext& context_;
  SequenceId id_;
  int32_t index_;
  int32_t length_ = 0;
  int32_t reserved_length_ = 0;
  int32_t max_tokens_;
  uint64_t visit_id_ = 0;
  WorkerGroupId worker_group_ = {};
  RopeMode rope_mode_;
  bool is_failed_ = false;
  bool is_released_ = false;
  bool is_preempted_ = false;
  bool is_indexable_ = true;
  bool has_custom_positions_;
  bool is_tail_zeroed_ = true;  // All rows from `reserved_length_` on are zero.
  // True if no fork has shared the partial last page since the last step. A read may reference that
  // page, but only for rows that an append does not modify.
  bool owns_last_page_ = false;
  Window window_;
  int32_t dropped_token_count_ = 0;  // The tokens directly after the sink that left `window_`.
  // The index of the first row that was computed under `window_`. Token ids alone do not determine
  // the contents of that row or of later rows.
  int32_t max_indexable_length_ = kMaxSequenceTokens;
  int32_t indexed_page_count_ = 0;  // The leading page indices that IndexPages has processed.
  int32_t last_step_begin_ = 0;     // The first row of the last finalized step.
  PendingSteps pending_steps_;
  absl::InlinedVector<GroupState, 1> groups_;
  RowMoves row_moves_;
  RetiredPages retired_pages_;
  TokenTree tree_;
  TokenHistory history_;
  int32_t cached_tokens_ = 0;
  int32_t forked_page_count_ = 0;  // The leading full pages shared with a parent or a child.
  int32_t branch_page_count_ = 0;  // The result of ResumeWindows::FindBranchLength.
};

}  // namespace kvkeep
