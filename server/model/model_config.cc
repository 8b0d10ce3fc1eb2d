// Implements ParseModelConfig, which finds the text model and its family, and then reads the heads,
// RoPE parameters and layers.
#include <algorithm>
#include <cmath>
#include <string>
#include <utility>

#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "kernels/base/quote.h"
#include "kernels/base/status_macros.h"
#include "server/model/config_reader.h"
#include "server/model/families.h"
#include "server/model/layer_config.h"
#include "server/model/model_spec.h"
#include "server/model/rope_config.h"
#include "server/model/unread_keys.h"

namespace kvkeep {
namespace {

constexpr size_t kMaxOverrides = 64;
constexpr size_t kMaxOverrideBytes = 64 << 10;
// One family for each kind of config: plain, sliding window, partial RoPE, two tables, chunked
// attention, M-RoPE and MLA.
constexpr const char* kRepresentativeFamilies[] = {"llama",  "mistral",  "phi3",       "gemma3",
                                                   "llama4", "qwen3_vl", "deepseek_v3"};

struct TextModel {
  ConfigObject config;
  const Family* family = nullptr;  // Null if the architecture is unknown.
  bool has_defaults = false;       // Whether absent sizes may be taken from the family.
  std::string outer_type;
  std::string inner_type;  // The model_type of the nested text model, if there is one.
};

// Returns the nested text model's config and true, or `root` and false if there is none.
std::pair<ConfigObject, bool> FindNestedConfig(const ConfigObject& root) {
  for (const char* key : {"text_config", "llm_config", "language_config"}) {
    if (!root.HasKey(key)) continue;
    if (const ConfigObject nested = root.ReadObject(key); !nested.empty()) {
      return {nested.MakeRootView(), true};
    }
  }
  return {root, false};
}

absl::StatusOr<TextModel> FindTextModel(const ConfigObject& root,
                                        absl::string_view requested_family) {
  const std::string outer = root.ReadString("model_type").value_or("");
  const Family* outer_family = FindFamily(outer);
  const auto [config, nested] = outer_family != nullptr && !outer_family->may_be_nested
                                    ? std::pair(root, false)
                                    : FindNestedConfig(root);
  const std::string inner = nested ? config.ReadString("model_type").value_or("") : "";
  const absl::string_view wrapped = GetWrappedModelType(outer);
  const Family* detected_family = outer_family;
  if (!wrapped.empty()) detected_family = FindFamily(inner.empty() ? wrapped : inner);

  if (!requested_family.empty()) {
    const Family* family =
        FindFamily(absl::AsciiStrToLower(absl::StripAsciiWhitespace(requested_family)));
    if (family == nullptr) {
      std::string known_types;
      for (const Family& known_family : GetFamilies()) {
        absl::StrAppend(&known_types, " ", known_family.model_types);
      }
      return InvalidArgument("--family %s is not one of:%s", EscapeText(requested_family),
                             known_types);
    }
    return TextModel{config, family, family == outer_family || family == FindFamily(inner), outer,
                     inner};
  }
  return TextModel{config, detected_family, detected_family == outer_family || nested, outer,
                   inner};
}

absl::Status CheckOverrideSizes(const ModelOverrides& overrides) {
  for (const auto* list : {&overrides.ignore_keys, &overrides.settings}) {
    size_t bytes = 0;
    for (const std::string& item : *list) bytes += item.size();
    if (list->size() > kMaxOverrides || bytes > kMaxOverrideBytes) {
      return InvalidArgument(
          "--set or --ignore-key has %d values of %d bytes in total; the limits are %d values and "
          "%d bytes",
          list->size(), bytes, kMaxOverrides, kMaxOverrideBytes);
    }
  }
  return absl::OkStatus();
}

// Reports an error for each absent size that would otherwise take the family's default.
void RequireSizes(const ConfigObject& config, const Family& family) {
  for (const char* key : {"num_hidden_layers", "num_attention_heads", "max_position_embeddings"}) {
    config.RequireKey(key);
  }
  if (!config.HasKey("head_dim") || family.sizes.head_dim == Family::kAlwaysDerived) {
    config.RequireKey("hidden_size");
  }
  if (family.sizes.kv_heads > 0) config.RequireKey("num_key_value_heads");
  if (family.sizes.head_dim > 0) config.RequireKey("head_dim");
  if (family.mla.kv_lora_rank > 0) {
    for (const char* key : {"kv_lora_rank", "qk_nope_head_dim", "qk_rope_head_dim"}) {
      config.RequireKey(key);
    }
  }
}

// Rejects null RoPE keys in the config of another architecture, where null may mean "no RoPE"
// although the code of `family` would substitute a default.
void RejectNullRope(const ConfigObject& config, const Family& family) {
  for (const ConfigObject& object : {config, config.ReadObject("rope_parameters")}) {
    for (const char* key : {"rope_theta", "full_attention", "sliding_attention"}) {
      if (!object.IsNull(key) || config.WasSet("rotary_dim")) continue;
      config.ReportError(
          absl::StrFormat("%s may mean layers without RoPE, which the %s family would rotate",
                          object.DescribeKey(key), GetName(family)));
    }
  }
}

// Applies the overrides and the family's defaults and aliases to `text.config`.
void PrepareConfig(TextModel& text, const ModelOverrides& overrides) {
  ConfigObject& config = text.config;
  const Family& family = *text.family;
  for (const std::string& path : overrides.ignore_keys) config.EraseKey(path);
  for (const std::string& setting : overrides.settings) config.ApplySetting(setting);
  if (family.rope_parameters != nullptr && !config.IsTruthy("rope_scaling")) {
    config.SetDefault("rope_parameters", family.rope_parameters);
  }
  for (const absl::string_view pair : absl::StrSplit(family.aliases, ' ', absl::SkipEmpty())) {
    const size_t equals = pair.find('=');
    config.AddAlias(pair.substr(0, equals), pair.substr(equals + 1));
  }
  if (overrides.pairing) {
    config.SkipKeys(
        {"rope_interleave", "rope_interleaved", "rope_traditional", "rotary_emb_interleaved"});
  }
  if (!text.has_defaults) RejectNullRope(config, family);
  if (!text.has_defaults || family.sizes.layers == 0) RequireSizes(config, family);
}

// Reads the size `key`. Returns `derived` if the key is null, if the family never reads it, or if
// it is absent and `family_default` is Family::kDerived.
int32_t ReadSizeOrDerive(const ConfigObject& config, const char* key, int32_t max,
                         int32_t family_default, int32_t derived) {
  if (family_default == Family::kAlwaysDerived || config.IsNull(key)) return derived;
  return config.ReadInt(key, 1, max).value_or(family_default > 0 ? family_default : derived);
}

int32_t ReadKvHeads(const ConfigObject& config, const Family& family, int32_t q_heads) {
  if (!family.multi_query) {
    return ReadSizeOrDerive(config, "num_key_value_heads", kMaxModelHeads, family.sizes.kv_heads,
                            q_heads);
  }
  config.SkipKeys({"num_kv_heads", "multi_query"});
  if (config.ReadBool("new_decoder_architecture").value_or(false)) {
    return config.ReadInt("num_kv_heads", 1, kMaxModelHeads).value_or(q_heads);
  }
  return config.ReadBool("multi_query").value_or(true) ? 1 : q_heads;
}

MlaSpec ReadMla(const ConfigObject& config, const MlaSpec& defaults, int32_t hidden_per_head) {
  config.SkipKeys({"num_key_value_heads"});
  const auto read_size = [&](const char* key, int32_t family_default) {
    if (config.IsNull(key)) config.RequireKey(key);
    return config.ReadInt(key, 1, kMaxModelHeadDim).value_or(family_default);
  };
  return {
      .kv_lora_rank = read_size("kv_lora_rank", defaults.kv_lora_rank),
      .q_lora_rank =
          ReadSizeOrDerive(config, "q_lora_rank", kMaxModelTokens, defaults.q_lora_rank, 0),
      .qk_nope_head_dim = read_size("qk_nope_head_dim", defaults.qk_nope_head_dim),
      .qk_rope_head_dim = read_size("qk_rope_head_dim", defaults.qk_rope_head_dim),
      .v_head_dim = ReadSizeOrDerive(config, "v_head_dim", kMaxModelHeadDim, defaults.v_head_dim,
                                     hidden_per_head),
  };
}

void ReadHeads(const ConfigObject& config, const Family& family, ModelSpec& model) {
  const Family::Sizes& sizes = family.sizes;
  model.num_q_heads =
      config.ReadInt("num_attention_heads", 1, kMaxModelHeads).value_or(std::max(sizes.q_heads, 1));
  const int32_t hidden_per_head =
      config.ReadInt("hidden_size", 1, kMaxModelTokens).value_or(sizes.hidden_size) /
      model.num_q_heads;
  if (family.mla.kv_lora_rank > 0) {
    model.mla = ReadMla(config, family.mla, hidden_per_head);
    model.num_kv_heads = 1;
    model.head_dim = model.mla->kv_lora_rank + model.mla->qk_rope_head_dim;
  } else {
    model.num_kv_heads = ReadKvHeads(config, family, model.num_q_heads);
    model.head_dim =
        ReadSizeOrDerive(config, "head_dim", kMaxModelHeadDim, sizes.head_dim, hidden_per_head);
  }
}

Pairing ReadPairing(const ConfigObject& config, const Family& family) {
  if (!family.reads_rope_interleave) return family.pairing;
  const bool interleaved =
      config.ReadBool("rope_interleave").value_or(!config.IsNull("rope_interleave"));
  return interleaved ? Pairing::kInterleaved : Pairing::kHalf;
}

double ReadSoftmaxScale(const ConfigObject& config, const Family& family, const RopeConfig& rope,
                        const ModelSpec& model) {
  if (model.mla) {
    return rope.mla_scale / std::sqrt(model.mla->qk_nope_head_dim + model.mla->qk_rope_head_dim);
  }
  switch (family.scale) {
    case Family::Scale::kQueryScalar:
      return 1 / std::sqrt(config.ReadNumber("query_pre_attn_scalar", 1e-6, 1e9).value_or(256));
    case Family::Scale::kMultiplier:
      return config.ReadNumber("attention_multiplier", 1e-9, 1e6).value_or(1);
    case Family::Scale::kHeadDim:
      break;
  }
  return 1 / std::sqrt(model.head_dim);
}

std::optional<DType> ReadDType(const ConfigObject& text, const ConfigObject& root) {
  for (const ConfigObject* config : {&text, &root}) {
    for (const char* key : {"dtype", "torch_dtype"}) {
      const absl::StatusOr<DType> dtype = ParseDType(config->ReadString(key).value_or(""));
      if (dtype.ok()) return *dtype;
    }
  }
  return std::nullopt;
}

// Sets the table index of each layer that applies RoPE, and adds the distinct tables to `model`.
void AssignTables(const RopeConfig& rope, ModelSpec& model) {
  for (LayerSpec& layer : model.layers) {
    if (rope.rotary_dim == 0) layer.table = -1;
    if (layer.table < 0) continue;
    const RopeSpec& table =
        rope.window_table && layer.window_tokens > 0 ? *rope.window_table : rope.table;
    layer.table = std::ranges::find(model.tables, table) - model.tables.begin();
    if (layer.table == std::ssize(model.tables)) model.tables.push_back(table);
  }
  model.rotary_dim = model.tables.empty() ? 0 : rope.rotary_dim;
  if (!model.tables.empty()) model.mrope_axes = rope.mrope_axes;
}

absl::StatusOr<ModelSpec> ReadModel(const ConfigDocument& document, const ConfigObject& root,
                                    TextModel text, const ModelOverrides& overrides) {
  PrepareConfig(text, overrides);
  const ConfigObject& config = text.config;
  const Family& family = *text.family;

  ModelSpec model;
  model.family = GetName(family);
  model.dtype = ReadDType(config, root);
  model.pairing = overrides.pairing ? *overrides.pairing : ReadPairing(config, family);
  model.max_position_embeddings = config.ReadInt("max_position_embeddings", 1, kMaxModelTokens)
                                      .value_or(family.sizes.positions);
  model.fixed_length = family.fixed_rotary_dim != 0;
  const int32_t num_layers =
      config.ReadInt("num_hidden_layers", 1, kMaxModelLayers).value_or(family.sizes.layers);
  ReadHeads(config, family, model);
  KVKEEP_RETURN_IF_ERROR(document.status());
  KVKEEP_RETURN_IF_ERROR(CheckModelHeads(model));

  const RopeConfig rope = ReadRopeConfig(config, family, model);
  model.usable_tokens = rope.usable_tokens;
  model.softmax_scale = ReadSoftmaxScale(config, family, rope, model);
  model.layers = ReadLayerConfig(config, family, num_layers);
  AssignTables(rope, model);
  CheckUnreadKeys(config, family, rope, model);
  config.CheckSettingsWereRead();
  KVKEEP_RETURN_IF_ERROR(document.status());
  KVKEEP_RETURN_IF_ERROR(CheckModelHeads(model));
  return model;
}

// Returns OK if `family` can interpret every cache-related key of the config.
absl::Status CheckFamilyReadsConfig(absl::string_view json_text, const ModelOverrides& overrides,
                                    absl::string_view family) {
  ConfigDocument document;
  KVKEEP_ASSIGN_OR_RETURN(const ConfigObject root, document.ParseText(json_text));
  KVKEEP_ASSIGN_OR_RETURN(TextModel text, FindTextModel(root, family));
  if (!text.has_defaults) RejectNullRope(text.config, *text.family);
  text.has_defaults = true;
  return ReadModel(document, root, std::move(text), overrides).status();
}

// Returns the error for an unknown architecture. The message suggests --family only if some family
// can read the config, and names a family only if the text model in the config specifies that
// family.
absl::Status MakeUnknownArchitectureError(absl::string_view json_text,
                                          const ModelOverrides& overrides, const TextModel& text) {
  const std::string model_type =
      absl::StrCat(text.outer_type, text.inner_type.empty() ? "" : "/", text.inner_type);
  const std::string cause = text.outer_type.empty() ? "the config has no model_type"
                                                    : absl::StrCat("model_type ", Quote(model_type),
                                                                   " is not a known architecture");
  const auto can_read = [&](absl::string_view family) {
    return CheckFamilyReadsConfig(json_text, overrides, family).ok();
  };
  if (FindFamily(text.inner_type) != nullptr && can_read(text.inner_type)) {
    return InvalidArgument("%s; read its text model with --family %s", cause, text.inner_type);
  }
  if (std::ranges::any_of(kRepresentativeFamilies, can_read)) {
    return InvalidArgument(
        "%s, so its RoPE pairing and defaults are unknown; only if its attention code is a known "
        "architecture's, name that one with --family",
        cause);
  }
  return InvalidArgument("%s, and its config describes a cache that kvkeep does not support",
                         cause);
}

}  // namespace

absl::StatusOr<ModelSpec> ParseModelConfig(absl::string_view json_text,
                                           const ModelOverrides& overrides) {
  KVKEEP_RETURN_IF_ERROR(CheckOverrideSizes(overrides));
  ConfigDocument document;
  KVKEEP_ASSIGN_OR_RETURN(const ConfigObject root, document.ParseText(json_text));
  KVKEEP_ASSIGN_OR_RETURN(TextModel text, FindTextModel(root, overrides.family));
  if (text.family == nullptr) return MakeUnknownArchitectureError(json_text, overrides, text);
  return ReadModel(document, root, std::move(text), overrides);
}

}  // namespace kvkeep
