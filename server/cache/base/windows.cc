#include "server/cache/base/windows.h"

#include <algorithm>

#include "kernels/base/status_macros.h"
#include "server/cache/base/archive.h"

namespace kvkeep {

bool HasWindowedGroup(const CacheOptions& options) {
  return std::ranges::any_of(options.groups, [](const GroupOptions& group) {
    return group.kind != GroupOptions::Kind::kFull;
  });
}

absl::Status ValidateWindow(const CacheOptions& options, const Window& window, RopeMode rope_mode,
                            bool has_custom_positions) {
  if (window.sink_tokens < 0 || window.sink_tokens >= window.tokens) {
    return InvalidArgument(
        "a window includes its sink, so 0 <= sink < window is required; got sink=%d, window=%d",
        window.sink_tokens, window.tokens);
  }
  if (HasWindowedGroup(options)) {
    return InvalidArgument(
        "cannot set a sequence window of %d tokens: the pool's layers have windows", window.tokens);
  }
  if (window.relative_positions && rope_mode != RopeMode::kInline) {
    return InvalidArgument(
        "relative_positions requires inline RoPE, but the sequence has rope_mode=%s",
        rope_mode == RopeMode::kNone ? "none" : "normal");
  }
  if (window.relative_positions && has_custom_positions) {
    return InvalidArgument(
        "relative_positions=true requires a prompt with an empty positions field");
  }
  return absl::OkStatus();
}

void SerializeWindow(Archive& archive, Window& window) {
  archive.SerializeInt(window.tokens, 0, INT32_MAX);
  archive.SerializeInt(window.sink_tokens, 0, std::max(0, window.tokens - 1));
  archive.SerializeBools(window.relative_positions);
}

}  // namespace kvkeep
