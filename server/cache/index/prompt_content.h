// The data of a Prompt, and the computation of page keys from it.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "absl/types/span.h"
#include "server/cache/base/page_key.h"
#include "server/cache/base/windows.h"

namespace kvkeep {

// Tokens [begin, begin + length) are placeholders for the media content that `digest` identifies.
struct MediaSpan {
  int32_t begin = 0;
  int32_t length = 0;
  std::string digest;
};

// The leading part of a prompt that still applies to a sequence after truncations.
struct PromptPrefix {
  int32_t tokens = 0;
  int32_t position_shift = 0;  // Position minus index, for each token after the prefix.
};

struct PromptContent {
  int32_t length() const { return static_cast<int32_t>(tokens.size()); }
  // Returns the prefix of `token_count` tokens. Takes linear time if there are custom positions.
  PromptPrefix ComputePrefix(int32_t token_count) const;
  // Returns the position on `axis` of token `token_index` in a sequence that starts with `prefix`.
  int32_t GetPosition(PromptPrefix prefix, int32_t axis, int32_t token_index) const {
    if (token_index >= prefix.tokens || positions.empty()) {
      return token_index + prefix.position_shift;
    }
    return positions[axis * tokens.size() + token_index];
  }
  // Returns the key of the page that starts at token `begin` and contains `token_ids`. `parent` is
  // the key of the preceding page.
  PageKey ComputePageKey(PromptPrefix prefix, const PageKey& parent, int32_t begin,
                         absl::Span<const uint32_t> token_ids) const;

  std::vector<uint32_t> tokens;
  std::vector<MediaSpan> media;    // Sorted by `begin`.
  std::vector<int32_t> positions;  // Empty, or [position_axes, tokens].
  int32_t position_axes = 1;
  PromptPrefix full_prefix;  // Equals ComputePrefix(length()).

  ScopeTag scope = {};
  RopeMode rope_mode = RopeMode::kNormal;
  Window window;
  int32_t max_tokens = 0;
  int32_t rope_offset = 0;  // The first row of the prompt's RoPE table variant.
  int32_t rope_rows = 0;    // The row count of that variant.

  PageKey root_key;  // The parent key of the first page.
  // The key of each full page. If the prompt has a window, only the pages within the first
  // `window.tokens` tokens have keys.
  std::vector<PageKey> keys;
  // A key list has an engine's keys, which are independent of each other, instead of a chain over
  // `tokens`. Its `tokens` and `media` are optional, and its other settings are unused.
  bool is_key_list = false;
  int32_t key_list_token_count = 0;  // The number of keys times the page size.
};

}  // namespace kvkeep
