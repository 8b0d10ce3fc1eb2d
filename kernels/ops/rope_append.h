// Rotates q and k, and appends k and v to a paged cache, in one pass over the data.
#pragma once

#include <cstdint>

#include "absl/status/status.h"
#include "kernels/base/tensor.h"
#include "kernels/ops/append_args.h"
#include "kernels/ops/error_flag.h"

namespace kvkeep {

// All tensors must be on one device. The last dimension has stride 1; other strides are arbitrary.
// Arithmetic is float32, rounded once. The first rotary_dim elements of each head are rotated.
struct RopeAppendArgs {
  // `q`, `k` and `v` are each optional: [T, heads, dim] or [T, heads * dim], all fp16, all bf16 or
  // all fp32.
  Tensor q;
  Tensor k;
  Tensor v;
  // The alternative to `q`, `k` and `v`: their heads concatenated in that order.
  Tensor qkv;
  // The head size of flat inputs and the KV head count of `qkv`. Required only if no cache or
  // rank-3 input determines them.
  int32_t head_dim = 0;
  int32_t kv_heads = 0;

  // Optional outputs with the inputs' shapes (flat or not), in any float type or fp8. If `q_out` is
  // absent, q is rotated in place. k is rotated in place if `k_in_place` is set, or if both `k_out`
  // and `key_cache` are absent.
  Tensor q_out;
  Tensor k_out;
  Tensor v_out;
  bool k_in_place = false;

  Rotation rotation;

  // [pages, N, kv heads, dim] in any float type or fp8. k is not stored if `key_cache` is absent,
  // and v is not stored if `value_cache` is absent.
  Tensor key_cache;
  Tensor value_cache;
  Placement placement;

  // An fp8 output or cache receives value * scale, saturated.
  Scale q_scale;
  Scale k_scale;
  Scale v_scale;

  // [dim] in any float type. Before the rotation, each head becomes
  // x / sqrt(mean(x^2) + norm_epsilon) * (norm_weight_offset + weight). The offset is 0 for Qwen3
  // and 1 for Gemma 3.
  Tensor q_norm_weight;
  Tensor k_norm_weight;
  float norm_epsilon = 1e-6F;
  float norm_weight_offset = 0;

  // Set `settled` only if the tensors of `placement` and `rotation` were last written before a full
  // stream dependency (a copy, an event or a synchronization), as a plan is, and not by the
  // preceding kernel. The append then reads those tensors while the preceding kernel is still
  // running.
  bool settled = false;
  Tensor error_flag;
  WriteMarker marker;
};

absl::Status RopeAppend(const RopeAppendArgs& args, Stream stream);

// Performs the host-side checks of RopeAppend without launching it.
absl::Status Validate(const RopeAppendArgs& args);

}  // namespace kvkeep
