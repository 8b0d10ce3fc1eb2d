#include "kernels/ops/named_arguments.h"

#include <vector>

namespace kvkeep {
namespace {

#define KVKEEP_ARGUMENT_ENTRY(name, access, member, set_by_pool, doc)                       \
  {#name, [](Args& args) -> ArgumentField { return &args.member; }, ArgumentAccess::access, \
   set_by_pool, doc}
#define KVKEEP_ARGUMENT(name, access, member, doc) \
  KVKEEP_ARGUMENT_ENTRY(name, access, member, false, doc)
#define KVKEEP_POOL_ARGUMENT(name, access, member, doc) \
  KVKEEP_ARGUMENT_ENTRY(name, access, member, true, doc)

// Returns `arguments` followed by the arguments that both append kernels accept.
template <typename Args>
std::vector<Argument<Args>> AppendSharedArguments(std::vector<Argument<Args>> arguments) {
  arguments.insert(
      arguments.end(),
      {
          KVKEEP_POOL_ARGUMENT(
              cos_sin, kRead, rotation.cos_sin,
              "float32 [rows, rotary_dim], cosines then sines; or [rows, pairs, 2]."),
          KVKEEP_POOL_ARGUMENT(
              positions, kRead, rotation.positions,
              "[T] rows of cos_sin, or [3, T]. With a page table, the cache index by default."),
          KVKEEP_POOL_ARGUMENT(mrope_axes, kRead, rotation.mrope_axes,
                               "the position axis (0 to 2) of each rotary pair."),
          KVKEEP_POOL_ARGUMENT(
              cos, kRead, rotation.cos,
              "[T, rotary_dim], or [T, rotary_dim / 2] with rotary_dim given; instead of cos_sin."),
          KVKEEP_POOL_ARGUMENT(sin, kRead, rotation.sin, "the sines, with the shape of cos."),
          KVKEEP_POOL_ARGUMENT(
              rotary_dim, kRead, rotation.rotary_dim,
              "the number of rotated elements; inferred from the table by default."),
          KVKEEP_POOL_ARGUMENT(
              pairing, kRead, rotation.pairing,
              "\"half\" (NeoX; the default) or \"interleaved\" (GPT-J, DeepSeek)."),
          KVKEEP_POOL_ARGUMENT(slots, kRead, placement.slots,
                               "[T] page * page_tokens + row; a token with slot -1 is not stored."),
          KVKEEP_POOL_ARGUMENT(page_table, kRead, placement.page_table,
                               "[B, width] pages; instead of slots."),
          KVKEEP_POOL_ARGUMENT(query_starts, kRead, placement.query_starts,
                               "[B + 1] cumulative query lengths; T / B tokens each by default."),
          KVKEEP_POOL_ARGUMENT(token_sequences, kRead, placement.token_sequences,
                               "[T] each token's sequence, or -1; saves a search of query_starts."),
          KVKEEP_POOL_ARGUMENT(past_lengths, kRead, placement.past_lengths,
                               "[B] previously cached token counts; 0 by default."),
          KVKEEP_POOL_ARGUMENT(lengths, kRead, placement.lengths,
                               "[B] lengths that include the new tokens; instead of past_lengths."),
          KVKEEP_POOL_ARGUMENT(inactive, kRead, placement.inactive,
                               "[B] nonzero where a sequence's tokens are not stored (Helix)."),
          KVKEEP_POOL_ARGUMENT(
              settled, kRead, settled,
              "asserts that the preceding kernel writes no index tensor or table."),
          KVKEEP_POOL_ARGUMENT(error_flag, kWrite, error_flag,
                               "int32 [1], set for an invalid index: see check_error_flag."),
      });
  return arguments;
}

}  // namespace

template <>
absl::Span<const Argument<RopeAppendArgs>> GetArguments() {
  using Args = RopeAppendArgs;
  static const auto& arguments = *new auto(AppendSharedArguments<Args>({
      KVKEEP_ARGUMENT(q, kInPlace, q, "[T, heads, dim] or [T, heads * dim]."),
      KVKEEP_ARGUMENT(k, kInPlace, k, "[T, kv heads, dim] or [T, kv heads * dim]."),
      KVKEEP_ARGUMENT(v, kRead, v, "the values, with the shape of k."),
      KVKEEP_ARGUMENT(qkv, kInPlace, qkv, "q's heads, then k's, then v's; instead of q, k and v."),
      KVKEEP_ARGUMENT(head_dim, kRead, head_dim,
                      "the head size of flat inputs, if no other tensor determines it."),
      KVKEEP_ARGUMENT(kv_heads, kRead, kv_heads,
                      "the KV head count of qkv, if no cache determines it."),
      KVKEEP_ARGUMENT(q_out, kWrite, q_out,
                      "receives rotated q, in any float type or fp8; q is then unchanged."),
      KVKEEP_ARGUMENT(k_out, kWrite, k_out, "receives rotated k."),
      KVKEEP_ARGUMENT(v_out, kWrite, v_out, "receives a copy of v."),
      KVKEEP_ARGUMENT(k_in_place, kRead, k_in_place, "rotates k in place as well as storing it."),
      KVKEEP_ARGUMENT(q_scale, kRead, q_scale, "an fp8 q_out receives value * scale."),
      KVKEEP_ARGUMENT(q_norm_weight, kRead, q_norm_weight,
                      "[dim] weights of an RMSNorm applied to each q head before rotation."),
      KVKEEP_ARGUMENT(k_norm_weight, kRead, k_norm_weight,
                      "[dim] RMSNorm weights for each k head."),
      KVKEEP_ARGUMENT(norm_epsilon, kRead, norm_epsilon, "the RMSNorm epsilon; 1e-6 by default."),
      KVKEEP_ARGUMENT(norm_weight_offset, kRead, norm_weight_offset,
                      "added to the weights: 0 for Qwen3, 1 for Gemma 3."),
      KVKEEP_POOL_ARGUMENT(key_cache, kWrite, key_cache, "[pages, page_tokens, kv heads, dim]."),
      KVKEEP_POOL_ARGUMENT(value_cache, kWrite, value_cache,
                           "[pages, page_tokens, kv heads, dim]."),
      KVKEEP_POOL_ARGUMENT(k_scale, kRead, k_scale, "fp8 keys are value * scale."),
      KVKEEP_POOL_ARGUMENT(v_scale, kRead, v_scale, "fp8 values are value * scale."),
  }));
  return arguments;
}

template <>
absl::Span<const Argument<MlaRopeAppendArgs>> GetArguments() {
  using Args = MlaRopeAppendArgs;
  static const auto& arguments = *new auto(AppendSharedArguments<Args>({
      KVKEEP_ARGUMENT(q, kInPlace, q,
                      "[T, H, P], or whole heads whose last P elements are rotated."),
      KVKEEP_ARGUMENT(latent, kRead, latent, "[T, R + P]."),
      KVKEEP_ARGUMENT(k_pe, kRead, k_pe, "[T, P], if stored separately; latent is then [T, R]."),
      KVKEEP_ARGUMENT(
          fused_q, kInPlace, fused_q,
          "[T, H, R + P], whose last P elements receive rotated q; q is then unchanged."),
      KVKEEP_ARGUMENT(
          quantized_q, kWrite, quantized_q,
          "fp8 [T, H, R + P]: receives fused_q[..., :R] and rotated q; fused_q is unchanged."),
      KVKEEP_ARGUMENT(k_out, kWrite, k_out,
                      "[T, H, nope + P]: each head's last P elements receive the rotated key."),
      KVKEEP_ARGUMENT(q_scale, kRead, q_scale, "the scale of quantized_q; kv_scale by default."),
      KVKEEP_ARGUMENT(cu_q_seqlens, kWrite, setup.cu_q_seqlens,
                      "int32 [B + 1]: receives H times the tokens before each sequence."),
      KVKEEP_ARGUMENT(cu_kv_seqlens, kWrite, setup.cu_kv_seqlens,
                      "int32 [B + 1]: receives the exclusive prefix sum of the lengths."),
      KVKEEP_ARGUMENT(tile_counter, kWrite, setup.tile_counter, "int32 [1]: receives 0."),
      KVKEEP_ARGUMENT(
          bmm1_scale, kWrite, setup.bmm1_scale,
          "float32 [2]: with an fp8 cache, receives dequant_q * dequant_kv / (q_scaling * "
          "sqrt(qk_nope_head_dim + P)), and that times log2(e)."),
      KVKEEP_ARGUMENT(bmm2_scale, kWrite, setup.bmm2_scale,
                      "float32 [1]: with an fp8 cache, receives out_scale * dequant_kv."),
      KVKEEP_ARGUMENT(dequant_q, kRead, setup.dequant_q,
                      "the dequantization scale of q; 1 by default."),
      KVKEEP_ARGUMENT(dequant_kv, kRead, setup.dequant_kv,
                      "the dequantization scale of the cache; 1 by default."),
      KVKEEP_ARGUMENT(out_scale, kRead, setup.out_scale,
                      "the scale of the attention output; 1 by default."),
      KVKEEP_ARGUMENT(q_scaling, kRead, setup.q_scaling,
                      "the divisor of the softmax scale; 1 by default."),
      KVKEEP_ARGUMENT(qk_nope_head_dim, kRead, setup.qk_nope_head_dim,
                      "the unrotated size of a query head; 128 by default."),
      KVKEEP_POOL_ARGUMENT(cache, kWrite, cache, "[pages, page_tokens, R + P]."),
      KVKEEP_POOL_ARGUMENT(kv_scale, kRead, kv_scale, "an fp8 cache holds value * scale."),
      KVKEEP_POOL_ARGUMENT(context_sequences, kRead, context_sequences,
                           "leading sequences of the per-sequence tensors to skip."),
  }));
  return arguments;
}

template <>
absl::Span<const Argument<CopyBlocksArgs>> GetArguments() {
  using Args = CopyBlocksArgs;
  static constexpr Argument<Args> kArguments[] = {
      KVKEEP_ARGUMENT(pool, kWrite, pool, "[page, layer, K/V, token, head, dim]."),
      KVKEEP_ARGUMENT(caches, kWrite, caches, "each layer's keys and values; instead of pool."),
      KVKEEP_ARGUMENT(sources, kRead, sources, "[S] source page ids."),
      KVKEEP_ARGUMENT(destinations, kRead, destinations, "[D] destination page ids."),
      KVKEEP_ARGUMENT(ends, kRead, ends,
                      "[S] the end of each source's destinations; one each by default."),
      KVKEEP_ARGUMENT(rows, kRead, rows, "[S] tokens to copy; all by default."),
      KVKEEP_ARGUMENT(error_flag, kWrite, error_flag, "int32 [1], set for an invalid index."),
  };
  return kArguments;
}

bool IsWritten(const RopeAppendArgs& args, const Tensor& tensor) {
  const bool writes_q = !args.q_out.present();
  const bool writes_k = args.k_in_place || !(args.key_cache.present() || args.k_out.present());
  return (writes_q && &tensor != &args.k) || (writes_k && &tensor != &args.q);
}

bool IsWritten(const MlaRopeAppendArgs& args, const Tensor& tensor) {
  return !args.quantized_q.present() &&
         &tensor == (args.fused_q.present() ? &args.fused_q : &args.q);
}

}  // namespace kvkeep
