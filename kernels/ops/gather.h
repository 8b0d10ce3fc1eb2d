// Reads rows of one layer's cached keys, values or latents into a dense tensor.
#pragma once

#include <cstdint>

#include "absl/status/status.h"
#include "kernels/base/tensor.h"
#include "kernels/ops/error_flag.h"

namespace kvkeep {

struct GatherArgs {
  // The source cache: [pages, N, heads, dim] or [pages, N, dim], in any float type or fp8.
  Tensor cache;
  // [T, heads, dim] or [T, heads * dim]. If `out` has the type of `cache`, it receives the raw
  // bits. Otherwise it receives the converted values, which for an fp8 cache are divided by
  // `scale`.
  Tensor out;
  float scale = 1;

  // The slots to read: at least T entries, int32 or int64. A slot of -1 leaves the corresponding
  // row of `out` unchanged.
  Tensor slots;
  // The alternative to `slots`: one sequence's pages, from which rows [first_row, first_row + T)
  // are read.
  Tensor page_table;
  int64_t first_row = 0;

  Tensor error_flag;
};

absl::Status Gather(const GatherArgs& args, Stream stream);

}  // namespace kvkeep
