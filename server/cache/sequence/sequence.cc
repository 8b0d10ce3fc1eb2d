#include "server/cache/sequence/sequence.h"

#include <memory>
#include <ranges>
#include <tuple>

#include "kernels/base/status_macros.h"
#include "server/cache/base/windows.h"
#include "server/cache/sequence/resume_windows.h"

namespace kvkeep {

Sequence::Sequence(SequenceContext& context, int32_t index, SequenceId id, Prompt prompt,
                   PrefixMatch match)
    : context_(context),
      id_(id),
      index_(index),
      max_tokens_(prompt.content().max_tokens),
      rope_mode_(prompt.content().rope_mode),
      has_custom_positions_(!prompt.content().positions.empty()),
      indexed_page_count_(match.page_count),
      history_(std::move(prompt), page_tokens()) {
  reserved_length_ = last_step_begin_ = cached_tokens_ = match.page_count * page_tokens();
  SetLength(reserved_length_);
  for (std::vector<PageId>& pages : match.group_pages) {
    context_.allocator.AddHitRefs(pages);
    const auto dropped_page_count = static_cast<int32_t>(match.page_count - pages.size());
    groups_.emplace_back(static_cast<int32_t>(groups_.size()),
                         PageTable(std::move(pages), dropped_page_count));
  }
  ApplyWindow(history_.prompt().window);
  context_.allocator.NotifyPageTokens(history_, 0, match.page_count);
  if (context_.marks_obsolete_pages) {
    branch_page_count_ = ResumeWindows(context_, history_).FindBranchLength(match.page_count);
  }
}

Sequence::Sequence(Sequence& parent, int32_t index, SequenceId id, int32_t length)
    : context_(parent.context_),
      id_(id),
      index_(index),
      reserved_length_(parent.reserved_length_),
      max_tokens_(parent.max_tokens_),
      worker_group_(parent.worker_group_),
      rope_mode_(parent.rope_mode_),
      is_indexable_(parent.is_indexable_),
      has_custom_positions_(parent.has_custom_positions_),
      indexed_page_count_(parent.indexed_page_count_),
      last_step_begin_(parent.last_step_begin_),
      groups_(parent.groups_),
      row_moves_(parent.row_moves_),
      history_(parent.history_),
      forked_page_count_(length / page_tokens()),
      branch_page_count_(std::min(parent.branch_page_count_, forked_page_count_)) {
  parent.owns_last_page_ = false;
  parent.forked_page_count_ = std::max(parent.forked_page_count_, forked_page_count_);
  pending_steps_.InheritSteps(parent.pending_steps_, *this, id);
  // The fork has no page references yet, so the removed pages need no release.
  std::ignore = RewindTo(length);
  SetLength(length);
  history_.TruncatePrompt(length);
  for (GroupState& group : groups_) group.table().InvalidateWorkerCopy();
  ApplyWindow({});
  ForEachPage([&](PageId page) { context_.allocator.AddRef(page); });
}

// A tree that starts within the prompt truncates the prompt at its base row.
int32_t Sequence::ComputeTreePositionShift() const {
  const int32_t base_row = tree_.is_open() ? tree_.base_row() : reserved_length_;
  if (base_row >= history_.prefix().tokens) return history_.prefix().position_shift;
  return history_.prompt().ComputePrefix(base_row).position_shift;
}

absl::StatusOr<int32_t> Sequence::ValidateFork(std::optional<int32_t> length) const {
  if (tree_.is_open()) {
    return FailedPrecondition("cannot fork with an open tree of %d nodes; accept a path first",
                              tree_.size());
  }
  if (!length && reserved_length_ != length_) {
    return FailedPrecondition(
        "cannot fork with an uncommitted step; commit it first, or fork at a length of %d or less",
        length_);
  }
  if (!length && is_failed_) {
    return FailedPrecondition(
        "cannot fork after a step failed; truncate first, or fork at a length of %d or less",
        length_);
  }
  const int32_t fork_length = length.value_or(length_);
  KVKEEP_RETURN_IF_ERROR(ValidateRewind(fork_length));
  if (has_window() && fork_length > window_.sink_tokens) {
    return FailedPrecondition(
        "cannot fork at length %d: a sequence with a window forks only within its sink of %d "
        "tokens",
        fork_length, window_.sink_tokens);
  }
  return fork_length;
}

absl::Status Sequence::TruncateSequence(int32_t length) {
  KVKEEP_RETURN_IF_ERROR(CheckNoUncommittedStep("truncating"));
  KVKEEP_RETURN_IF_ERROR(ValidateRewind(length));
  if (tree_.is_open() && length > tree_.base_row()) {
    return FailedPrecondition(
        "length %d is within an open tree; accept a path, or truncate to %d or less", length,
        tree_.base_row());
  }
  RetirePages(RewindTo(length));
  history_.TruncatePrompt(length);
  is_failed_ = false;
  return absl::OkStatus();
}

absl::Status Sequence::AcceptTreePath(int32_t leaf, absl::Span<const uint32_t> token_ids) {
  if (!tree_.is_open()) {
    return FailedPrecondition("cannot accept leaf %d: the sequence has no open tree%s", leaf,
                              is_failed_ ? ", since a step failed" : "");
  }
  KVKEEP_RETURN_IF_ERROR(CheckNoUncommittedStep("accepting a path"));
  KVKEEP_ASSIGN_OR_RETURN(const TokenTree::Path path, tree_.GetPathToLeaf(leaf, token_ids));
  const int32_t base_row = tree_.base_row();
  const auto path_length = static_cast<int32_t>(path.nodes.size());
  // The accepted path can include nodes from every step of the tree, so the failure of any of those
  // steps rolls back the whole path.
  pending_steps_.LimitRollbackLength(base_row);
  for (int32_t i = 0; i < path_length; ++i) {
    if (path.nodes[i] == i) continue;
    if (row_moves_.empty()) row_moves_.begin = base_row + i;
    row_moves_.source_rows.push_back(base_row + path.nodes[i]);
  }
  tree_.TruncateNodes(base_row);
  RetirePages(RewindTo(base_row + path_length));
  last_step_begin_ = std::min(last_step_begin_, base_row);
  history_.TruncatePrompt(base_row);
  history_.AppendTokenIds(base_row, path.token_ids);
  return absl::OkStatus();
}

absl::Status Sequence::SetWindow(Window window) {
  KVKEEP_RETURN_IF_ERROR(
      ValidateWindow(context_.options, window, rope_mode_, has_custom_positions_));
  if (has_window()) {
    return FailedPrecondition("the sequence already has a window of %d tokens", window_.tokens);
  }
  if (tree_.is_open()) {
    return FailedPrecondition(
        "cannot set a window with an open tree of %d nodes; accept a path first", tree_.size());
  }
  KVKEEP_RETURN_IF_ERROR(CheckNoUncommittedStep("setting a window"));
  const int32_t forked_tokens = forked_page_count_ * page_tokens();
  if (forked_tokens >= window.tokens) {
    return FailedPrecondition(
        "a window of %d tokens is too small: the %d tokens shared by a fork cannot be dropped from "
        "the window",
        window.tokens, forked_tokens);
  }
  window.sink_tokens = std::max(window.sink_tokens, forked_tokens);
  ApplyWindow(window);
  return absl::OkStatus();
}

void Sequence::ReleaseSequence(bool preempt) {
  if (reserved_length_ != length_) RetirePages(RewindTo(length_));
  context_.sequence_tokens -= length_;
  is_released_ = true;
  is_preempted_ = preempt;
}

void Sequence::ReindexSequence() {
  if (is_indexable_) IndexPages(0, indexed_page_count_);
}

absl::StatusOr<PageKey> Sequence::ComputeFingerprint(int32_t length) const {
  if (!is_indexable_) {
    return FailedPrecondition(
        "cannot compute a fingerprint: the scope has been dropped, or append wrote rows in "
        "rope_mode normal");
  }
  if (has_window() || tree_.is_open()) {
    return FailedPrecondition("cannot compute a fingerprint: the sequence has %s",
                              has_window() ? "a window" : "an open tree");
  }
  if (length < 0 || length > history_.known_token_count()) {
    return FailedPrecondition("cannot compute a fingerprint of %d tokens: %d token ids are known",
                              length, history_.known_token_count());
  }
  return TokenHistory(history_).ComputeFingerprint(length);
}

absl::Status Sequence::CheckNoUncommittedStep(const char* operation) const {
  if (reserved_length_ == length_) return absl::OkStatus();
  return FailedPrecondition("an uncommitted step has %d tokens; commit or abort it before %s",
                            reserved_length_ - length_, operation);
}

absl::Status Sequence::ValidateRewind(int32_t length) const {
  if (length < 0 || length > length_) {
    return OutOfRange("length %d is outside the sequence's %d committed tokens", length, length_);
  }
  const int32_t dropped_end = window_.sink_tokens + dropped_token_count_;
  if (length > window_.sink_tokens && length < dropped_end) {
    return FailedPrecondition(
        "length %d is within tokens %d to %d, which were dropped from the sliding window", length,
        window_.sink_tokens, dropped_end);
  }
  if (!context_.has_windowed_groups || length == 0) return absl::OkStatus();
  for (const GroupState& group : groups_) {
    KVKEEP_RETURN_IF_ERROR(group.ValidateRewind(context_, length));
  }
  return absl::OkStatus();
}

std::vector<PageId> Sequence::RewindTo(int32_t length) {
  std::vector<PageId> removed_pages;
  pending_steps_.DiscardStepsFrom(length, [&](ReplacedPages& replaced) {
    for (GroupState& group : groups_) {
      group.table().TruncatePages(replaced.first_page_index, removed_pages);
      group.table().AppendPages(replaced.GetGroupPages(group.index()));
    }
    row_moves_ = std::move(replaced.row_moves);
  });
  reserved_length_ = length;
  SetLength(std::min(length_, length));
  std::vector<int32_t>& source_rows = row_moves_.source_rows;
  source_rows.resize(std::min<size_t>(source_rows.size(), std::max(0, length - row_moves_.begin)));
  const int32_t page_count =
      context_.CountPagesForRows(source_rows.empty() ? length : source_rows.back() + 1);
  for (GroupState& group : groups_) group.table().TruncatePages(page_count, removed_pages);
  tree_.TruncateNodes(length);
  history_.TruncateGeneratedIds(length);
  is_tail_zeroed_ = owns_last_page_ = false;
  if (length <= window_.sink_tokens) dropped_token_count_ = 0;
  if (length <= max_indexable_length_) max_indexable_length_ = kMaxSequenceTokens;
  last_step_begin_ = std::min(last_step_begin_, length);
  indexed_page_count_ = std::min(indexed_page_count_, length / page_tokens());
  forked_page_count_ = std::min(forked_page_count_, length / page_tokens());
  return removed_pages;
}

void Sequence::ApplyWindow(Window window) {
  window_ = window;
  dropped_token_count_ = CountDroppedTokens(length_);
  const int32_t sink_page_count = context_.CountPagesForRows(window.sink_tokens);
  for (GroupState& group : groups_) group.table().set_sink_page_count(sink_page_count);
}

int32_t Sequence::FindFirstPageToAllocate() const {
  if (!row_moves_.empty()) return row_moves_.begin / page_tokens();
  if (!owns_last_page_ && reserved_length_ % page_tokens() != 0) {
    const int32_t last_page_index = reserved_length_ / page_tokens();
    for (const GroupState& group : groups_) {
      if (!context_.allocator.IsWritable(group.table()[last_page_index])) return last_page_index;
    }
  }
  return groups_[0].table().end_index();
}

Sequence::Reservation Sequence::ReserveRows(const SequenceAllocation& allocation,
                                            WorkerGroupId worker_group, const PageId* new_pages,
                                            StepRecord& step) {
  const int32_t begin = reserved_length_;
  const int32_t dropped_token_count = CountDroppedTokens(begin);
  const int32_t member_index = step.batch_size++;
  step.members[member_index] = {this, id_, begin, allocation.token_count};
  step.token_count += allocation.token_count;
  PendingStep& pending = pending_steps_.AddStep(step, member_index, begin, dropped_token_count);

  if (worker_group != worker_group_) {
    for (GroupState& group : groups_) group.table().InvalidateWorkerCopy();
    worker_group_ = worker_group;
    is_tail_zeroed_ = false;  // The previous worker group may have been configured to skip zeroing.
  }
  if (allocation.page_count() > 0) InstallPages(allocation, new_pages, pending);
  if (!allocation.tree_parents().empty()) tree_.AppendNodes(begin, allocation.tree_parents());
  if (has_window()) {
    max_indexable_length_ =
        std::min(max_indexable_length_, dropped_token_count > 0 ? begin : window_.tokens);
  }
  reserved_length_ += allocation.token_count;
  owns_last_page_ = true;
  return {.pending = pending, .has_stale_rows = !std::exchange(is_tail_zeroed_, true)};
}

void Sequence::InstallPages(const SequenceAllocation& allocation, const PageId* new_pages,
                            PendingStep& pending) {
  const int32_t first_index = allocation.first_page_index;
  if (const int32_t replaced_count = groups_[0].table().end_index() - first_index;
      replaced_count > 0) {
    pending.replaced_pages = std::make_unique<ReplacedPages>(
        ReplacedPages{first_index, replaced_count, {}, std::exchange(row_moves_, {})});
    for (GroupState& group : groups_) {
      group.table().TruncatePages(first_index, pending.replaced_pages->pages);
    }
  }
  for (GroupState& group : groups_) {
    group.table().AppendPages(absl::MakeConstSpan(new_pages, allocation.page_count()));
    new_pages += allocation.page_count();
  }
}

int32_t Sequence::CountPromptRows(const StepRecord::Member& member) const {
  if (tree_.is_open() && member.begin >= tree_.base_row()) return 0;
  return std::clamp(history_.prefix().tokens - member.begin, 0, member.token_count);
}

absl::Status Sequence::ValidateCommit(const StepRecord::Member& member,
                                      absl::Span<const uint32_t> token_ids) const {
  if (member.begin != length_) {
    return FailedPrecondition(
        "an earlier step for tokens %d to %d is uncommitted; commit that first", length_,
        member.begin);
  }
  const int32_t prompt_rows = CountPromptRows(member);
  const int32_t generated_rows = member.token_count - prompt_rows;
  if (token_ids.empty() || std::ssize(token_ids) == generated_rows) return absl::OkStatus();
  if (std::ssize(token_ids) != member.token_count) {
    return InvalidArgument(
        "got %d token ids; expected %d (all tokens of the step) or %d (those after the prompt)",
        token_ids.size(), member.token_count, generated_rows);
  }
  const uint32_t* prompt_ids = &history_.prompt().tokens[member.begin];
  if (std::equal(prompt_ids, prompt_ids + prompt_rows, token_ids.begin())) return absl::OkStatus();
  const auto [expected, actual] =
      std::mismatch(prompt_ids, prompt_ids + prompt_rows, token_ids.begin());
  return InvalidArgument("the token id at index %d is %d, but the prompt has %d",
                         expected - prompt_ids + member.begin, *actual, *expected);
}

void Sequence::CommitRows(const StepRecord::Member& member, absl::Span<const uint32_t> token_ids) {
  SetLength(member.begin + member.token_count);
  dropped_token_count_ = CountDroppedTokens(length_);
  if (token_ids.empty()) return;
  const int32_t generated_rows = member.token_count - CountPromptRows(member);
  if (tree_.is_open() && member.begin >= tree_.base_row()) {
    tree_.AppendTokenIds(member.begin, token_ids);
  } else if (generated_rows > 0 && length_ - generated_rows < max_indexable_length_) {
    history_.AppendTokenIds(length_ - generated_rows, token_ids.last(generated_rows));
    if (history_.HasUnhashedPage()) HashAndPrefetchPages();
  }
}

// Runs at commit time so that the index's cache misses for a whole batch overlap, before
// FinalizeCompletedSteps indexes the pages.
void Sequence::HashAndPrefetchPages() {
  const int32_t page_count = history_.known_token_count() / page_tokens();
  history_.HashPages(page_count);
  for (const GroupState& group : groups_) {
    group.PrefetchIndexPage(context_, history_, page_count - 1);
  }
}

void Sequence::RollBackStep(const StepRecord& step, bool is_failure) {
  const PendingStep& pending = pending_steps_.GetStep(step);
  const int32_t length =
      is_failure && tree_.is_open() ? std::min(pending.begin, tree_.base_row()) : pending.begin;
  dropped_token_count_ = std::min(dropped_token_count_, pending.dropped_token_count);
  RetirePages(RewindTo(length));
  dropped_token_count_ = CountDroppedTokens(length_);
  is_failed_ |= is_failure;
}

void Sequence::FinalizeCompletedSteps() {
  pending_steps_.RemoveCompletedSteps(context_, last_step_begin_);
  const int32_t finalized_length = ComputeFinalizedLength();
  const int32_t indexable_length =
      std::min({finalized_length, history_.known_token_count(), max_indexable_length_});
  if (indexable_length - indexed_page_count_ * page_tokens() >= page_tokens() && is_indexable_) {
    const int32_t begin = std::exchange(indexed_page_count_, indexable_length / page_tokens());
    history_.HashPages(indexed_page_count_);
    IndexPages(begin, indexed_page_count_);
    if (context_.marks_obsolete_pages) {
      for (const GroupState& group : groups_) {
        ResumeWindows(context_, history_)
            .ClassifyPages(group, begin, indexed_page_count_, branch_page_count_);
      }
    }
  }
  if (is_released_) {
    if (pending_steps_.FindFirstLiveStep() == nullptr) ReleaseAllPages();
  } else if (context_.has_windowed_groups || dropped_token_count_ > 0) {
    DropPagesOutsideWindows(finalized_length);
  }
  if (!retired_pages_.empty()) {
    pending_steps_.ReleaseRetiredPages(retired_pages_, context_.allocator);
  }
}

int32_t Sequence::ComputeFinalizedLength() const {
  int32_t length = tree_.is_open() ? std::min(length_, tree_.base_row()) : length_;
  const RowMoves* row_moves = &row_moves_;
  if (const PendingStep* pending = pending_steps_.FindFirstLiveStep()) {
    length = std::min(length, pending->begin);
    if (pending->replaced_pages) row_moves = &pending->replaced_pages->row_moves;
  }
  return row_moves->empty() ? length : std::min(length, row_moves->begin);
}

int32_t Sequence::GetFirstRetainedToken(const GroupState& group, int32_t length) const {
  if (!has_window()) return group.GetFirstRequiredToken(context_, length);
  int32_t dropped_token_count = dropped_token_count_;
  if (const PendingStep* pending = pending_steps_.FindFirstLiveStep()) {
    dropped_token_count = std::min(dropped_token_count, pending->dropped_token_count);
  }
  return std::min(length, window_.sink_tokens + dropped_token_count);
}

void Sequence::IndexPages(int32_t begin, int32_t end) {
  context_.allocator.NotifyPageTokens(history_, begin, end);
  for (const GroupState& group : groups_) group.IndexPages(context_, history_, begin, end);
}

void Sequence::DropPagesOutsideWindows(int32_t finalized_length) {
  int32_t min_length = finalized_length;
  if (!has_window()) {
    min_length = std::min(min_length, std::max(last_step_begin_, min_length - kPoppableTokens));
  }
  std::vector<PageId> removed_pages;
  for (GroupState& group : groups_) {
    const int32_t first_page_index = GetFirstRetainedToken(group, min_length) / page_tokens();
    group.table().DropPagesBefore(first_page_index, removed_pages);
  }
  if (!removed_pages.empty()) RetirePages(std::move(removed_pages));
}

void Sequence::ReleaseAllPages() {
  ReindexSequence();
  absl::InlinedVector<absl::Span<const PageId>, 8> page_tables;
  // The next turn also needs `dropped_pages`, so they get the same label and age as the pages in
  // the page tables.
  std::vector<PageId> dropped_pages;
  for (const GroupState& group : groups_) {
    page_tables.push_back(group.table().pages());
    if (!context_.marks_obsolete_pages) continue;
    dropped_pages.append_range(
        ResumeWindows(context_, history_).FindDroppedPages(group, indexed_page_count_));
  }
  for (const PageId page : dropped_pages) context_.allocator.AddRef(page);
  page_tables.push_back(dropped_pages);
  if (indexed_page_count_ > 0) context_.allocator.LabelPages(page_tables, is_preempted_);
  context_.allocator.ReleaseRefsInReverse(dropped_pages);
  RetirePages(RewindTo(0));
}

int64_t Sequence::CountPages() const {
  int64_t page_count = 0;
  for (const GroupState& group : groups_) page_count += std::ssize(group.table().pages());
  return page_count;
}

int64_t Sequence::CountBytes() const {
  const size_t bytes = sizeof(Sequence) + groups_.size() * sizeof(GroupState) +
                       CountPages() * sizeof(PageId) +
                       pending_steps_.size() * (sizeof(PendingStep) + sizeof(StepRecord::Member));
  return static_cast<int64_t>(bytes) + history_.CountBytes();
}

void Sequence::CountRefs(PageArray<PageRefCounts>& refs) const {
  ForEachPage([&](PageId page) { ++refs[page].total; });
  retired_pages_.CountRefs(refs);
}

absl::Status Sequence::CheckInvariants() const {
  if (pending_steps_.empty() && (is_released_ || !retired_pages_.empty())) {
    return Internal("the sequence has no pending step, but %s",
                    is_released_ ? "is released" : "has retired pages");
  }
  KVKEEP_RETURN_IF_ERROR(pending_steps_.CheckInvariants(this, state(), is_released_, window_));
  if (tree_.is_open() && (tree_.base_row() != reserved_length_ - tree_.size() || has_window() ||
                          !row_moves_.empty())) {
    return Internal("a tree of %d nodes at row %d is inconsistent with the reserved length, %d",
                    tree_.size(), tree_.base_row(), reserved_length_);
  }
  if (has_window() && context_.has_windowed_groups) {
    return Internal("the sequence has a window of %d tokens in a pool with windowed layer groups",
                    window_.tokens);
  }
  if (dropped_token_count_ != CountDroppedTokens(length_) ||
      dropped_token_count_ > std::max(0, length_ - window_.sink_tokens)) {
    return Internal("dropped_token_count=%d is inconsistent with length=%d and window=%d",
                    dropped_token_count_, length_, window_.tokens);
  }
  const int64_t max_indexed_pages =
      std::min<int64_t>(ComputeFinalizedLength() / page_tokens(), history_.hashed_page_count());
  if (indexed_page_count_ > max_indexed_pages || forked_page_count_ > length_ / page_tokens() ||
      last_step_begin_ > length_ ||
      history_.known_token_count() > std::max(length_, history_.prefix().tokens)) {
    return Internal(
        "length=%d is too short for indexed_page_count=%d, forked_page_count=%d, "
        "last_step_begin=%d or known_token_count=%d",
        length_, indexed_page_count_, forked_page_count_, last_step_begin_,
        history_.known_token_count());
  }
  return CheckTableInvariants();
}

absl::Status Sequence::CheckTableInvariants() const {
  const int32_t finalized_length = ComputeFinalizedLength();
  int64_t end_index = groups_[0].table().end_index();
  for (const GroupState& group : groups_) {
    const PageTable& table = group.table();
    const int64_t first_stored_index =
        int64_t{context_.CountPagesForRows(window_.sink_tokens)} + table.dropped_page_count();
    if (table.end_index() != end_index ||
        (table.dropped_page_count() > 0 &&
         first_stored_index > GetFirstRetainedToken(group, finalized_length) / page_tokens())) {
      return Internal("the page table of layer group %d is missing pages: it has indices %d to %d",
                      group.index(), first_stored_index, table.end_index());
    }
  }
  // The tables must cover the rows now, and also after the rollback of each pending step.
  const auto covers_rows = [&](int32_t row_count, const RowMoves& moves) {
    if (moves.empty()) return row_count <= end_index * page_tokens();
    int64_t next_row = moves.begin;
    for (const int32_t source_row : moves.source_rows) {
      if (source_row < std::exchange(next_row, int64_t{source_row} + 1)) return false;
    }
    return next_row <= end_index * page_tokens() && moves.begin >= finalized_length &&
           row_count <= moves.begin + std::ssize(moves.source_rows);
  };
  bool is_valid =
      covers_rows(reserved_length_, row_moves_) &&
      (row_moves_.empty() || row_moves_.begin + std::ssize(row_moves_.source_rows) == length_);
  for (const PendingStep& pending : std::views::reverse(pending_steps_)) {
    if (!pending.replaced_pages) continue;
    const ReplacedPages& replaced = *pending.replaced_pages;
    is_valid &= replaced.first_page_index >= finalized_length / page_tokens() &&
                replaced.first_page_index <= end_index &&
                std::ssize(replaced.pages) == replaced.page_count * std::ssize(groups_);
    end_index = int64_t{replaced.first_page_index} + replaced.page_count;
    is_valid &= covers_rows(pending.begin, replaced.row_moves);
  }
  if (is_valid) return absl::OkStatus();
  return Internal("the page tables do not cover the %d reserved rows", reserved_length_);
}

void Sequence::SerializeState(Archive& archive, PendingSteps::StepFinder find_step) {
  archive.SerializeRaw(worker_group_);
  archive.SerializeBools(is_failed_, is_released_, is_preempted_, is_indexable_, is_tail_zeroed_,
                         owns_last_page_);
  for (int32_t* field :
       {&length_, &reserved_length_, &dropped_token_count_, &max_indexable_length_,
        &indexed_page_count_, &last_step_begin_, &cached_tokens_, &forked_page_count_}) {
    archive.SerializeInt(*field);
  }
  if (archive.is_loading()) branch_page_count_ = 0;
  if (archive.version() >= 2) archive.SerializeInt(branch_page_count_);
  SerializeWindow(archive, window_);
  for (GroupState& group : groups_) group.table().SerializeState(archive);
  row_moves_.SerializeState(archive);
  retired_pages_.SerializeState(archive);
  tree_.SerializeState(archive);
  history_.SerializeState(archive);
  pending_steps_.SerializeState(archive, this, find_step);
  if (!archive.is_loading()) return;
  const int32_t sink_page_count = context_.CountPagesForRows(window_.sink_tokens);
  for (GroupState& group : groups_) group.table().set_sink_page_count(sink_page_count);
  if (!is_released_) context_.sequence_tokens += length_;
}

}  // namespace kvkeep
