#include "client/examples/demo/models.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <complex>
#include <numbers>

namespace kvkeep::demo {
namespace {

constexpr double kTwoPi = 2 * std::numbers::pi;

// Interpolates each RoPE frequency with its value divided by `factor`. `get_weight(pair,
// frequency)` returns the weight of the divided value.
template <typename WeightFunction>
std::vector<double> ComputeScaledFrequencies(int pair_count, double theta, double factor,
                                             WeightFunction get_weight) {
  std::vector<double> frequencies;
  for (int pair = 0; pair < pair_count; ++pair) {
    const double frequency = std::pow(theta, -static_cast<double>(pair) / pair_count);
    const double weight = std::clamp(get_weight(pair, frequency), 0.0, 1.0);
    frequencies.push_back(frequency * (1 - weight + weight / factor));
  }
  return frequencies;
}

std::vector<double> ComputeLlama3Frequencies() {
  return ComputeScaledFrequencies(64, 500000, 8, [](int, double frequency) {
    return (4 - 8192 * frequency / kTwoPi) / (4 - 1);
  });
}

std::vector<double> ComputeYarnFrequencies() {
  const auto find_pair_index = [](double rotation_count) {
    return 32 * std::log(4096 / (rotation_count * kTwoPi)) / std::log(10000);
  };
  const double first = std::floor(find_pair_index(32));
  const double last = std::ceil(find_pair_index(1));
  return ComputeScaledFrequencies(
      32, 10000, 40, [=](int pair, double) { return (pair - first) / (last - first); });
}

double Bf16ToDouble(uint16_t bf16) { return std::bit_cast<float>(uint32_t{bf16} << 16); }

}  // namespace

const std::vector<Model>& GetModels() {
  static const auto& models = *new std::vector<Model>{
      {"Llama-3.1-8B", "llama",
       R"({"model_type": "llama", "num_hidden_layers": 32, "hidden_size": 4096,
           "num_attention_heads": 32, "num_key_value_heads": 8, "torch_dtype": "bfloat16",
           "max_position_embeddings": 131072, "rope_theta": 500000,
           "rope_scaling": {"rope_type": "llama3", "factor": 8, "low_freq_factor": 1,
                            "high_freq_factor": 4, "original_max_position_embeddings": 8192}})",
       32, 128, false, ComputeLlama3Frequencies()},
      {"DeepSeek-V3", "deepseek",
       R"({"model_type": "deepseek_v3", "num_hidden_layers": 61, "hidden_size": 7168,
           "num_attention_heads": 128, "kv_lora_rank": 512, "qk_nope_head_dim": 128,
           "qk_rope_head_dim": 64, "torch_dtype": "bfloat16", "max_position_embeddings": 163840,
           "rope_theta": 10000,
           "rope_scaling": {"type": "yarn", "factor": 40, "beta_fast": 32, "beta_slow": 1,
                            "mscale": 1, "mscale_all_dim": 1,
                            "original_max_position_embeddings": 4096}})",
       128, 64, true, ComputeYarnFrequencies()}};
  return models;
}

void GenerateActivations(Token token, TensorKind part, absl::Span<uint16_t> row) {
  uint64_t state = token.identity;
  const auto mix = [&state](uint64_t value) {
    state = (state ^ (state >> 29) ^ value) * 0x9E3779B97F4A7C15 + 1;
  };
  mix(token.position);
  mix(token.layer);
  mix(static_cast<uint64_t>(part));
  for (uint16_t& value : row) {
    mix(0);
    value = 0x3F00 | (state >> 48 & 0x80FF);  // A magnitude from 0.5 to 2, with a random sign.
  }
}

int64_t CountMismatches(const Model& model, Token token, TensorKind part, int32_t dim,
                        absl::Span<const uint16_t> actual) {
  std::vector<uint16_t> raw(actual.size());
  GenerateActivations(token, part, absl::MakeSpan(raw));
  std::vector<double> expected(raw.size());
  std::transform(raw.begin(), raw.end(), expected.begin(), Bf16ToDouble);
  const int pair_count = part == TensorKind::kValue ? 0 : model.inv_freq.size();
  for (int pair = 0; pair < pair_count; ++pair) {
    const std::complex rotation = std::polar(1.0, token.position * model.inv_freq[pair]);
    // DeepSeek pairs adjacent elements at the end of a head, and Llama pairs a head's two halves.
    const int first = model.mla ? dim - 2 * pair_count + 2 * pair : pair;
    const int second = first + (model.mla ? 1 : pair_count);
    for (size_t head = 0; head < expected.size(); head += dim) {
      const std::complex rotated =
          rotation * std::complex(expected[head + first], expected[head + second]);
      expected[head + first] = rotated.real();
      expected[head + second] = rotated.imag();
    }
  }
  int64_t mismatch_count = 0;
  for (size_t i = 0; i < actual.size(); ++i) {
    // The tolerance is half a bf16 ulp, plus the error of float32 frequencies at these positions.
    mismatch_count +=
        !(std::abs(Bf16ToDouble(actual[i]) - expected[i]) <= std::abs(expected[i]) / 256 + 1e-4);
  }
  return mismatch_count;
}

}  // namespace kvkeep::demo
