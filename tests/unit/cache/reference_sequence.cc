#include "tests/unit/cache/reference_sequence.h"

#include <algorithm>
#include <functional>

#include "tests/unit/cache/fake_attention.h"

namespace kvkeep {
namespace {

uint64_t HashRowInput(const ReferenceRow& row, uint64_t weights_hash) {
  uint64_t input = CombineHashes(CombineHashes(weights_hash, row.token), row.media);
  for (const int32_t position : row.position) input = CombineHashes(input, position);
  return input;
}

}  // namespace

ReferenceSequence::ReferenceSequence(const CacheOptions& pool_options, const PromptSpec& spec)
    : options(&pool_options),
      scope(spec.scope),
      rope_mode(spec.rope_mode.value_or(pool_options.rope_mode)),
      max_tokens(spec.max_tokens ? spec.max_tokens : pool_options.max_tokens),
      rope_rows(pool_options.max_tokens),
      custom_positions(!spec.positions.empty()),
      window(spec.window) {
  if (pool_options.table_rows.size() == 2) {
    const bool is_long = max_tokens > pool_options.table_rows[0];
    rope_offset = is_long ? pool_options.table_rows[0] : 0;
    rope_rows = pool_options.table_rows[is_long];
  }
  weights_hash = CombineHashes(
      CombineHashes(std::hash<std::string>()(scope), static_cast<int>(rope_mode)), rope_offset);
  root_hash =
      CombineHashes(CombineHashes(CombineHashes(weights_hash, window.tokens), window.sink_tokens),
                    window.relative_positions);
  prompt.resize(spec.tokens.size());
  for (const MediaSpan& span : spec.media) {
    std::for_each_n(prompt.begin() + span.begin, span.length, [&](ReferenceRow& row) {
      row.media = CombineHashes(CombineHashes(std::hash<std::string>()(span.digest), span.begin),
                                span.length);
    });
  }
  for (int32_t i = 0; i < std::ssize(prompt); ++i) {
    prompt[i].token = spec.tokens[i];
    prompt[i].has_known_id = true;
    for (int32_t axis = 0; axis < 3; ++axis) {
      prompt[i].position[axis] =
          custom_positions ? spec.positions[axis % pool_options.position_axes * prompt.size() + i]
                           : i;
    }
    prompt[i].input = HashRowInput(prompt[i], weights_hash);
  }
}

int32_t ReferenceSequence::GetTokenCount(const BatchEntry& entry) const {
  return entry.clip_to_prompt ? std::min<int32_t>(entry.count, std::ssize(prompt) - reserved())
                              : entry.count;
}

bool ReferenceSequence::CanExtend(const BatchEntry& entry) const {
  const int32_t count = GetTokenCount(entry);
  if (failed || count <= 0) return false;
  ReferenceSequence extended = *this;
  if (entry.parents.empty() ? !tree.empty()
                            : window.tokens || rope_mode == RopeMode::kInline || options->mla ||
                                  std::ssize(entry.parents) != count) {
    return false;
  }
  for (int32_t i = 0; i < count; ++i) {
    std::optional<int32_t> parent;
    int32_t index =
        extended.reserved() - (window.relative_positions ? CountDroppedTokens(reserved()) : 0);
    if (!entry.parents.empty()) {
      parent = entry.parents[i];
      if (*parent < -1 || *parent >= std::ssize(extended.tree)) return false;
      index = tree_base() + extended.GetPathToNode(*parent).size();
    }
    extended.AppendRow(0, parent, CountDroppedTokens(reserved()));
    if (index >= max_tokens || extended.rows.back().position[0] >= rope_rows) return false;
  }
  return true;
}

std::optional<bool> ReferenceSequence::CanRewindTo(int32_t row_count) const {
  if (row_count < 0 || row_count > length ||
      (row_count > window.sink_tokens && IsRowDropped(row_count, dropped_token_count)))
    return false;
  for (const GroupOptions& group : options->groups) {
    for (int32_t key = 0; key <= row_count && row_count > 0; ++key) {
      if (AttendsTo(group, row_count, key) && !AttendsTo(group, max_length_reached, key)) {
        return std::nullopt;
      }
    }
  }
  return true;
}

std::vector<uint64_t> ReferenceSequence::HashPrefixes(const std::vector<ReferenceRow>& source_rows,
                                                      int32_t count) const {
  std::vector<uint64_t> prefixes;
  uint64_t prefix = root_hash;
  for (int32_t i = 0; i < count && source_rows[i].has_known_id && source_rows[i].is_indexable;
       ++i) {
    prefix = CombineHashes(prefix, source_rows[i].input);
    if ((i + 1) % options->page_tokens == 0) prefixes.push_back(prefix);
  }
  return prefixes;
}

std::vector<uint64_t> ReferenceSequence::HashFinalizedPrefixes() const {
  int32_t settled = std::min({length, tree_base(), first_unmoved_row.value_or(length)});
  for (const UndoRecord& debt : undo_records) {
    settled = std::min(settled, debt.first_unmoved_row.value_or(debt.begin));
  }
  return HashPrefixes(rows, indexable ? settled : 0);
}

std::vector<uint64_t> ReferenceSequence::HashPromptPrefixes() const {
  return HashPrefixes(prompt,
                      std::min<int32_t>(prompt.size(), window.tokens ? window.tokens : INT32_MAX));
}

int32_t ReferenceSequence::ComputeNextPosition(int32_t row_count) const {
  int32_t next_position = 0;
  for (int32_t i = 0; i < row_count; ++i) {
    next_position = std::max(next_position, std::ranges::max(rows[i].position) + 1);
  }
  return next_position;
}

void ReferenceSequence::AppendRow(uint32_t token, std::optional<int32_t> parent,
                                  int32_t dropped_count) {
  const int32_t base = tree_base();
  const std::vector<int32_t> ancestors = GetPathToNode(parent.value_or(-1));
  const auto depth = static_cast<int32_t>(ancestors.size());
  ReferenceRow row =
      !parent && base < std::ssize(prompt) ? prompt[base] : ReferenceRow{.token = token};
  if (window.relative_positions) {
    row.position.fill(base - dropped_count);
  } else if (!row.has_known_id) {
    row.position.fill(ComputeNextPosition(base) + depth);
  }
  row.input = HashRowInput(row, weights_hash);
  row.is_indexable = window.tokens == 0 || (dropped_count == 0 && base < window.tokens);
  for (int32_t group = 0; group < std::ssize(options->groups); ++group) {
    uint64_t sum = 0;
    for (int32_t key = 0; key < base + depth; ++key) {
      if (IsRowDropped(key, dropped_count) ||
          !AttendsTo(options->groups[group], base + depth, key)) {
        continue;
      }
      sum += rows[key < base ? key : base + ancestors[key - base]].values[group];
    }
    row.values[group] = ComputeRowValue(row.input, group, sum);
  }
  rows.push_back(row);
  if (parent) tree.push_back(*parent);
}

void ReferenceSequence::RewindTo(int32_t row_count) {
  tree.resize(std::max(0, row_count - tree_base()));
  rows.resize(row_count);
  length = std::min(length, row_count);
  shared_tokens = std::min(shared_tokens, row_count - row_count % options->page_tokens);
  for (; !undo_records.empty() && undo_records.back().begin >= row_count; undo_records.pop_back()) {
    if (undo_records.back().first_unmoved_row) {
      first_unmoved_row = undo_records.back().first_unmoved_row;
    }
  }
  if (first_unmoved_row && *first_unmoved_row >= row_count) first_unmoved_row.reset();
  if (row_count <= window.sink_tokens) dropped_token_count = 0;
}

std::vector<int32_t> ReferenceSequence::GetPathToNode(int32_t leaf) const {
  std::vector<int32_t> path;
  for (; leaf >= 0; leaf = tree[leaf]) path.insert(path.begin(), leaf);
  return path;
}

void ReferenceSequence::AcceptTreePath(int32_t leaf, bool with_ids) {
  const int32_t base = tree_base();
  int32_t row = base;
  for (const int32_t node : GetPathToNode(leaf)) {
    if (base + node != row && !first_unmoved_row) first_unmoved_row = row;
    rows[row] = rows[base + node];
    rows[row++].has_known_id |= with_ids;
  }
  for (UndoRecord& debt : undo_records) debt.begin = std::min(debt.begin, base);
  tree.clear();
  RewindTo(row);
  TruncatePrompt(base);
}

}  // namespace kvkeep
