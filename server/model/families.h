// The table of supported model families. Each entry records how one architecture's code interprets
// its config.json: the defaults, the key names and the RoPE pairing.
#pragma once

#include <cstdint>
#include <string>

#include "absl/strings/string_view.h"
#include "absl/types/span.h"
#include "kernels/base/pool_geometry.h"
#include "server/model/model_spec.h"

namespace kvkeep {

struct Family {
  // Special values for Sizes::kv_heads and Sizes::head_dim.
  static constexpr int32_t kDerived = 0;  // Derived from the other sizes if the key is absent.
  static constexpr int32_t kAlwaysDerived = -1;  // Always derived: the family has no key for it.

  // The defaults for absent keys. If `layers` is 0, there are no defaults and the keys are
  // required.
  struct Sizes {
    int32_t layers = 0;
    int32_t hidden_size = 0;
    int32_t q_heads = 0;
    int32_t kv_heads = kDerived;  // Derived as q_heads.
    int32_t head_dim = kDerived;  // Derived as hidden_size / q_heads.
    int32_t positions = 0;
  };

  // Selects the layers that have an attention window if the config has no layer_types.
  enum class WindowRule : uint8_t {
    kNone,
    kAll,
    kFromLayer,    // Layer `rule_parameter` and all later layers.
    kEvenBelow,    // The even-numbered layers below layer `rule_parameter`.
    kLastIsFull,   // All but the last layer in each period of `rule_parameter` layers.
    kFirstIsFull,  // All but the first layer in each period of `rule_parameter` layers.
    kWithoutRope,
    kChunkedWithRope,
  };
  struct Windows {
    WindowRule rule = WindowRule::kNone;
    int32_t tokens = 0;  // The default window size.
    int32_t rule_parameter = 0;
    // The config key that overrides `rule_parameter`, if any.
    const char* rule_parameter_key = nullptr;
    bool requires_enable_key = false;  // Whether windows apply only if use_sliding_window is true.
    bool reads_layer_types = true;     // Whether layer_types overrides `rule`.
  };

  // Selects the layers that apply RoPE.
  enum class RopeLayers : uint8_t {
    kAll,
    kListed,        // The layers selected by no_rope_layers, or else by no_rope_layer_interval.
    kWindowed,      // The layers that have a window.
    kWindowedOrAll  // The layers that have a window, or all layers if the model has no window.
  };
  enum class Scale : uint8_t { kHeadDim, kQueryScalar, kMultiplier };
  enum class MRope : uint8_t { kNone, kSections, kInterleaved };

  // Space-separated model_type values. The first is the family's name in messages.
  const char* model_types = "";
  Sizes sizes;
  Pairing pairing = Pairing::kHalf;
  double theta = 1e4;
  const char* theta_key = "rope_theta";
  // If nonzero, the theta of a separate table for windowed layers, which ignores rope_scaling.
  double window_theta = 0;
  const char* window_theta_key = nullptr;
  double rotary_fraction = 0;  // If 0, the whole head is always rotated.
  const char* fraction_key = "partial_rotary_factor";
  bool reads_rotary_dim = false;  // Whether the key rotary_dim may replace the fraction.
  // If nonzero, the default rotary_dim of a family that has a single fixed-length table.
  int32_t fixed_rotary_dim = 0;
  const char* rope_parameters = nullptr;  // The default value of rope_parameters, as JSON.
  // The default LongRoPE switch length. If nonzero, the RoPE type "yarn" means LongRoPE.
  int32_t original_positions = 0;
  // Whether short_mscale and long_mscale are the LongRoPE attention factors.
  bool longrope_mscales = false;
  MRope mrope = MRope::kNone;
  int32_t mrope_section[3] = {};
  Windows windows;
  RopeLayers rope_layers = RopeLayers::kAll;
  Scale scale = Scale::kHeadDim;
  // The MLA defaults, if kv_lora_rank is nonzero. A v_head_dim of 0 means hidden_size / q_heads.
  MlaSpec mla;
  bool reads_rope_interleave = false;  // Whether the key rope_interleave selects the pairing.
  bool multi_query = false;            // Whether KV heads are counted by Falcon's rules.
  bool may_be_nested = false;          // Whether the text model's keys may be in text_config.
  const char* aliases = "";            // Space-separated "key=alias" pairs.
  // Space-separated keys whose names suggest that they affect the cache, but do not.
  const char* ignored_keys = "";
};

absl::Span<const Family> GetFamilies();

// Returns the family of `model_type`, or null if it is not in the table.
const Family* FindFamily(absl::string_view model_type);

// If `model_type` only wraps a text model of any family, returns the model_type to assume when the
// nested config states none. Otherwise returns an empty string.
absl::string_view GetWrappedModelType(absl::string_view model_type);

std::string GetName(const Family& family);

}  // namespace kvkeep
