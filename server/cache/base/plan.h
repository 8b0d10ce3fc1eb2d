// The plan of a step: all that a worker needs to run one forward pass. In array shapes, B is the
// number of sequences in the step and T is the number of tokens. A slot is
// `page * page_tokens + row`.
#pragma once

#include <cstdint>
#include <vector>

#include "server/cache/base/types.h"

namespace kvkeep {

// The part of a plan for one layer group. A page table omits the pages that have left the window,
// so a row index in the table can be lower than the token's index in the sequence. A table may end
// with lookahead pages beyond `kv_lengths`.
struct GroupPlan {
  std::vector<int32_t> slots;       // [T] slot of each token, even if it leaves the window.
  std::vector<int32_t> kv_lengths;  // [B] table rows in use, including this step's.
  // `sink_rows`, `window_rows` and `dropped_tokens` are [B], or are all empty if every entry would
  // be zero. Attention reads the rows below `sink_rows` and the rows from `window_rows` on; the
  // rows in between have left the window. From `window_rows` on, row + `dropped_tokens` is the
  // token's index in its sequence.
  std::vector<int32_t> sink_rows;
  std::vector<int32_t> window_rows;
  std::vector<int32_t> dropped_tokens;
  // Page table changes since the last plan for this worker group. Each edit is (batch_index,
  // erase_at, erase_count, keep_count, add_count), followed by `add_count` pages. A worker erases
  // the range, truncates the table to `keep_count` entries and then appends the pages.
  std::vector<int32_t> table_edits;
};

struct Plan {
  StepId step = {};
  RopeMode rope_mode = RopeMode::kNormal;
  std::vector<SequenceId> sequences;   // [B]
  std::vector<int32_t> tables;         // [B] index of each sequence's page table in the workers.
  std::vector<int32_t> query_lengths;  // [B]
  std::vector<int32_t> lengths;        // [B] reserved tokens, including this step's.
  std::vector<int32_t> positions;      // [position_axes, T]
  // `positions` plus the sequence's `rope_offsets` entry. Empty if there is one RoPE table variant.
  std::vector<int32_t> rope_rows;
  // [B] first row of each sequence's RoPE table variant. Empty if there is one variant.
  std::vector<int32_t> rope_offsets;
  // [B] node count of each sequence's open token tree, including this step's nodes. Empty if no
  // sequence has an open tree.
  std::vector<int32_t> tree_sizes;
  std::vector<int32_t> tree_parents;  // The concatenated parent arrays of the open trees.
  std::vector<GroupPlan> groups;

  // A worker applies `copies`, `moves` and `zeroes` in that order, to all layers of each page,
  // before it runs the first layer.
  //
  // (source page, destination page, row count): copies the first rows of a page. Each destination
  // is unique and is not also a source.
  std::vector<int32_t> copies;
  // (source slot, destination slot), grouped into runs: run i consists of moves [move_starts[i],
  // move_starts[i + 1]). The moves of a run execute in order, and no run writes a slot that another
  // run accesses. Both arrays are empty if there are no moves.
  std::vector<int32_t> moves;
  std::vector<int32_t> move_starts;
  // Pairs of (page, first row). A worker zeroes each page from `first row` to the page's end.
  std::vector<int32_t> zeroes;
};

}  // namespace kvkeep
