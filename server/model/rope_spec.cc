#include "server/model/rope_spec.h"

#include <cmath>
#include <utility>

namespace kvkeep {

const char* GetName(RopeType type) {
  constexpr const char* kNames[] = {"default", "linear", "dynamic", "yarn", "longrope", "llama3"};
  return kNames[std::to_underlying(type)];
}

std::vector<double> ComputeBaseInvFreq(double theta, int32_t rotary_dim) {
  std::vector<double> inv_freq(rotary_dim / 2);
  for (int32_t i = 0; i < rotary_dim / 2; ++i) inv_freq[i] = std::pow(theta, -2.0 * i / rotary_dim);
  return inv_freq;
}

void RopeSpec::ApplyLongRope(absl::Span<const double> short_factors,
                             absl::Span<const double> long_factors, int32_t short_length_limit) {
  type = RopeType::kLongRope;
  switch_length = short_length_limit;
  beyond = base;
  for (size_t i = 0; i < base.inv_freq.size(); ++i) {
    base.inv_freq[i] /= short_factors[i];
    beyond.inv_freq[i] /= long_factors[i];
  }
}

RopeFrequencies RopeSpec::GetFrequencies(int64_t length) const {
  if (switch_length == 0 || length <= switch_length) return base;
  if (type == RopeType::kLongRope) return beyond;
  // Theta is multiplied by length_scale ^ (d / (d - 2)), so pair 0 keeps its frequency and the last
  // pair's frequency is divided by length_scale.
  const double length_scale = dynamic_factor * length / switch_length - (dynamic_factor - 1);
  RopeFrequencies scaled = base;
  const size_t pairs = scaled.inv_freq.size();
  for (size_t i = 1; i < pairs; ++i) {
    scaled.inv_freq[i] /= std::pow(length_scale, static_cast<double>(i) / (pairs - 1));
  }
  return scaled;
}

}  // namespace kvkeep
