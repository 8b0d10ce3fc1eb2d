// The expected state of one sequence, as a plain list of rows without pages.
#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <set>
#include <vector>

#include "server/cache/index/prompt.h"

namespace kvkeep {

struct ReferenceRow {
  uint32_t token = 0;
  uint64_t media = 0;  // The hash of the media span that contains the token, or 0.
  std::array<int32_t, 3> position = {};
  uint64_t input = 0;                   // The hash of the fields above and of the model weights.
  bool has_known_id = false;            // The cache has received the token id.
  bool is_indexable = true;             // The sequence's own window did not affect the row's value.
  std::array<uint64_t, 3> values = {};  // The row's value in each layer group.
};

// The request for one sequence in a step.
struct BatchEntry {
  uint64_t id = 0;
  int32_t count = 1;
  std::vector<int32_t> parents;
  int32_t lookahead = 0;
  bool clip_to_prompt = false;
};

struct ReferenceSequence {
  // The state to restore if `step`, which writes the rows from `begin` on, is rolled back.
  struct UndoRecord {
    StepId step = {};
    int32_t begin = 0;
    int32_t dropped_token_count = 0;
    std::optional<int32_t> first_unmoved_row;
  };

  ReferenceSequence(const CacheOptions& pool_options, const PromptSpec& spec);

  int32_t reserved() const { return static_cast<int32_t>(rows.size()); }
  int32_t tree_base() const { return reserved() - static_cast<int32_t>(tree.size()); }
  int32_t CountDroppedTokens(int32_t row_count) const {
    return window.tokens ? std::max(dropped_token_count, row_count - window.tokens) : 0;
  }
  bool IsRowDropped(int32_t row, int32_t dropped_count) const {
    return row >= window.sink_tokens && row < window.sink_tokens + dropped_count;
  }
  int32_t GetTokenCount(const BatchEntry& entry) const;
  bool CanExtend(const BatchEntry& entry) const;
  // Returns whether the sequence can be rewound to `row_count`, or std::nullopt if the outcome
  // depends on which pages the cache has dropped.
  std::optional<bool> CanRewindTo(int32_t row_count) const;
  // Returns a hash of each page-aligned prefix that the cache should have indexed.
  std::vector<uint64_t> HashFinalizedPrefixes() const;
  // Returns a hash of each page-aligned prefix of the prompt that can be hit.
  std::vector<uint64_t> HashPromptPrefixes() const;

  // Computes the next row. `token` is the row's token id if the row is beyond the prompt or is a
  // tree node.
  void AppendRow(uint32_t token, std::optional<int32_t> parent, int32_t dropped_count);
  void RewindTo(int32_t row_count);
  void TruncatePrompt(int32_t row_count) {
    prompt.resize(std::min<size_t>(prompt.size(), row_count));
  }
  std::vector<int32_t> GetPathToNode(int32_t leaf) const;
  void AcceptTreePath(int32_t leaf, bool with_ids);

  const CacheOptions* options;
  int64_t serial_number = 0;  // Identifies the sequence. Unlike an id, it is never reused.
  std::string scope;
  RopeMode rope_mode;
  int32_t max_tokens;
  int32_t rope_offset = 0;
  int32_t rope_rows;
  bool custom_positions;
  uint64_t weights_hash;
  uint64_t root_hash;
  std::vector<ReferenceRow> prompt;

  std::vector<ReferenceRow> rows;
  int32_t length = 0;
  int32_t max_length_reached = 0;
  int32_t cached_tokens = 0;
  int32_t shared_tokens = 0;
  bool failed = false;
  bool released = false;
  bool indexable = true;
  Window window;
  int32_t dropped_token_count = 0;
  std::vector<int32_t> tree;  // The parent of each node of the open tree.
  // The first row of the accepted path that compaction has not yet moved.
  std::optional<int32_t> first_unmoved_row;
  std::vector<UndoRecord> undo_records;
  std::set<StepId> unfinished_steps;
  WorkerGroupId worker_group = {};

 private:
  int32_t ComputeNextPosition(int32_t row_count) const;
  std::vector<uint64_t> HashPrefixes(const std::vector<ReferenceRow>& source_rows,
                                     int32_t count) const;
};

}  // namespace kvkeep
