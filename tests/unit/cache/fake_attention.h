// A fake model. As in real attention, the value of a row depends on its own input and on every row
// that it attends to, so one incorrect row changes all later rows.
#pragma once

#include <cstdint>

#include "server/cache/base/types.h"

namespace kvkeep {

inline constexpr uint64_t kPoison = 1;  // Represents NaN. No computed value equals it or 0.

inline uint64_t CombineHashes(uint64_t a, uint64_t b) {
  const uint64_t x = (a * 0x2545f4914f6cdd1d + b + 1) * 0xd6e8feb86659fd93;
  return x ^ (x >> 29);
}

inline uint64_t ComputeRowValue(uint64_t input, int32_t group, uint64_t attended_sum) {
  return CombineHashes(CombineHashes(input, group), attended_sum) | 2;
}

// Returns whether the token at index `query` attends to the token at index `key`.
inline bool AttendsTo(const GroupOptions& group, int32_t query, int32_t key) {
  if (group.kind == GroupOptions::Kind::kSliding) return query - key < group.window_tokens;
  if (group.kind == GroupOptions::Kind::kChunked) {
    return query / group.window_tokens == key / group.window_tokens;
  }
  return true;
}

}  // namespace kvkeep
