#include "server/cache/index/prompt_content.h"

#include <algorithm>

namespace kvkeep {
namespace {

// Tags that separate the kinds of extra key. The values are part of stored page keys.
enum ExtraKeyTag : int32_t { kMediaTag, kPositionsTag };

void AddMediaToKey(const PromptContent& prompt, int32_t begin, int32_t end,
                   ExtraKeyBuilder& builder) {
  auto span = std::ranges::partition_point(
      prompt.media, [&](const MediaSpan& media) { return media.begin + media.length <= begin; });
  for (; begin < end && span != prompt.media.end() && span->begin < end; ++span) {
    builder.AddInt(kMediaTag).AddInt(span->begin).AddInt(span->length).AddString(span->digest);
    builder.AddInt(std::min(span->begin + span->length, end));
  }
}

// Adds nothing if every position equals its token's index, so explicit default positions and
// implicit ones produce the same key.
void AddPositionsToKey(const PromptContent& prompt, PromptPrefix prefix, int32_t begin, int32_t end,
                       ExtraKeyBuilder& builder) {
  bool has_custom_position = false;
  for (int32_t axis = 0; axis < prompt.position_axes; ++axis) {
    for (int32_t i = begin; i < end && !has_custom_position; ++i) {
      has_custom_position = prompt.GetPosition(prefix, axis, i) != i;
    }
  }
  if (!has_custom_position) return;
  builder.AddInt(kPositionsTag);
  for (int32_t axis = 0; axis < prompt.position_axes; ++axis) {
    for (int32_t i = begin; i < end; ++i) builder.AddInt(prompt.GetPosition(prefix, axis, i));
  }
}

}  // namespace

PromptPrefix PromptContent::ComputePrefix(int32_t token_count) const {
  if (positions.empty() || token_count == 0) return {.tokens = token_count};
  int32_t max_position = 0;
  for (int32_t axis = 0; axis < position_axes; ++axis) {
    const int32_t* first = &positions[axis * tokens.size()];
    max_position = std::max(max_position, *std::max_element(first, first + token_count));
  }
  return {.tokens = token_count, .position_shift = max_position + 1 - token_count};
}

PageKey PromptContent::ComputePageKey(PromptPrefix prefix, const PageKey& parent, int32_t begin,
                                      absl::Span<const uint32_t> token_ids) const {
  if (media.empty() && positions.empty()) return HashPageTokens(parent, token_ids);
  const int32_t end = begin + static_cast<int32_t>(token_ids.size());
  ExtraKeyBuilder builder;
  AddMediaToKey(*this, begin, std::min(end, prefix.tokens), builder);
  if (!positions.empty()) AddPositionsToKey(*this, prefix, begin, end, builder);
  return HashPageTokens(builder.empty() ? parent : builder.BuildKey(parent), token_ids);
}

}  // namespace kvkeep
