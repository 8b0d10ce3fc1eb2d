#include "server/cache/sequence/token_tree.h"

#include <algorithm>
#include <array>

#include "kernels/base/status_macros.h"
#include "server/cache/base/limits.h"

namespace kvkeep {

absl::StatusOr<int32_t> TokenTree::ValidateNodes(absl::Span<const int32_t> parents) const {
  if (size() + parents.size() > kMaxTreeNodes) {
    return InvalidArgument("the tree would have %d nodes; the limit is %d", size() + parents.size(),
                           kMaxTreeNodes);
  }
  std::array<int32_t, kMaxTreeNodes> depths;
  std::ranges::copy(depths_, depths.begin());
  int32_t node = size();
  int32_t max_depth = 0;
  for (const int32_t parent : parents) {
    if (parent < -1 || parent >= node) {
      return InvalidArgument("tree node %d has parent %d; it must be an earlier node, or -1", node,
                             parent);
    }
    depths[node] = parent < 0 ? 0 : depths[parent] + 1;
    max_depth = std::max(max_depth, depths[node++]);
  }
  return max_depth;
}

void TokenTree::AppendNodes(int32_t row, absl::Span<const int32_t> parents) {
  if (!is_open()) base_row_ = row;
  parents_.append_range(parents);
  for (const int32_t parent : parents) depths_.push_back(parent < 0 ? 0 : depths_[parent] + 1);
}

void TokenTree::AppendTokenIds(int32_t row, absl::Span<const uint32_t> token_ids) {
  if (row - base_row_ == std::ssize(token_ids_)) token_ids_.append_range(token_ids);
}

void TokenTree::TruncateNodes(int32_t row) {
  const size_t node_count = std::clamp(row - base_row_, 0, size());
  parents_.resize(node_count);
  depths_.resize(node_count);
  token_ids_.resize(std::min(token_ids_.size(), node_count));
}

absl::StatusOr<TokenTree::Path> TokenTree::GetPathToLeaf(
    int32_t leaf, absl::Span<const uint32_t> token_ids) const {
  if (leaf < -1 || leaf >= size()) {
    return InvalidArgument("leaf %d is not -1 or one of the tree's %d nodes", leaf, size());
  }
  Path path;
  path.nodes.resize(leaf < 0 ? 0 : depth(leaf) + 1);
  for (int32_t node = leaf; node >= 0; node = parents_[node]) path.nodes[depth(node)] = node;
  if (!token_ids.empty() && token_ids.size() != path.nodes.size()) {
    return InvalidArgument("the path to leaf %d has %d nodes, but %d ids were given", leaf,
                           path.nodes.size(), token_ids.size());
  }
  for (const int32_t node : path.nodes) {
    if (node >= std::ssize(token_ids_)) break;
    if (!token_ids.empty() && token_ids[depth(node)] != token_ids_[node]) {
      return InvalidArgument("token id %d for tree node %d differs from its committed id, %d",
                             token_ids[depth(node)], node, token_ids_[node]);
    }
    path.token_ids.push_back(token_ids_[node]);
  }
  if (!token_ids.empty()) path.token_ids.assign_range(token_ids);
  return path;
}

void TokenTree::SerializeState(Archive& archive) {
  std::vector<int32_t> parents = parents_;
  archive.SerializeInt(base_row_);
  archive.SerializeArray(parents);
  archive.SerializeArray(token_ids_);
  if (!archive.is_loading()) return;
  archive.CheckCondition(token_ids_.size() <= parents.size(),
                         "a token tree has %d token ids for %d nodes", token_ids_.size(),
                         parents.size());
  if (archive.CheckStatus(ValidateNodes(parents).status())) AppendNodes(base_row_, parents);
}

}  // namespace kvkeep
