// The two kinds of attention window: that of a layer group (GroupOptions), and that of a single
// sequence (Window).
#pragma once

#include <algorithm>
#include <cstdint>

#include "absl/status/status.h"
#include "server/cache/base/types.h"

namespace kvkeep {

class Archive;

// A sequence with a window retains its first `sink_tokens` and its last `tokens - sink_tokens`.
struct Window {
  int32_t tokens = 0;  // 0 means that the sequence has no window.
  int32_t sink_tokens = 0;
  // If true, positions count only the retained tokens, so the RoPE table does not limit the
  // sequence length. Requires RopeMode::kInline.
  bool relative_positions = false;
};

// Returns the index of the first token that the layers of `group` attend to for `query_index`.
inline int32_t GetFirstAttendedToken(const GroupOptions& group, int32_t query_index) {
  switch (group.kind) {
    case GroupOptions::Kind::kSliding:
      return std::max(0, query_index - group.window_tokens + 1);
    case GroupOptions::Kind::kChunked:
      return query_index - query_index % group.window_tokens;
    case GroupOptions::Kind::kFull:
      break;
  }
  return 0;
}

bool HasWindowedGroup(const CacheOptions& options);

// Returns kInvalidArgument unless a sequence with the given properties can use `window`.
absl::Status ValidateWindow(const CacheOptions& options, const Window& window, RopeMode rope_mode,
                            bool has_custom_positions);

void SerializeWindow(Archive& archive, Window& window);

}  // namespace kvkeep
