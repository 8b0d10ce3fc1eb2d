// The arguments of Cache::PlanStep and Cache::CommitStep. Spans must stay valid during the call.
#pragma once

#include <cstdint>

#include "absl/types/span.h"
#include "server/cache/base/types.h"

namespace kvkeep {

// Optional parameters for one sequence of a step.
struct Extension {
  int32_t index = 0;            // The sequence's index in the batch.
  bool clip_to_prompt = false;  // Limits the token count to the remainder of the prompt.
  int32_t lookahead = 0;        // Extra rows to allocate pages for; excluded from all lengths.
  // If `parents` is not empty, the tokens are nodes of a token tree. Each entry is the index of a
  // token's parent among all nodes of the open tree, or -1 for a root.
  absl::Span<const int32_t> parents;
};

struct StepRequest {
  absl::Span<const uint64_t> sequences;  // SequenceId values.
  absl::Span<const int32_t> counts;      // Tokens per sequence; empty means one token each.
  absl::Span<const Extension> extensions;
  WorkerGroupId worker_group = {};
  // The capacity of the worker group's buffers.
  int32_t max_step_tokens = INT32_MAX;
  int32_t max_table_pages = INT32_MAX;
};

// Supplies the token ids of a step's rows. If `sequences` is empty, `ids` is empty or has one id
// for each row of the step. Otherwise sequence i consumes the next `counts[i]` ids: one for each of
// its rows in the step, or one for each of those rows beyond its prompt. An id that differs from
// the prompt's is rejected.
struct CommitRequest {
  StepId step = {};
  absl::Span<const uint32_t> ids;
  absl::Span<const uint64_t> sequences;
  absl::Span<const int32_t> counts;
};

}  // namespace kvkeep
