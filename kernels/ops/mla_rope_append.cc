#include "kernels/ops/mla_rope_append.h"

#include <cmath>

#include "kernels/ops/append_builder.h"

namespace kvkeep {
namespace {

using Use = ops::TensorChecker::Use;

// SlicePrefix and SliceSuffix return the first and last `size` elements of the last dimension. An
// absent `tensor` is returned unchanged.
Tensor SlicePrefix(const Tensor& tensor, int64_t size) {
  return tensor.present() ? tensor.Slice(tensor.rank - 1, 0, size) : tensor;
}

Tensor SliceSuffix(const Tensor& tensor, int64_t size) {
  if (!tensor.present()) return tensor;
  const int last = tensor.rank - 1;
  return tensor.Slice(last, tensor.shape[last] - size, tensor.shape[last]);
}

// Checks the arguments of one MLA append, and translates them into at most five head groups.
class MlaAppendLauncher {
 public:
  explicit MlaAppendLauncher(const MlaRopeAppendArgs& args) : args_(args) {}

  // Validates the arguments, and launches the append unless `stream` is nullopt.
  absl::Status ValidateAndLaunch(std::optional<Stream> stream) {
    KVKEEP_RETURN_IF_ERROR(CheckInputs());
    KVKEEP_RETURN_IF_ERROR(builder_.SetPlacement(args_.placement, cache_, args_.context_sequences));
    KVKEEP_RETURN_IF_ERROR(builder_.SetRotation(args_.rotation, rope_dim_));
    rotary_dim_ = ops::GetRotaryDim(args_.rotation) == 0 ? 0 : rope_dim_;
    KVKEEP_RETURN_IF_ERROR(AddKeys());
    KVKEEP_RETURN_IF_ERROR(AddQueries());
    KVKEEP_RETURN_IF_ERROR(AddAttentionSetup());
    builder_.SetWriteMarker(args_.marker);
    return builder_.LaunchKernel(args_.settled, args_.error_flag, stream);
  }

 private:
  absl::Status CheckSingleHeadInput(const char* name, const Tensor& tensor, Tensor& head) {
    KVKEEP_RETURN_IF_ERROR(builder_.CheckInput(name, tensor, tensor.rank == 2 ? tensor.shape[1] : 0,
                                               Use::kRead, head));
    if (head.present() && head.shape[1] != 1) {
      return InvalidArgument("%s is %s; MLA has one KV head", name, DescribeTensor(tensor));
    }
    return absl::OkStatus();
  }

  absl::Status CheckInputs() {
    if (!args_.latent.present()) return InvalidArgument("latent is absent; it is required");
    KVKEEP_RETURN_IF_ERROR(CheckSingleHeadInput("latent", args_.latent, latent_));
    KVKEEP_RETURN_IF_ERROR(CheckSingleHeadInput("k_pe", args_.k_pe, k_pe_));
    KVKEEP_RETURN_IF_ERROR(builder_.CheckInput(
        "q", args_.q, 0, args_.fused_q.present() ? Use::kRead : Use::kWrite, q_));
    const int64_t row_size = latent_.shape[2] + (k_pe_.present() ? k_pe_.shape[2] : 0);
    if (args_.cache.present()) {
      KVKEEP_RETURN_IF_ERROR(
          builder_.checker().CheckCache("cache", args_.cache, Use::kWrite, cache_));
      if (cache_.shape[2] != 1 || cache_.shape[3] != row_size) {
        return InvalidArgument("cache is %s; it must have one KV head, of rank + rope = %d",
                               DescribeTensor(args_.cache), row_size);
      }
    } else if (!args_.k_out.present() && !q_.present()) {
      return InvalidArgument("cache, q and k_out are all absent; at least one output is required");
    }

    rope_dim_ = args_.rotation.rotary_dim != 0 ? args_.rotation.rotary_dim
                : k_pe_.present()              ? k_pe_.shape[2]
                                               : ops::GetRotaryDim(args_.rotation);
    if (args_.rotation.rotary_dim == 0 && !k_pe_.present()) KVKEEP_RETURN_IF_ERROR(InferRopeDim());
    if (rope_dim_ < 0 || rope_dim_ > row_size || (k_pe_.present() && k_pe_.shape[2] != rope_dim_) ||
        (q_.present() && q_.shape[2] < rope_dim_)) {
      return InvalidArgument(
          "the rope size is %d, which is inconsistent with latent %s, k_pe %s and q %s", rope_dim_,
          DescribeTensor(args_.latent), DescribeTensor(args_.k_pe), DescribeTensor(args_.q));
    }
    latent_rank_ = row_size - rope_dim_;
    if (!k_pe_.present()) k_pe_ = SliceSuffix(latent_, rope_dim_);
    return absl::OkStatus();
  }

  // Limits the rotary size that the angles imply to the width of q. A table of pairs may be
  // TensorRT-LLM's, which has twice as many pairs as it uses; the size is then ambiguous unless q
  // holds only the rotated elements.
  absl::Status InferRopeDim() {
    const Tensor& table = args_.rotation.cos_sin;
    if (table.rank == 3 &&
        !(q_.present() && (q_.shape[2] == rope_dim_ || 2 * q_.shape[2] <= rope_dim_))) {
      return InvalidArgument("cos_sin is %s, so the rope size may be %d or %d; specify rotary_dim",
                             DescribeTensor(table), rope_dim_ / 2, rope_dim_);
    }
    if (q_.present()) rope_dim_ = rope_dim_ == 0 ? q_.shape[2] : ops::Min(rope_dim_, q_.shape[2]);
    return absl::OkStatus();
  }

  absl::Status AddKeys() {
    ops::ScaleRef scale;
    KVKEEP_RETURN_IF_ERROR(builder_.CheckScale("kv_scale", args_.kv_scale, scale));
    const Tensor latent = SlicePrefix(latent_, latent_rank_);
    const Tensor cached_latent = SlicePrefix(cache_, latent_rank_);
    const Tensor cached_key = SliceSuffix(cache_, rope_dim_);
    KVKEEP_RETURN_IF_ERROR(
        builder_.AddHeadGroup({.source = &latent, .cache = &cached_latent, .scale = scale}));
    KVKEEP_RETURN_IF_ERROR(builder_.AddHeadGroup(
        {.source = &k_pe_, .cache = &cached_key, .rotary_dim = rotary_dim_, .scale = scale}));
    if (!args_.k_out.present()) return absl::OkStatus();

    Tensor keys;
    KVKEEP_RETURN_IF_ERROR(
        builder_.CheckOutput("k_out", args_.k_out, args_.k_out.shape[1], 0, keys));
    if (rope_dim_ == 0 || keys.shape[2] < rope_dim_) {
      return InvalidArgument("k_out is %s; its heads must end with the rope size, which is %d",
                             DescribeTensor(keys), rope_dim_);
    }
    Tensor broadcast_key = k_pe_;
    broadcast_key.shape[1] = keys.shape[1];
    broadcast_key.strides[1] = 0;
    keys = SliceSuffix(keys, rope_dim_);
    return builder_.AddHeadGroup(
        {.source = &broadcast_key, .out = &keys, .rotary_dim = rotary_dim_, .scale = scale});
  }

  absl::Status AddQueries() {
    const bool fused = args_.fused_q.present();
    const bool quantized = args_.quantized_q.present();
    if ((fused && !q_.present()) || (quantized && !fused)) {
      return InvalidArgument(
          "fused_q needs q, and quantized_q needs both; q is %s, fused_q %s and quantized_q %s",
          DescribeTensor(args_.q), DescribeTensor(args_.fused_q),
          DescribeTensor(args_.quantized_q));
    }
    if (!q_.present()) return absl::OkStatus();
    const Tensor q_pe = SliceSuffix(q_, rope_dim_);
    if (!fused) {
      return builder_.AddHeadGroup({.source = &q_pe, .out = &q_pe, .rotary_dim = rotary_dim_});
    }

    ops::ScaleRef scale;
    KVKEEP_RETURN_IF_ERROR(
        builder_.CheckScale("q_scale", args_.q_scale ? *args_.q_scale : args_.kv_scale, scale));
    Tensor out;
    KVKEEP_RETURN_IF_ERROR(builder_.CheckOutput(quantized ? "quantized_q" : "fused_q",
                                                quantized ? args_.quantized_q : args_.fused_q,
                                                q_.shape[1], latent_rank_ + rope_dim_, out));
    const DType out_type = quantized ? DType::kFloat8E4M3 : q_.dtype;
    if (out.dtype != out_type) {
      return InvalidArgument("%s is %s; it must be %s", quantized ? "quantized_q" : "fused_q",
                             DescribeTensor(out), GetName(out_type));
    }
    const Tensor out_pe = SliceSuffix(out, rope_dim_);
    KVKEEP_RETURN_IF_ERROR(builder_.AddHeadGroup(
        {.source = &q_pe, .out = &out_pe, .rotary_dim = rotary_dim_, .scale = scale}));
    if (!quantized) return absl::OkStatus();

    Tensor q_latent;
    KVKEEP_RETURN_IF_ERROR(builder_.CheckInput("fused_q", args_.fused_q, 0, Use::kRead, q_latent));
    if (q_latent.shape[1] != q_.shape[1] ||
        (q_latent.shape[2] != latent_rank_ && q_latent.shape[2] != latent_rank_ + rope_dim_)) {
      return InvalidArgument("fused_q is %s; it must have %d heads of %d or %d",
                             DescribeTensor(q_latent), q_.shape[1], latent_rank_ + rope_dim_,
                             latent_rank_);
    }
    q_latent = SlicePrefix(q_latent, latent_rank_);
    out = SlicePrefix(out, latent_rank_);
    return builder_.AddHeadGroup({.source = &q_latent, .out = &out, .scale = scale});
  }

  absl::Status AddAttentionSetup() {
    const MlaAttentionSetup& setup_args = args_.setup;
    ops::MlaSetupParams& setup = builder_.params().setup;
    const ops::Batch& batch = builder_.params().batch;
    ops::TensorChecker& checker = builder_.checker();
    if (setup_args.cu_q_seqlens.present() &&
        (!q_.present() || !(batch.lengths || batch.query_starts || batch.page_table))) {
      return InvalidArgument(
          "cu_q_seqlens needs q, and lengths or query_starts; q is %s, lengths %s and query_starts "
          "%s",
          DescribeTensor(q_), DescribeTensor(args_.placement.lengths),
          DescribeTensor(args_.placement.query_starts));
    }
    if (setup_args.cu_kv_seqlens.present() && !args_.placement.lengths.present()) {
      return InvalidArgument("cu_kv_seqlens is %s, which needs lengths, but lengths is absent",
                             DescribeTensor(setup_args.cu_kv_seqlens));
    }
    const int64_t sum_count = int64_t{batch.sequence_count} + 1;
    KVKEEP_RETURN_IF_ERROR(checker.CheckArray("cu_q_seqlens", setup_args.cu_q_seqlens,
                                              DType::kInt32, sum_count, setup.cu_q_seqlens));
    KVKEEP_RETURN_IF_ERROR(checker.CheckArray("cu_kv_seqlens", setup_args.cu_kv_seqlens,
                                              DType::kInt32, sum_count, setup.cu_kv_seqlens));
    KVKEEP_RETURN_IF_ERROR(checker.CheckArray("tile_counter", setup_args.tile_counter,
                                              DType::kInt32, 1, setup.tile_counter));
    setup.heads = q_.shape[1];
    if (cache_.dtype == DType::kFloat8E4M3) KVKEEP_RETURN_IF_ERROR(AddBmmScales(setup));
    builder_.params().writes_mla_setup = setup.cu_q_seqlens || setup.cu_kv_seqlens ||
                                         setup.tile_counter || setup.bmm1_scale || setup.bmm2_scale;
    return absl::OkStatus();
  }

  absl::Status AddBmmScales(ops::MlaSetupParams& setup) {
    const MlaAttentionSetup& setup_args = args_.setup;
    if (!setup_args.bmm1_scale.present() && !setup_args.bmm2_scale.present()) {
      return absl::OkStatus();
    }
    ops::TensorChecker& checker = builder_.checker();
    KVKEEP_RETURN_IF_ERROR(checker.CheckArray("bmm1_scale", setup_args.bmm1_scale, DType::kFloat32,
                                              2, setup.bmm1_scale));
    KVKEEP_RETURN_IF_ERROR(checker.CheckArray("bmm2_scale", setup_args.bmm2_scale, DType::kFloat32,
                                              1, setup.bmm2_scale));
    KVKEEP_RETURN_IF_ERROR(builder_.CheckScale("dequant_q", setup_args.dequant_q, setup.dequant_q));
    KVKEEP_RETURN_IF_ERROR(
        builder_.CheckScale("dequant_kv", setup_args.dequant_kv, setup.dequant_kv));
    KVKEEP_RETURN_IF_ERROR(builder_.CheckScale("out_scale", setup_args.out_scale, setup.out_scale));
    setup.softmax_scale = static_cast<float>(
        1 / (setup_args.q_scaling * std::sqrt(setup_args.qk_nope_head_dim + rope_dim_)));
    if (setup_args.qk_nope_head_dim < 0 || !std::isfinite(setup.softmax_scale) ||
        setup.softmax_scale <= 0) {
      return InvalidArgument("q_scaling is %g and qk_nope_head_dim %d; both must be positive",
                             setup_args.q_scaling, setup_args.qk_nope_head_dim);
    }
    return absl::OkStatus();
  }

  const MlaRopeAppendArgs& args_;
  ops::AppendBuilder builder_;
  Tensor q_;
  Tensor latent_;
  Tensor k_pe_;
  Tensor cache_;
  int64_t latent_rank_ = 0;
  int64_t rope_dim_ = 0;
  int64_t rotary_dim_ = 0;  // Equals `rope_dim_`, or 0 if the append rotates nothing.
};

}  // namespace

absl::Status MlaRopeAppend(const MlaRopeAppendArgs& args, Stream stream) {
  return MlaAppendLauncher(args).ValidateAndLaunch(stream);
}

absl::Status Validate(const MlaRopeAppendArgs& args) {
  return MlaAppendLauncher(args).ValidateAndLaunch(std::nullopt);
}

}  // namespace kvkeep
