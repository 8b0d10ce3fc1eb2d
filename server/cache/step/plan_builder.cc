#include "server/cache/step/plan_builder.h"

#include <algorithm>
#include <numeric>

namespace kvkeep {
namespace {

// Sets the `count` elements of `values` to consecutive integers. A decode step has one element for
// each sequence, so the first store precedes the setup of the vectorized loop.
// REQUIRES: `count` is positive.
void FillConsecutive(int32_t* values, int32_t count, int32_t first_value) {
  values[0] = first_value;
  if (count > 1) [[unlikely]] {
    std::iota(values + 1, values + count, first_value + 1);
  }
}

}  // namespace

PlanBuilder::PlanBuilder(const SequenceContext& context, int32_t batch_size, int64_t token_count,
                         Plan& plan)
    : context_(context),
      plan_(plan),
      page_tokens_(context.options.page_tokens),
      step_token_count_(token_count) {
  const CacheOptions& options = context.options;
  const bool has_rope_variants = options.table_rows.size() > 1;
  plan.sequences.resize(batch_size);
  for (auto* array : {&plan.tables, &plan.query_lengths, &plan.lengths}) array->resize(batch_size);
  plan.positions.resize(options.position_axes * token_count);
  plan.rope_rows.resize(has_rope_variants ? plan.positions.size() : 0);
  plan.rope_offsets.resize(has_rope_variants ? batch_size : 0);
  for (auto* array : {&plan.tree_sizes, &plan.tree_parents, &plan.copies, &plan.moves,
                      &plan.move_starts, &plan.zeroes}) {
    array->clear();
  }
  plan.groups.resize(options.groups.size());
  for (GroupPlan& group : plan.groups) {
    group.slots.resize(token_count);
    group.kv_lengths.resize(batch_size);
    for (auto* array :
         {&group.sink_rows, &group.window_rows, &group.dropped_tokens, &group.table_edits}) {
      array->clear();
    }
  }
}

void PlanBuilder::AddSequence(const SequenceAllocation& allocation,
                              const Sequence::Reservation& reservation) {
  Sequence& sequence = *allocation.sequence;
  const PendingStep& pending = reservation.pending;
  if (allocation.page_count() > 0 || reservation.has_stale_rows) {
    for (const GroupState& group : sequence.groups()) {
      if (pending.replaced_pages) AddCopiesAndMoves(group, pending);
      AddZeroedRows(group.table(), allocation, reservation.has_stale_rows);
    }
  }
  if (sequence.tree().is_open()) AddTree(sequence.tree());
  for (GroupState& group : sequence.groups()) {
    GroupPlan& group_plan = plan_.groups[group.index()];
    AddSlots(group.table(), pending.begin, allocation.token_count, group_plan);
    if (group.table().has_edit()) group.table().TakeEdit(batch_index_, group_plan.table_edits);
    if (context_.has_windowed_groups || pending.dropped_token_count > 0) {
      AddWindowRows(sequence, group, pending, group_plan);
    }
  }
  AddPositions(sequence, pending, allocation.token_count);

  plan_.sequences[batch_index_] = sequence.id();
  plan_.tables[batch_index_] = sequence.index();
  plan_.query_lengths[batch_index_] = allocation.token_count;
  plan_.lengths[batch_index_] = sequence.reserved_length();
  if (!plan_.rope_offsets.empty()) {
    plan_.rope_offsets[batch_index_] = sequence.history().prompt().rope_offset;
  }
  ++batch_index_;
  token_offset_ += allocation.token_count;
}

// Transfers the rows that are still in use from the replaced pages to the new ones.
void PlanBuilder::AddCopiesAndMoves(const GroupState& group, const PendingStep& pending) {
  const PageTable& table = group.table();
  const ReplacedPages& replaced = *pending.replaced_pages;
  const absl::Span<const PageId> source_pages = replaced.GetGroupPages(group.index());
  int32_t row = replaced.row_moves.empty() ? pending.begin : replaced.row_moves.begin;
  if (row % page_tokens_ != 0) {
    plan_.copies.insert(plan_.copies.end(),
                        {ToPageNumber(source_pages[0]),
                         ToPageNumber(table[replaced.first_page_index]), row % page_tokens_});
  }
  if (replaced.row_moves.empty()) return;
  for (const int32_t source_row : replaced.row_moves.source_rows) {
    const PageId source_page = source_pages[source_row / page_tokens_ - replaced.first_page_index];
    const PageId destination_page = table[row / page_tokens_];
    plan_.moves.push_back(ToPageNumber(source_page) * page_tokens_ + source_row % page_tokens_);
    plan_.moves.push_back(ToPageNumber(destination_page) * page_tokens_ + row % page_tokens_);
    ++row;
  }
  if (plan_.move_starts.empty()) plan_.move_starts.push_back(0);
  plan_.move_starts.push_back(static_cast<int32_t>(plan_.moves.size() / 2));
}

// Zeroes the rows after the reserved length in the new pages, and also in the existing pages if
// `has_stale_rows` is true.
void PlanBuilder::AddZeroedRows(const PageTable& table, const SequenceAllocation& allocation,
                                bool has_stale_rows) {
  const int32_t end_row = allocation.sequence->reserved_length();
  const int32_t partial_index = end_row / page_tokens_;
  const int32_t first_index =
      has_stale_rows ? partial_index : std::max(partial_index, allocation.first_page_index);
  for (int32_t i = first_index; i < allocation.end_page_index; ++i) {
    plan_.zeroes.push_back(ToPageNumber(table[i]));
    plan_.zeroes.push_back(i == partial_index ? end_row % page_tokens_ : 0);
  }
}

void PlanBuilder::AddTree(const TokenTree& tree) {
  plan_.tree_sizes.resize(plan_.sequences.size());
  plan_.tree_sizes[batch_index_] = tree.size();
  plan_.tree_parents.append_range(tree.parents());
}

void PlanBuilder::AddSlots(const PageTable& table, int32_t begin, int32_t token_count,
                           GroupPlan& group_plan) {
  const int32_t page_tokens = page_tokens_;  // A local copy cannot alias the stores to `slots`.
  int32_t* slots = &group_plan.slots[token_offset_];
  int32_t page_index = begin / page_tokens;
  int32_t page_row = begin % page_tokens;
  for (int32_t remaining = token_count; remaining > 0; page_row = 0) {
    const int32_t run_length = std::min(remaining, page_tokens - page_row);
    FillConsecutive(slots, run_length, ToPageNumber(table[page_index++]) * page_tokens + page_row);
    slots += run_length;
    remaining -= run_length;
  }
  group_plan.kv_lengths[batch_index_] =
      begin + token_count - table.dropped_page_count() * page_tokens;
}

void PlanBuilder::AddWindowRows(const Sequence& sequence, const GroupState& group,
                                const PendingStep& pending, GroupPlan& group_plan) {
  const TokenTree& tree = sequence.tree();
  const int32_t sink_tokens = sequence.window().sink_tokens;
  const int32_t first_window_token =
      context_.has_windowed_groups
          ? group.GetFirstRequiredToken(context_, tree.is_open() ? tree.base_row() : pending.begin)
          : sink_tokens + pending.dropped_token_count;
  if (first_window_token == 0) return;
  if (group_plan.sink_rows.empty()) {
    for (auto* array :
         {&group_plan.sink_rows, &group_plan.window_rows, &group_plan.dropped_tokens}) {
      array->resize(group_plan.kv_lengths.size());
    }
  }
  const int32_t dropped_tokens = group.table().dropped_page_count() * page_tokens_;
  group_plan.sink_rows[batch_index_] = sink_tokens;
  group_plan.window_rows[batch_index_] = first_window_token - dropped_tokens;
  group_plan.dropped_tokens[batch_index_] = dropped_tokens;
}

void PlanBuilder::AddPositions(const Sequence& sequence, const PendingStep& pending,
                               int32_t token_count) {
  const TokenTree& tree = sequence.tree();
  const TokenHistory& history = sequence.history();
  for (int32_t axis = 0; axis < context_.options.position_axes; ++axis) {
    const int64_t offset = axis * step_token_count_ + token_offset_;
    int32_t* positions = &plan_.positions[offset];
    if (tree.is_open()) {
      const int32_t root_position = tree.base_row() + sequence.ComputeTreePositionShift();
      const int32_t first_node = pending.begin - tree.base_row();
      for (int32_t i = 0; i < token_count; ++i) {
        positions[i] = root_position + tree.depth(first_node + i);
      }
    } else if (sequence.has_custom_positions()) {
      for (int32_t i = 0; i < token_count; ++i) {
        positions[i] = history.prompt().GetPosition(history.prefix(), axis, pending.begin + i);
      }
    } else {
      const int32_t shift = sequence.window().relative_positions ? pending.dropped_token_count : 0;
      FillConsecutive(positions, token_count, pending.begin - shift);
    }
    if (plan_.rope_rows.empty()) continue;
    const int32_t rope_offset = history.prompt().rope_offset;
    std::transform(positions, positions + token_count, &plan_.rope_rows[offset],
                   [rope_offset](int32_t position) { return position + rope_offset; });
  }
}

}  // namespace kvkeep
