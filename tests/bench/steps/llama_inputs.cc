#include "tests/bench/steps/llama_inputs.h"

#include <bit>
#include <cmath>
#include <vector>

#include "kernels/base/status_macros.h"

namespace kvkeep {
namespace {

constexpr double kTheta = 500000;
constexpr int64_t kPeriod = 1000003;  // The input values repeat with this prime period.
constexpr int64_t kShiftElements = 128;

// Returns a pseudorandom value in [-1, 1] that bf16 represents exactly.
float ComputeInputValue(int64_t element) {
  const uint64_t index = element % kPeriod;
  return static_cast<float>((index * index * 0x9E3779B97F4A7C15U) >> 56) / 128 - 1;
}

}  // namespace

v1::PoolSpec LlamaInputs::MakePoolSpec(int32_t pages, int32_t max_tokens) {
  v1::PoolSpec spec;
  v1::ModelShape& shape = *spec.mutable_shape();
  shape.set_layers(kLayers);
  shape.set_q_heads(kQHeads);
  shape.set_kv_heads(kKvHeads);
  shape.set_head_dim(kHeadDim);
  shape.set_rotary_dim(kHeadDim);
  shape.set_theta(kTheta);
  spec.set_pairing(v1::PAIRING_HALF);
  spec.set_dtype("bf16");
  spec.set_page_tokens(16);
  spec.set_pages(pages);
  spec.set_max_tokens(max_tokens);
  return spec;
}

absl::StatusOr<LlamaInputs> LlamaInputs::Create(Device& device, int64_t tokens, Stream stream) {
  std::vector<uint16_t> period(kPeriod);
  for (int64_t i = 0; i < kPeriod; ++i) {
    period[i] = std::bit_cast<uint32_t>(ComputeInputValue(i)) >> 16;
  }
  const int64_t period_bytes = kPeriod * sizeof(uint16_t);
  const int64_t periods = tokens * kStoredTokenBytes / period_bytes + 2;

  LlamaInputs inputs;
  inputs.device_ = device.id();
  KVKEEP_ASSIGN_OR_RETURN(inputs.memory_, device.AllocateMemory(periods * period_bytes));
  char* const base = inputs.memory_.as<char>();
  KVKEEP_RETURN_IF_ERROR(device.CopyMemory(base, period.data(), period_bytes, stream));
  for (int64_t i = 1; i < periods; ++i) {
    KVKEEP_RETURN_IF_ERROR(device.CopyMemory(base + i * period_bytes, base, period_bytes, stream));
  }
  KVKEEP_ASSIGN_OR_RETURN(inputs.q_memory_, device.AllocateMemory(kLayers * kMaxQTokens * kQHeads *
                                                                  kHeadDim * sizeof(uint16_t)));
  KVKEEP_RETURN_IF_ERROR(
      device.CopyMemory(inputs.q_memory_.data(), base, inputs.q_memory_.bytes(), stream));
  KVKEEP_RETURN_IF_ERROR(device.SynchronizeStream(stream));
  return inputs;
}

void LlamaInputs::ResetValues(int64_t tokens, bool with_q) {
  shift_ += kShiftElements;
  tokens_ = tokens;
  with_q_ = with_q;
}

RopeAppendArgs LlamaInputs::GetLayerArgs(int layer) const {
  const Tensor kv = Tensor::Dense(memory_.as<uint16_t>() + shift_, DType::kBFloat16, device_,
                                  {kLayers, 2, tokens_, kKvHeads, kHeadDim})
                        .Select(0, layer);
  const Tensor q = Tensor::Dense(q_memory_.data(), DType::kBFloat16, device_,
                                 {kLayers, tokens_, kQHeads, kHeadDim});
  return {.q = with_q_ ? q.Select(0, layer) : Tensor(), .k = kv.Select(0, 0), .v = kv.Select(0, 1)};
}

absl::Status LlamaInputs::VerifyRow(const client::Sequence& sequence, int32_t position,
                                    int64_t token) const {
  constexpr int64_t kRowElements = kKvHeads * kHeadDim;
  constexpr int64_t kPairs = kHeadDim / 2;
  for (int layer = 0; layer < kLayers; ++layer) {
    KVKEEP_ASSIGN_OR_RETURN(const client::KeysAndValues row,
                            sequence.Read(layer, {position, position + 1, DType::kFloat32}));
    const RopeAppendArgs args = GetLayerArgs(layer);
    const int64_t k = args.k.as<uint16_t>() - memory_.as<uint16_t>() + token * kRowElements;
    const int64_t v = args.v.as<uint16_t>() - memory_.as<uint16_t>() + token * kRowElements;
    for (int64_t i = 0; i < kRowElements; ++i) {
      const double inverse_frequency = std::pow(kTheta, -static_cast<double>(i % kPairs) / kPairs);
      const double angle = with_q_ ? position * inverse_frequency : 0;
      const double paired_value = i % kHeadDim < kPairs ? -ComputeInputValue(k + i + kPairs)
                                                        : ComputeInputValue(k + i - kPairs);
      const double key =
          ComputeInputValue(k + i) * std::cos(angle) + paired_value * std::sin(angle);
      const bool matches = std::abs(row.keys.tensor.as<float>()[i] - key) < 1.0 / 128 &&
                           row.values.tensor.as<float>()[i] == ComputeInputValue(v + i);
      if (!matches) {
        return Internal(
            "the stored key or value differs from the input at layer %d, position %d, element %d",
            layer, position, i);
      }
    }
  }
  return absl::OkStatus();
}

}  // namespace kvkeep
