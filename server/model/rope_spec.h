// The frequencies of one cos/sin table, as a function of the sequence length.
#pragma once

#include <cstdint>
#include <vector>

#include "absl/types/span.h"

namespace kvkeep {

enum class RopeType : uint8_t { kDefault, kLinear, kDynamic, kYarn, kLongRope, kLlama3 };

// Returns the config.json name: "default", "linear", "dynamic", "yarn", "longrope" or "llama3".
const char* GetName(RopeType type);

// Pair i is rotated by position * inv_freq[i]. Cosines and sines are multiplied by
// attention_factor.
struct RopeFrequencies {
  std::vector<double> inv_freq;
  double attention_factor = 1;

  friend bool operator==(const RopeFrequencies&, const RopeFrequencies&) = default;
};

// Bounds on theta and on the scaling factors, which keep every table entry finite.
inline constexpr double kMinRopeTheta = 1.001;
inline constexpr double kMaxRopeTheta = 1e15;
inline constexpr double kMinRopeFactor = 1e-6;
inline constexpr double kMaxRopeFactor = 1e6;

// Returns theta ^ (-2i / rotary_dim) for each pair i.
std::vector<double> ComputeBaseInvFreq(double theta, int32_t rotary_dim);

struct RopeSpec {
  RopeType type = RopeType::kDefault;
  RopeFrequencies base;       // The frequencies with all scaling applied.
  int32_t switch_length = 0;  // The maximum sequence length that uses `base`; 0 for no limit.
  RopeFrequencies beyond;     // For LongRoPE, the frequencies of longer sequences.
  double dynamic_factor = 1;  // For dynamic NTK, the factor that scales longer sequences.

  // Converts an unscaled table to LongRoPE. Each span has one frequency divisor for each pair.
  void ApplyLongRope(absl::Span<const double> short_factors, absl::Span<const double> long_factors,
                     int32_t short_length_limit);

  // Returns the frequencies for a sequence of `length` tokens.
  RopeFrequencies GetFrequencies(int64_t length) const;

  friend bool operator==(const RopeSpec&, const RopeSpec&) = default;
};

}  // namespace kvkeep
