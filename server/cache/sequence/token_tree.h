// The draft tokens of speculative decoding, from which the scheduler accepts one path.
#pragma once

#include <cstdint>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "server/cache/base/archive.h"

namespace kvkeep {

// Node i is stored in row base_row() + i of the sequence. A tree may grow over several steps.
class TokenTree {
 public:
  struct Path {
    std::vector<int32_t> nodes;       // The node indices, from the root to the leaf.
    std::vector<uint32_t> token_ids;  // The known token ids of the leading `nodes`.
  };

  bool is_open() const { return !parents_.empty(); }
  int32_t size() const { return static_cast<int32_t>(parents_.size()); }
  int32_t base_row() const { return base_row_; }
  absl::Span<const int32_t> parents() const { return parents_; }
  int32_t depth(int32_t node) const { return depths_[node]; }

  // Validates new nodes with the given `parents`, and returns their maximum depth.
  absl::StatusOr<int32_t> ValidateNodes(absl::Span<const int32_t> parents) const;
  // Appends nodes that passed ValidateNodes. The first appended node is stored in `row`.
  void AppendNodes(int32_t row, absl::Span<const int32_t> parents);
  // Records the token ids of the nodes from `row` on. Does nothing if an earlier id is unknown.
  void AppendTokenIds(int32_t row, absl::Span<const uint32_t> token_ids);
  // Removes the nodes from `row` on.
  void TruncateNodes(int32_t row);

  // Returns the path to `leaf`, which is empty for -1. `token_ids` is empty, or has one id for each
  // node of the path; an id that differs from a recorded one is rejected.
  absl::StatusOr<Path> GetPathToLeaf(int32_t leaf, absl::Span<const uint32_t> token_ids) const;

  void SerializeState(Archive& archive);

 private:
  std::vector<int32_t> parents_;
  std::vector<int32_t> depths_;
  std::vector<uint32_t> token_ids_;
  int32_t base_row_ = 0;
};

}  // namespace kvkeep
