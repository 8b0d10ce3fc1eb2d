// The description of a step that an attention kernel needs.
#pragma once

#include <cstdint>

#include "kernels/base/tensor.h"

namespace kvkeep::client {

// The options of Worker::Plan.
struct PlanViewOptions {
  // If `host` is set, the view has the host arrays, which describe the most recently begun step.
  bool host = false;
  // If `padded` is set, each array has its full capacity, for a CUDA graph. Beyond the end of the
  // step, slots are -1, `query_starts` and `indptr` repeat their last value, page tables are stale,
  // and all other entries are 0.
  bool padded = false;
};

// All tensors are int32, and their addresses never change. B is the number of sequences in the
// step, and T is the number of tokens.
struct PlanView {
  int32_t sequences = 0;         // B.
  int32_t tokens = 0;            // T.
  int32_t max_query_length = 0;  // The largest number of tokens that one sequence appends.
  int32_t max_kv_length = 0;     // The largest entry of `kv_lengths`.

  // [B + 1] The index of each sequence's first token in the step, followed by T.
  Tensor query_starts;
  // [B] The length of each sequence, including the step's tokens and tokens outside its window.
  Tensor lengths;
  // [T], or [3, T] for M-RoPE. The position of each token.
  Tensor positions;
  // [B] The first row of each sequence's variant of the cos/sin table.
  Tensor rope_offsets;
  // [T] The destination of each token, as page * page_tokens + row.
  Tensor slots;

  // [B, width] The pages of each sequence, padded with page 0. A table omits pages that have left a
  // sliding window, and may end with lookahead pages.
  Tensor page_table;
  // [B] The number of rows that are in use in each page table.
  Tensor kv_lengths;
  // [B] Attention must skip the rows from `sink_rows` up to `window_rows`. For a row at or after
  // `window_rows`, the token's index in its sequence is the row plus `dropped_tokens`.
  Tensor sink_rows;
  Tensor window_rows;
  Tensor dropped_tokens;

  // The page tables in CSR format, without lookahead pages. Absent unless WorkerOptions::csr is
  // set.
  Tensor indptr;         // [B + 1] The offset of each sequence's pages in `indices`.
  Tensor indices;        // [indptr[B]] The pages of all sequences.
  Tensor last_page_len;  // [B] The rows in use in each last page, from 1 to page_tokens.

  // [B] The number of nodes in each sequence's token tree, which occupy its last rows. It is 0 for
  // causal attention.
  Tensor tree_sizes;
  // [T, 8] Bit n % 32 of word n / 32 is set if the token attends to tree node n. Every token also
  // attends to all rows before the tree.
  Tensor tree_mask;
};

}  // namespace kvkeep::client
