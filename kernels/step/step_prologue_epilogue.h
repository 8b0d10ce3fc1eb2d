// The first and last kernel launches of a worker's step. Neither overlaps with other work on the
// stream.
#pragma once

#include <cstdint>

#include "absl/status/status.h"
#include "kernels/base/tensor.h"

namespace kvkeep {

// A range of 32-bit words that the prologue copies to the GPU.
struct UploadRange {
  static constexpr int32_t kMaxWords = 1024;

  int32_t* destination;
  int32_t source_index;  // Index of the first word in `source_words`.
  int32_t word_count;    // The number of words to copy, at most kMaxWords.
};

// Copies `ranges` from `source_words` to the GPU in one launch, instead of one copy for each array
// of a plan. `ranges` and `source_words` must be in pinned host memory.
absl::Status LaunchStepPrologue(const UploadRange* ranges, int32_t range_count,
                                const int32_t* source_words, DeviceId device, Stream stream);

struct StepEpilogueArgs {
  // [group_count, slot_stride]. The first `token_count` columns are reset to -1, so that a graph
  // replayed outside a step writes nothing.
  int32_t* slots;
  int64_t slot_stride;
  int32_t group_count;
  int32_t token_count;
  // [marker_count] write markers, one for each layer, which are cleared. If `checks_markers` is
  // set, they are first checked against `token_count` and `applies_rope`, and a mismatch is
  // reported through `result_words` like a kernel error.
  int32_t* markers;
  int32_t marker_count;
  bool checks_markers;
  bool applies_rope;
  int32_t* error_flag;  // The kernel error flag, which the epilogue reads and then clears.
  // `result_words` is null or points to two words: word 0 receives the error code, if any, and then
  // word 1 receives `outcome`.
  int32_t* result_words;
  int32_t outcome;
  int32_t* completion_counter;  // Receives `completion_count` after all other writes.
  int32_t completion_count;
};

// Resets the step's slots and markers and publishes its result. On a GPU, `args.result_words` and
// `args.completion_counter` must be in pinned host memory.
absl::Status LaunchStepEpilogue(const StepEpilogueArgs& args, DeviceId device, Stream stream);

}  // namespace kvkeep
