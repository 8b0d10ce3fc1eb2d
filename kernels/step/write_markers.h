// Write markers verify that a step's appends wrote every layer. Each append stores a marker in its
// layer's word of device memory, and the step epilogue checks and clears the markers. The check
// therefore also covers appends that a CUDA graph replays.
#pragma once

#include <cstdint>

#include "kernels/ops/internal/indices.h"

namespace kvkeep {

enum class WriteKind : uint8_t {
  kLayerWithoutRope,
  kRotated,          // RopeAppend, for a step in RoPE mode "normal".
  kRotationSkipped,  // RopeAppend, for a step in another mode.
  kPlain,            // Append: the caller supplied the keys as they are stored.
};

inline constexpr int32_t kWriteKindCount = 4;
inline constexpr int64_t kMaxMarkedRows = INT32_MAX / kWriteKindCount;

// Returns the marker of an append of `row_count` rows. A marker of 0 means that nothing was
// written.
KVKEEP_HD int32_t EncodeWriteMarker(int64_t row_count, WriteKind kind) {
  return static_cast<int32_t>(row_count < kMaxMarkedRows ? row_count : kMaxMarkedRows) *
             kWriteKindCount +
         static_cast<int32_t>(kind);
}

// Checks one layer's marker against a step of `token_count` tokens. `applies_rope` is true if the
// step's RoPE mode is "normal".
KVKEEP_HD ops::Fault CheckWriteMarker(int32_t marker, int32_t token_count, bool applies_rope) {
  if (marker / kWriteKindCount < token_count) return ops::Fault::kUnwrittenLayer;
  const auto kind = static_cast<WriteKind>(marker % kWriteKindCount);
  if (kind == (applies_rope ? WriteKind::kRotationSkipped : WriteKind::kRotated)) {
    return ops::Fault::kOtherRopeMode;
  }
  return applies_rope && kind == WriteKind::kPlain ? ops::Fault::kUnrotatedKeys : ops::Fault::kNone;
}

}  // namespace kvkeep
