// Validates a step request, allocates its pages and produces its plan.
#pragma once

#include <cstdint>
#include <vector>

#include "absl/status/status.h"
#include "server/cache/base/plan.h"
#include "server/cache/base/requests.h"
#include "server/cache/sequence/sequence_registry.h"

namespace kvkeep {

// Works in two phases, so that a rejected request needs no rollback: ValidateRequest performs every
// check, and ReserveBatch cannot fail.
class StepPlanner {
 public:
  explicit StepPlanner(SequenceContext& context) : context_(context) {}

  // Computes the allocation of each sequence, without changing any sequence or page. `client` is
  // null if the client has no sequences.
  absl::Status ValidateRequest(const ClientRecord* client, const StepRequest& request);
  // Allocates the pages of `request`, adds its sequences to the new `step` and overwrites `plan`.
  // REQUIRES: the previous call was a successful ValidateRequest for `request`.
  void ReserveBatch(const StepRequest& request, StepRecord& step, Plan& plan);

 private:
  // Initializes `allocations_` with the request's sequences, token counts and extensions.
  absl::Status ResolveSequences(const ClientRecord* client, const StepRequest& request);
  // Clips the token count of `allocation`, and sets its page range.
  absl::Status ComputeAllocation(const StepRequest& request, SequenceAllocation& allocation) const;
  // Checks that the new tokens are within the sequence's `max_tokens` and its RoPE table.
  absl::Status ValidateNewTokens(const SequenceAllocation& allocation) const;

  SequenceContext& context_;
  uint64_t request_count_ = 0;
  // The results of ValidateRequest.
  std::vector<SequenceAllocation> allocations_;
  int64_t token_count_ = 0;
  int64_t page_count_ = 0;
  std::vector<PageId> new_pages_;  // A scratch buffer, stored as a member to avoid reallocation.
};

}  // namespace kvkeep
