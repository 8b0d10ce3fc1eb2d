// A model's KV cache requirements, read from its config.json or specified manually.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "kernels/base/pool_geometry.h"
#include "kernels/base/tensor.h"
#include "server/cache/base/types.h"
#include "server/model/rope_spec.h"

namespace kvkeep {

// Upper limits on a model's dimensions. A model that exceeds a limit is rejected.
inline constexpr int32_t kMaxModelLayers = 1024;
inline constexpr int32_t kMaxModelHeads = 4096;
inline constexpr int32_t kMaxModelHeadDim = 4096;
inline constexpr int32_t kMaxModelTokens = 1 << 30;

struct MlaSpec {
  int32_t kv_lora_rank = 0;
  int32_t q_lora_rank = 0;  // 0 if queries are not compressed or the rank is unknown.
  int32_t qk_nope_head_dim = 0;
  int32_t qk_rope_head_dim = 0;
  int32_t v_head_dim = 0;
};

struct LayerSpec {
  GroupOptions::Kind kind = GroupOptions::Kind::kFull;
  int32_t window_tokens = 0;  // The window of a sliding or chunked layer.
  int32_t table = -1;         // Index into ModelSpec::tables, or -1 if the layer has no RoPE.
};

// A model's KV cache requirements, created and validated by ParseModelConfig or MakeModelSpec.
struct ModelSpec {
  std::string family;          // The name of the model's family; empty if specified manually.
  std::optional<DType> dtype;  // The type of the weights, if the config states it.
  int32_t num_q_heads = 0;
  int32_t num_kv_heads = 0;  // 1 for MLA.
  int32_t head_dim = 0;      // For MLA, the cached row size: kv_lora_rank + qk_rope_head_dim.
  std::optional<MlaSpec> mla;
  int32_t rotary_dim = 0;  // 0 if and only if `tables` is empty.
  Pairing pairing = Pairing::kHalf;
  int32_t max_position_embeddings = 0;  // 0 if specified manually.
  // The maximum sequence length: max_position_embeddings, or more if RoPE scaling extends it.
  int32_t usable_tokens = 0;
  bool fixed_length = false;  // Whether the model's cos/sin table ends at max_position_embeddings.
  double softmax_scale = 1;
  // The position axis (0 to 2) of each rotary pair. Empty unless the model uses M-RoPE.
  std::vector<int32_t> mrope_axes;
  std::vector<LayerSpec> layers;
  std::vector<RopeSpec> tables;  // Ordered by the first layer that uses each table.
};

// Returns kInvalidArgument, naming parameter `name`, if `value` is NaN or outside [min, max].
absl::Status CheckParameterRange(const char* name, double value, double min, double max);

// Returns kInvalidArgument if a head count or size is out of range, if the KV head count does not
// divide the query head count, or if rotary_dim is odd or exceeds head_dim.
absl::Status CheckModelHeads(const ModelSpec& model);

// Returns "full", "sliding" or "chunked".
const char* GetLayerKindName(GroupOptions::Kind kind);

// Returns "half" or "interleaved".
const char* GetName(Pairing pairing);
// Parses "half" or "interleaved", or their synonyms "neox" and "gptj", ignoring case.
absl::StatusOr<Pairing> ParsePairing(absl::string_view name);

// The user's overrides of a config. An error that an override can resolve names the override's
// flag.
struct ModelOverrides {
  std::string family;                    // --family: read the config as this model_type.
  std::optional<Pairing> pairing;        // --pairing
  std::vector<std::string> ignore_keys;  // --ignore-key: treat these keys as absent.
  // --set: "KEY=VALUE" overrides for the text model's config. VALUE is JSON or a bare string. KEY
  // may be a path, as in "rope_scaling.factor". A rotary_dim set here applies to every family, and
  // 0 disables RoPE.
  std::vector<std::string> settings;
};

// Parses the text of an untrusted config.json. Rejects an unknown architecture, and any key that
// may affect the cache but is not supported. Every error is kInvalidArgument.
absl::StatusOr<ModelSpec> ParseModelConfig(absl::string_view json_text,
                                           const ModelOverrides& overrides = {});

// The shape of a model that has no config.json. All of its layers are identical.
struct ManualShape {
  int32_t layers = 0;
  int32_t kv_heads = 0;            // For MLA, 0 or 1.
  int32_t head_dim = 0;            // For MLA, 0 or mla_rank + rotary_dim.
  int32_t q_heads = 0;             // 0 selects kv_heads.
  int32_t mla_rank = 0;            // 0 disables MLA.
  int32_t window_tokens = 0;       // 0 selects full attention.
  double softmax_scale = 0;        // 0 selects 1 / sqrt(head_dim).
  int32_t rotary_dim = 0;          // 0 disables RoPE.
  std::optional<Pairing> pairing;  // Required if rotary_dim is nonzero.
  double theta = 0;                // 0 selects 10,000.
  std::vector<double> inv_freq;    // [rotary_dim / 2]; the alternative to theta.
  double attention_factor = 0;     // 0 selects 1.
  // For LongRoPE, [rotary_dim] frequency divisors: the long factors, then the short factors. The
  // short factors apply to sequences of up to switch_length tokens.
  std::vector<double> extension_factors;
  int32_t switch_length = 0;
};

// Validates `shape` and converts it to a ModelSpec. Every error is kInvalidArgument.
absl::StatusOr<ModelSpec> MakeModelSpec(const ManualShape& shape);

}  // namespace kvkeep
