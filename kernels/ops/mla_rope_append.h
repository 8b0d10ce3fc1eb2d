// The rotate-and-append operation of multi-head latent attention (MLA). In shapes, H is the query
// head count, R the latent rank and P the rotary size. A cache row holds R latent values followed
// by P rotated values.
#pragma once

#include <cstdint>
#include <optional>

#include "absl/status/status.h"
#include "kernels/base/tensor.h"
#include "kernels/ops/append_args.h"
#include "kernels/ops/error_flag.h"

namespace kvkeep {

// Optional outputs that TensorRT-LLM's generation attention requires, computed in the same launch.
// G is the number of generation sequences, B - context_sequences.
struct MlaAttentionSetup {
  Tensor cu_q_seqlens;   // int32 [G + 1]: H times the tokens before each sequence.
  Tensor cu_kv_seqlens;  // int32 [G + 1]: the exclusive prefix sum of `placement.lengths`.
  Tensor tile_counter;   // int32 [1]: set to 0.
  // float32 [2]: element 0 is dequant_q * dequant_kv / (q_scaling * sqrt(qk_nope_head_dim + P)),
  // and element 1 is element 0 times log2(e). `bmm1_scale` and `bmm2_scale` are written only with
  // an fp8 cache.
  Tensor bmm1_scale;
  Tensor bmm2_scale;  // float32 [1]: out_scale * dequant_kv.
  Scale dequant_q;
  Scale dequant_kv;
  Scale out_scale;
  float q_scaling = 1;
  int32_t qk_nope_head_dim = 128;
};

// Tensors follow the rules of RopeAppendArgs. The supported argument combinations are:
//   plan        q, latent, cache, rotation (positions, cos_sin), placement.slots;
//               optionally fused_q
//   generation  q, latent, fused_q, cache, cos_sin, placement (page_table, lengths), setup;
//               for Helix, rotation.positions and placement.inactive
//   context     q with whole heads, latent, cache, cos_sin, placement (page_table, query_starts,
//               lengths or past_lengths); optionally k_out
//   append      latent, cache, placement
struct MlaRopeAppendArgs {
  // The optional queries: [T, H, P], or [T, H, nope + P] of which only the last P elements are
  // read. `q` is rotated in place unless `fused_q` is given.
  Tensor q;
  // The read-only latent input: [T, R + P] or [T, 1, R + P].
  Tensor latent;
  // The optional rotary part of the key: [T, P] or [T, 1, P]. If `k_pe` is present, `latent` is [T,
  // R].
  Tensor k_pe;

  // [T, H, R + P]. The caller fills the first R elements of each head; the last P receive rotated
  // q.
  Tensor fused_q;
  // fp8 [T, H, R + P]. Receives the first R elements of `fused_q`, then rotated q. `fused_q` is
  // then only read, and may be [T, H, R].
  Tensor quantized_q;
  // [T, H, nope + P]. The last P elements of every head receive the token's rotated key.
  Tensor k_out;

  // P is `rotation.rotary_dim` if set; else the width of `k_pe`; else the table's rotary size,
  // limited to the width of `q`. TensorRT-LLM's table has P pairs, so a table of pairs requires
  // `rotary_dim`, `k_pe` or a q of width P. DeepSeek's pairing is kInterleaved.
  Rotation rotation;

  // [pages, N, R + P] or [pages, N, 1, R + P], in any float type or fp8. If `cache` is absent, no
  // rows are stored.
  Tensor cache;
  Placement placement;
  // The number of leading sequences to skip in the per-sequence tensors of `placement`. Per-token
  // tensors exclude the skipped sequences, and `inactive` may exclude them.
  int32_t context_sequences = 0;

  Scale kv_scale;
  std::optional<Scale> q_scale;  // Defaults to `kv_scale`.

  MlaAttentionSetup setup;

  bool settled = false;  // See RopeAppendArgs::settled.
  Tensor error_flag;
  WriteMarker marker;
};

absl::Status MlaRopeAppend(const MlaRopeAppendArgs& args, Stream stream);

// Performs the host-side checks of MlaRopeAppend without launching it.
absl::Status Validate(const MlaRopeAppendArgs& args);

}  // namespace kvkeep
