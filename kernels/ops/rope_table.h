// Builds the cos/sin table that the RoPE kernels read.
#pragma once

#include <cstdint>

#include "absl/status/status.h"
#include "absl/types/span.h"
#include "kernels/base/tensor.h"

namespace kvkeep {

struct RopeTableArgs {
  absl::Span<const double> inv_freq;  // The inverse frequency of each rotary pair.
  // The LongRoPE divisor of each pair's frequency. The span is empty for other RoPE types.
  absl::Span<const double> extension_factors;
  double attention_factor = 1;  // Multiplies every cosine and sine.
  int64_t first_position = 0;   // The position of row 0.
  // float32 [rows, 2 * pairs] on the host. Each row receives its position's cosines, then its
  // sines.
  Tensor table;
};

// Fills `args.table`. Angles are float64, and each entry is rounded once. An entry depends only on
// its position and frequency, so a table may be filled in several calls.
absl::Status FillRopeTable(const RopeTableArgs& args);

}  // namespace kvkeep
