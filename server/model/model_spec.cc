#include "server/model/model_spec.h"

#include <cmath>
#include <utility>

#include "absl/strings/ascii.h"
#include "kernels/base/quote.h"
#include "kernels/base/status_macros.h"
#include "server/model/config_reader.h"

namespace kvkeep {
namespace {

absl::Status CheckFactorList(const char* name, absl::Span<const double> values, size_t count,
                             double min, int32_t rotary_dim) {
  if (!values.empty() && values.size() != count) {
    return InvalidArgument("%s has %d values; rotary_dim %d needs %d", name, values.size(),
                           rotary_dim, count);
  }
  for (const double value : values) {
    KVKEEP_RETURN_IF_ERROR(CheckParameterRange(name, value, min, kMaxRopeFactor));
  }
  return absl::OkStatus();
}

absl::StatusOr<RopeSpec> MakeRopeSpec(const ManualShape& shape) {
  if (!shape.pairing) {
    return InvalidArgument("rotary_dim is %d, so pairing is required: half or interleaved",
                           shape.rotary_dim);
  }
  if (shape.theta != 0 && !shape.inv_freq.empty()) {
    return InvalidArgument("theta is %g and inv_freq has %d values; specify only one of them",
                           shape.theta, shape.inv_freq.size());
  }
  const size_t pairs = shape.rotary_dim / 2;
  const double theta = shape.theta == 0 ? 1e4 : shape.theta;
  const double factor = shape.attention_factor == 0 ? 1 : shape.attention_factor;
  const absl::Span<const double> extension = shape.extension_factors;
  KVKEEP_RETURN_IF_ERROR(CheckParameterRange("theta", theta, kMinRopeTheta, kMaxRopeTheta));
  KVKEEP_RETURN_IF_ERROR(
      CheckParameterRange("attention_factor", factor, kMinRopeFactor, kMaxRopeFactor));
  KVKEEP_RETURN_IF_ERROR(CheckFactorList("inv_freq", shape.inv_freq, pairs, 0, shape.rotary_dim));
  KVKEEP_RETURN_IF_ERROR(
      CheckFactorList("extension_factors", extension, 2 * pairs, kMinRopeFactor, shape.rotary_dim));
  if (extension.empty() != (shape.switch_length == 0)) {
    return InvalidArgument(
        "extension_factors and switch_length must be set together; got %d factors and "
        "switch_length %d",
        extension.size(), shape.switch_length);
  }
  RopeSpec table;
  table.base = {
      shape.inv_freq.empty() ? ComputeBaseInvFreq(theta, shape.rotary_dim) : shape.inv_freq,
      factor};
  if (!extension.empty()) {
    table.ApplyLongRope(extension.last(pairs), extension.first(pairs), shape.switch_length);
  }
  return table;
}

absl::Status SetMlaSpec(const ManualShape& shape, ModelSpec& model) {
  const int32_t row_size = shape.mla_rank + shape.rotary_dim;
  if (shape.head_dim == 0) model.head_dim = row_size;
  // If kvkeep applies no RoPE, the row may still end in elements that the engine rotates.
  if (shape.kv_heads > 1 || model.head_dim < row_size ||
      (shape.rotary_dim > 0 && model.head_dim > row_size)) {
    return InvalidArgument(
        "MLA caches one row of mla_rank %d + rotary_dim %d elements; got %d KV heads of %d",
        shape.mla_rank, shape.rotary_dim, shape.kv_heads, model.head_dim);
  }
  model.num_kv_heads = 1;
  model.mla = {.kv_lora_rank = shape.mla_rank, .qk_rope_head_dim = model.head_dim - shape.mla_rank};
  return absl::OkStatus();
}

}  // namespace

absl::Status CheckParameterRange(const char* name, double value, double min, double max) {
  if (value >= min && value <= max) return absl::OkStatus();
  return InvalidArgument("%s is %.16g; it must be from %.16g to %.16g", name, value, min, max);
}
absl::Status CheckModelHeads(const ModelSpec& model) {
  KVKEEP_RETURN_IF_ERROR(CheckParameterRange("kv_heads", model.num_kv_heads, 1, kMaxModelHeads));
  KVKEEP_RETURN_IF_ERROR(CheckParameterRange("head_dim", model.head_dim, 1, kMaxModelHeadDim));
  if (model.num_q_heads % model.num_kv_heads != 0) {
    return InvalidArgument("%d query heads cannot share %d KV heads evenly", model.num_q_heads,
                           model.num_kv_heads);
  }
  if (model.rotary_dim % 2 != 0 || model.rotary_dim > model.head_dim) {
    return InvalidArgument("rotary_dim is %d; it must be even, and at most head_dim %d",
                           model.rotary_dim, model.head_dim);
  }
  return absl::OkStatus();
}

const char* GetLayerKindName(GroupOptions::Kind kind) {
  constexpr const char* kNames[] = {"full", "sliding", "chunked"};
  return kNames[std::to_underlying(kind)];
}

const char* GetName(Pairing pairing) { return pairing == Pairing::kHalf ? "half" : "interleaved"; }

absl::StatusOr<Pairing> ParsePairing(absl::string_view name) {
  const std::string word = absl::AsciiStrToLower(absl::StripAsciiWhitespace(name));
  if (word == "half" || word == "neox") return Pairing::kHalf;
  if (word == "interleaved" || word == "gptj") return Pairing::kInterleaved;
  return InvalidArgument("pairing %s is neither half nor interleaved", Quote(name));
}

absl::StatusOr<ModelSpec> MakeModelSpec(const ManualShape& shape) {
  KVKEEP_RETURN_IF_ERROR(CheckParameterRange("layers", shape.layers, 1, kMaxModelLayers));
  KVKEEP_RETURN_IF_ERROR(CheckParameterRange("kv_heads", shape.kv_heads, 0, kMaxModelHeads));
  KVKEEP_RETURN_IF_ERROR(CheckParameterRange("q_heads", shape.q_heads, 0, kMaxModelHeads));
  KVKEEP_RETURN_IF_ERROR(CheckParameterRange("mla_rank", shape.mla_rank, 0, kMaxModelHeadDim));
  KVKEEP_RETURN_IF_ERROR(CheckParameterRange("rotary_dim", shape.rotary_dim, 0, kMaxModelHeadDim));
  KVKEEP_RETURN_IF_ERROR(
      CheckParameterRange("window_tokens", shape.window_tokens, 0, kMaxModelTokens));
  KVKEEP_RETURN_IF_ERROR(
      CheckParameterRange("switch_length", shape.switch_length, 0, kMaxModelTokens));
  KVKEEP_RETURN_IF_ERROR(CheckParameterRange("softmax_scale", shape.softmax_scale, 0, 1e6));

  ModelSpec model;
  model.num_kv_heads = shape.kv_heads;
  model.head_dim = shape.head_dim;
  model.rotary_dim = shape.rotary_dim;
  if (shape.mla_rank > 0) KVKEEP_RETURN_IF_ERROR(SetMlaSpec(shape, model));
  model.num_q_heads = shape.q_heads > 0 ? shape.q_heads : model.num_kv_heads;
  KVKEEP_RETURN_IF_ERROR(CheckModelHeads(model));
  model.softmax_scale =
      shape.softmax_scale > 0 ? shape.softmax_scale : 1 / std::sqrt(model.head_dim);
  model.usable_tokens = kMaxModelTokens;

  LayerSpec layer;
  if (shape.window_tokens > 0) layer = {GroupOptions::Kind::kSliding, shape.window_tokens};
  if (shape.rotary_dim > 0) {
    KVKEEP_ASSIGN_OR_RETURN(model.tables.emplace_back(), MakeRopeSpec(shape));
    model.pairing = *shape.pairing;
    layer.table = 0;
  } else if (shape.theta != 0 || shape.attention_factor != 0 || !shape.inv_freq.empty() ||
             !shape.extension_factors.empty()) {
    return InvalidArgument("RoPE frequencies or factors are set, but rotary_dim is 0");
  }
  model.layers.assign(shape.layers, layer);
  return model;
}

}  // namespace kvkeep
