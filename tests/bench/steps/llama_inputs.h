// Synthetic bf16 q, k and v tensors for Llama-3.1-8B's layers, and verification of the stored rows.
#pragma once

#include <cstdint>

#include "client/cpp/pool.h"
#include "kernels/device/device.h"
#include "kernels/ops/rope_append.h"

namespace kvkeep {

class LlamaInputs {
 public:
  static constexpr int kLayers = 32;
  static constexpr int64_t kQHeads = 32;
  static constexpr int64_t kKvHeads = 8;
  static constexpr int64_t kHeadDim = 128;
  static constexpr int64_t kMaxQTokens = 256;
  static constexpr int64_t kStoredTokenBytes = kKvHeads * kHeadDim * 2 * 2 * kLayers;

  static v1::PoolSpec MakePoolSpec(int32_t pages, int32_t max_tokens);
  // Allocates k and v for `tokens` tokens, and q for kMaxQTokens tokens.
  static absl::StatusOr<LlamaInputs> Create(Device& device, int64_t tokens, Stream stream);

  // Selects new values for k and v, so that rows from an earlier case cannot pass VerifyRow.
  void ResetValues(int64_t tokens, bool with_q);
  RopeAppendArgs GetLayerArgs(int layer) const;
  const void* data() const { return memory_.data(); }

  // Compares the sequence's row at `position` with input row `token`, in every layer. If the inputs
  // include q, the stored keys must have RoPE applied.
  absl::Status VerifyRow(const client::Sequence& sequence, int32_t position, int64_t token) const;

 private:
  DeviceId device_;
  DeviceResource memory_;
  DeviceResource q_memory_;
  int64_t shift_ = 0;
  int64_t tokens_ = 0;
  bool with_q_ = false;
};

}  // namespace kvkeep
