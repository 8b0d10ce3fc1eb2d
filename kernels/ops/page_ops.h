// The page operations that a step's plan performs before its layers run. `pool` is [page, layer,
// kv, token, head, dim] of any type, with the strides of any layout. Lists are flat int32 or int64
// tensors on the pool's device; an empty or absent list launches nothing. Pages, rows and slots are
// checked against the pool's bounds. The caller must ensure that entries do not conflict.
//
// These launches do not overlap with other kernels: each starts after all earlier work on the
// stream has finished, and no later kernel starts before it has finished.
#pragma once

#include "absl/status/status.h"
#include "kernels/base/tensor.h"
#include "kernels/ops/error_flag.h"

namespace kvkeep {

struct CopyPagesArgs {
  Tensor pool;
  // Triples (source page, destination page, row count), each of which copies the leading rows. A
  // destination must not repeat or also be a source.
  Tensor copies;
  Tensor error_flag;
};

absl::Status CopyPages(const CopyPagesArgs& args, Stream stream);

// Compacts a token tree by moving the rows of the accepted path to the front.
struct MoveRowsArgs {
  Tensor pool;
  // Pairs (source slot, destination slot). Chain i is the moves [move_starts[i], move_starts[i +
  // 1]), at most 4096, which are applied in order. A chain must not write a slot that another chain
  // accesses.
  Tensor moves;
  Tensor move_starts;
  Tensor error_flag;
};

absl::Status MoveRows(const MoveRowsArgs& args, Stream stream);

struct ZeroRowsArgs {
  Tensor pool;
  // Pairs (page, first row), each of which zeroes from that row to the end of the page.
  Tensor zeroes;
  Tensor error_flag;
};

absl::Status ZeroRows(const ZeroRowsArgs& args, Stream stream);

}  // namespace kvkeep
