// Writes the Plan of a step from the state of its sequences.
#pragma once

#include <cstdint>

#include "server/cache/base/plan.h"
#include "server/cache/sequence/sequence.h"

namespace kvkeep {

// One instance builds one plan. Call AddSequence for each sequence in batch order.
class PlanBuilder {
 public:
  // Resizes the arrays of `plan` for `batch_size` sequences and `token_count` tokens, reusing their
  // memory. `context` and `plan` must outlive the builder.
  PlanBuilder(const SequenceContext& context, int32_t batch_size, int64_t token_count, Plan& plan);

  // Adds the rows that Sequence::ReserveRows has just reserved for `allocation`, and takes the
  // pending edits of the sequence's page tables.
  void AddSequence(const SequenceAllocation& allocation, const Sequence::Reservation& reservation);

 private:
  void AddCopiesAndMoves(const GroupState& group, const PendingStep& pending);
  void AddZeroedRows(const PageTable& table, const SequenceAllocation& allocation,
                     bool has_stale_rows);
  void AddTree(const TokenTree& tree);
  void AddSlots(const PageTable& table, int32_t begin, int32_t token_count, GroupPlan& group_plan);
  void AddWindowRows(const Sequence& sequence, const GroupState& group, const PendingStep& pending,
                     GroupPlan& group_plan);
  void AddPositions(const Sequence& sequence, const PendingStep& pending, int32_t token_count);

  const SequenceContext& context_;
  Plan& plan_;
  const int32_t page_tokens_;
  const int64_t step_token_count_;
  // The index in the batch of the next sequence, and the index in the step of its first token.
  int32_t batch_index_ = 0;
  int32_t token_offset_ = 0;
};

}  // namespace kvkeep
