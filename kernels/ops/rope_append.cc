#include "kernels/ops/rope_append.h"

#include <cmath>

#include "kernels/ops/append_builder.h"

namespace kvkeep {
namespace {

using ops::AppendBuilder;
using Use = ops::TensorChecker::Use;

// The checked per-head views of one input (q, k or v) and its destinations.
struct Operand {
  Tensor source;
  Tensor out;
  Tensor cache;
  bool in_place = false;
};

struct Operands {
  Operand q;
  Operand k;
  Operand v;
};

// Returns the head size that the arguments state or imply, or 0 if they do not determine it.
int64_t InferHeadDim(const RopeAppendArgs& args, const Operands& operands) {
  if (args.head_dim != 0) return args.head_dim;
  for (const Tensor* input : {&args.q, &args.k, &args.qkv}) {
    if (input->rank == 3) return input->shape[2];
  }
  return operands.k.cache.present() ? operands.k.cache.shape[3] : 0;
}

Use GetTensorUse(bool is_written) { return is_written ? Use::kWrite : Use::kRead; }

absl::Status SplitPackedInput(const RopeAppendArgs& args, AppendBuilder& builder,
                              Operands& operands) {
  if (args.q.present() || args.k.present() || args.v.present()) {
    return InvalidArgument("specify qkv, or q, k and v, not both; qkv is %s, q %s, k %s and v %s",
                           DescribeTensor(args.qkv), DescribeTensor(args.q), DescribeTensor(args.k),
                           DescribeTensor(args.v));
  }
  Tensor packed_heads;
  KVKEEP_RETURN_IF_ERROR(
      builder.CheckInput("qkv", args.qkv, InferHeadDim(args, operands),
                         GetTensorUse(operands.q.in_place || operands.k.in_place), packed_heads));
  const int64_t kv_heads =
      args.kv_heads == 0 && operands.k.cache.present() ? operands.k.cache.shape[2] : args.kv_heads;
  const int64_t q_heads = packed_heads.shape[1] - 2 * kv_heads;
  if (kv_heads <= 0 || q_heads < 0) {
    return InvalidArgument(
        "qkv has %d heads; kv_heads is %d, and must be from 1 to half of that count",
        packed_heads.shape[1], kv_heads);
  }
  operands.q.source = packed_heads.Slice(1, 0, q_heads);
  operands.k.source = packed_heads.Slice(1, q_heads, q_heads + kv_heads);
  operands.v.source = packed_heads.Slice(1, q_heads + kv_heads, packed_heads.shape[1]);
  return absl::OkStatus();
}

absl::Status CheckSeparateInputs(const RopeAppendArgs& args, AppendBuilder& builder,
                                 Operands& operands) {
  if (!args.q.present() && !args.k.present() && !args.v.present()) {
    return InvalidArgument("q, k, v and qkv are all absent; at least one input is required");
  }
  if (args.v.present() && !args.v_out.present() && !args.value_cache.present()) {
    return InvalidArgument("v is %s, but has no destination; specify value_cache or v_out",
                           DescribeTensor(args.v));
  }
  const int64_t dim = InferHeadDim(args, operands);
  const int64_t v_dim = operands.v.cache.present() ? operands.v.cache.shape[3]
                        : args.v.rank == 3         ? args.v.shape[2]
                                                   : dim;
  KVKEEP_RETURN_IF_ERROR(
      builder.CheckInput("q", args.q, dim, GetTensorUse(operands.q.in_place), operands.q.source));
  KVKEEP_RETURN_IF_ERROR(
      builder.CheckInput("k", args.k, dim, GetTensorUse(operands.k.in_place), operands.k.source));
  return builder.CheckInput("v", args.v, v_dim, Use::kRead, operands.v.source);
}

absl::Status CheckCaches(const RopeAppendArgs& args, ops::TensorChecker& checker,
                         Operands& operands) {
  if (args.key_cache.present()) {
    KVKEEP_RETURN_IF_ERROR(
        checker.CheckCache("key_cache", args.key_cache, Use::kWrite, operands.k.cache));
  }
  if (!args.value_cache.present()) return absl::OkStatus();
  KVKEEP_RETURN_IF_ERROR(
      checker.CheckCache("value_cache", args.value_cache, Use::kWrite, operands.v.cache));
  if (args.key_cache.present() && (operands.k.cache.shape[0] != operands.v.cache.shape[0] ||
                                   operands.k.cache.shape[1] != operands.v.cache.shape[1])) {
    return InvalidArgument(
        "key_cache is %s and value_cache is %s; their page counts and page sizes must match",
        DescribeTensor(args.key_cache), DescribeTensor(args.value_cache));
  }
  return absl::OkStatus();
}

// The names of one operand's arguments, for error messages.
struct OperandNames {
  const char* source;
  const char* out;
  const char* scale;
  const char* norm_weight;
};

// Checks one operand's output, cache, scale and norm weight, and adds it as a head group.
absl::Status AddOperand(const RopeAppendArgs& args, AppendBuilder& builder,
                        const OperandNames& names, Operand& operand, const Tensor& out,
                        int64_t rotary_dim, const Scale& scale, const Tensor& norm_weight) {
  const Tensor& source = operand.source;
  if (!source.present()) {
    if (!out.present() && !operand.cache.present()) return absl::OkStatus();
    return InvalidArgument("%s is absent, but its output or cache is given", names.source);
  }
  if (operand.cache.present() &&
      (operand.cache.shape[2] != source.shape[1] || operand.cache.shape[3] != source.shape[2])) {
    return InvalidArgument("%s has %d heads of %d, but its cache has %d heads of %d", names.source,
                           source.shape[1], source.shape[2], operand.cache.shape[2],
                           operand.cache.shape[3]);
  }
  KVKEEP_RETURN_IF_ERROR(
      builder.CheckOutput(names.out, out, source.shape[1], source.shape[2], operand.out));
  if (norm_weight.present()) {
    KVKEEP_RETURN_IF_ERROR(builder.checker().CheckFloatTensor(names.norm_weight, norm_weight,
                                                              Use::kRead, /*allow_fp8=*/false));
    if (norm_weight.rank != 1 || norm_weight.shape[0] != source.shape[2]) {
      return InvalidArgument("%s is %s; it must be [%d]", names.norm_weight,
                             DescribeTensor(norm_weight), source.shape[2]);
    }
  }
  ops::HeadGroupSpec spec = {.source = &source,
                             .out = operand.in_place ? &source : &operand.out,
                             .cache = &operand.cache,
                             .rotary_dim = rotary_dim,
                             .norm_weight = &norm_weight,
                             .norm_epsilon = args.norm_epsilon,
                             .norm_weight_offset = args.norm_weight_offset};
  KVKEEP_RETURN_IF_ERROR(builder.CheckScale(names.scale, scale, spec.scale));
  return builder.AddHeadGroup(spec);
}

// Validates `args`, and launches the append unless `stream` is nullopt.
absl::Status RunRopeAppend(const RopeAppendArgs& args, std::optional<Stream> stream) {
  if (args.k_in_place && args.k_out.present()) {
    return InvalidArgument("k_in_place is true and k_out is %s; specify only one of them",
                           DescribeTensor(args.k_out));
  }
  if (args.head_dim < 0) {
    return InvalidArgument("head_dim is %d; it must not be negative", args.head_dim);
  }
  if (!(args.norm_epsilon >= 0) || !std::isfinite(args.norm_epsilon + args.norm_weight_offset)) {
    return InvalidArgument(
        "norm_epsilon is %g and norm_weight_offset %g; both must be finite, and norm_epsilon >= 0",
        args.norm_epsilon, args.norm_weight_offset);
  }
  const Placement& placement = args.placement;
  if (!placement.page_table.present() &&
      (placement.query_starts.present() || placement.lengths.present())) {
    return InvalidArgument(
        "query_starts and lengths need a page_table; query_starts is %s and lengths is %s",
        DescribeTensor(placement.query_starts), DescribeTensor(placement.lengths));
  }
  AppendBuilder builder;
  Operands operands;
  operands.q.in_place = !args.q_out.present();
  operands.k.in_place = args.k_in_place || (!args.k_out.present() && !args.key_cache.present());
  KVKEEP_RETURN_IF_ERROR(CheckCaches(args, builder.checker(), operands));
  KVKEEP_RETURN_IF_ERROR(args.qkv.present() ? SplitPackedInput(args, builder, operands)
                                            : CheckSeparateInputs(args, builder, operands));
  KVKEEP_RETURN_IF_ERROR(builder.SetPlacement(
      placement, operands.k.cache.present() ? operands.k.cache : operands.v.cache, 0));
  const int64_t rotary_dim = ops::GetRotaryDim(args.rotation);
  KVKEEP_RETURN_IF_ERROR(builder.SetRotation(args.rotation, rotary_dim));

  KVKEEP_RETURN_IF_ERROR(AddOperand(args, builder, {"q", "q_out", "q_scale", "q_norm_weight"},
                                    operands.q, args.q_out, rotary_dim, args.q_scale,
                                    args.q_norm_weight));
  KVKEEP_RETURN_IF_ERROR(AddOperand(args, builder, {"k", "k_out", "k_scale", "k_norm_weight"},
                                    operands.k, args.k_out, rotary_dim, args.k_scale,
                                    args.k_norm_weight));
  KVKEEP_RETURN_IF_ERROR(AddOperand(args, builder, {"v", "v_out", "v_scale", nullptr}, operands.v,
                                    args.v_out,
                                    /*rotary_dim=*/0, args.v_scale, /*norm_weight=*/{}));
  builder.SetWriteMarker(args.marker);
  return builder.LaunchKernel(args.settled, args.error_flag, stream);
}

}  // namespace

absl::Status RopeAppend(const RopeAppendArgs& args, Stream stream) {
  const bool q_is_also_stored = args.q.data != nullptr && !args.q_out.present() &&
                                (args.q.data == args.k.data || args.q.data == args.v.data);
  if (!q_is_also_stored) return RunRopeAppend(args, stream);
  // q aliases k or v, which must be read before q is rotated in place, so two launches are needed.
  KVKEEP_RETURN_IF_ERROR(RunRopeAppend(args, std::nullopt));
  RopeAppendArgs kv_args = args;
  RopeAppendArgs q_args = args;
  kv_args.q = kv_args.q_norm_weight = {};
  q_args.k = q_args.v = q_args.k_out = q_args.v_out = q_args.k_norm_weight = {};
  q_args.key_cache = q_args.value_cache = {};
  q_args.placement = {};
  q_args.k_in_place = false;
  KVKEEP_RETURN_IF_ERROR(RunRopeAppend(q_args, std::nullopt));
  KVKEEP_RETURN_IF_ERROR(RunRopeAppend(kv_args, stream));
  const bool rotated_as_k =
      args.q.data == args.k.data &&
      (args.k_in_place || !(args.key_cache.present() || args.k_out.present()));
  return rotated_as_k ? absl::OkStatus() : RunRopeAppend(q_args, stream);
}

absl::Status Validate(const RopeAppendArgs& args) { return RunRopeAppend(args, std::nullopt); }

}  // namespace kvkeep
