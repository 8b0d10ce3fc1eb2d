#include "server/model/unread_keys.h"

#include <algorithm>
#include <string>
#include <vector>

#include "absl/algorithm/container.h"
#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_split.h"

namespace kvkeep {
namespace {

// Substrings of key names that may affect the cache. They are matched against "_<key>_", so an
// underscore matches a word boundary.
constexpr char kCacheKeywords[] =
    // Position encoding keys.
    "_rope_ _mrope_ longrope rotary alibi _ntk_ _yarn_ _nope_ position_emb position_enc _pos_emb "
    "relative_att _rel_pos "
    // Attention mask keys.
    "window sliding _swa_ _chunk local_att global_att bidirectional local_layer "
    // Head count and size keys.
    "_kv_ key_value multi_query query_groups head_dim head_size attention_heads _num_heads_ "
    "_n_head _mla_ _cla_ k_eq_v pre_attn_scalar attention_multiplier attn_multiplier "
    // Keys for layers other than plain attention.
    "_n_layer _num_layers_ layer_types block_type block_configs per_layer_config attn_type "
    "attention_type attn_config attn_layer full_att hybrid mamba _ssm_ _conv_ linear_att "
    "linear_key recurrent cross_att encoder_decoder _sconv_ _kda_ layer_pattern "
    // Sparse attention keys.
    "indexer index_topk index_n_heads sparse_att sparse_config blocksparse compress_ratios";

// Prefixes of keys for other encoders and output heads, and of transformers' private metadata.
constexpr char kIgnoredKeyPrefixes[] =
    "_ audio_ image_ img_ mlp_ mm_ moe_ mtp_ speech_ video_ vision_ visual_ vit_";

constexpr size_t kMaxSearchedKeyBytes = 128;  // The length of the key prefix that is searched.

std::vector<absl::string_view> SplitWords(const char* text) {
  return absl::StrSplit(text, ' ', absl::SkipEmpty());
}

bool MayChangeCache(absl::string_view key) {
  static const auto& prefixes = *new std::vector(SplitWords(kIgnoredKeyPrefixes));
  static const auto& words = *new std::vector(SplitWords(kCacheKeywords));
  const std::string delimited_key =
      absl::StrCat("_", absl::AsciiStrToLower(key.substr(0, kMaxSearchedKeyBytes)), "_");
  return absl::c_none_of(prefixes, [&](auto prefix) { return absl::StartsWith(key, prefix); }) &&
         absl::c_any_of(words, [&](auto word) { return absl::StrContains(delimited_key, word); });
}

// Keys that repeat a property of the model, and the value that is consistent with that property.
struct RedundantKeyCheck {
  std::vector<absl::string_view> keys;
  double value;
};

int32_t GetMaxWindowTokens(const ModelSpec& model) {
  return std::ranges::max(model.layers, {}, &LayerSpec::window_tokens).window_tokens;
}

std::vector<RedundantKeyCheck> BuildRedundantKeyChecks(const Family& family, const RopeConfig& rope,
                                                       const ModelSpec& model) {
  const auto to_number = [](bool value) { return value ? 1.0 : 0.0; };
  const double query_dim =
      model.mla ? model.mla->qk_nope_head_dim + model.mla->qk_rope_head_dim : model.head_dim;
  const std::vector<absl::string_view> fraction_keys =
      SplitWords("partial_rotary_factor rotary_pct rope_pct rope_percent rotary_percentage");
  std::vector<RedundantKeyCheck> checks = {
      {SplitWords("num_layers n_layer n_layers"), static_cast<double>(model.layers.size())},
      {SplitWords("num_heads n_head n_heads"), 1.0 * model.num_q_heads},
      {SplitWords("num_key_value_heads num_kv_heads n_head_kv n_kv_heads num_query_groups "
                  "multi_query_group_num"),
       1.0 * model.num_kv_heads},
      {SplitWords("head_dim head_size attention_head_dim kv_channels qk_head_dim v_head_dim"),
       query_dim},
      {SplitWords("rotary_dim"), 1.0 * rope.rotary_dim},
      {fraction_keys, rope.rotary_dim / query_dim},
      {SplitWords("rope_theta rotary_emb_base rotary_base"), rope.theta},
      {SplitWords("rope_interleave rope_interleaved rope_traditional rotary_emb_interleaved"),
       to_number(model.pairing == Pairing::kInterleaved)},
      {SplitWords("rotary use_rope use_rotary_pos_emb"), to_number(rope.rotary_dim > 0)},
      {SplitWords("mrope_interleaved"), to_number(family.mrope == Family::MRope::kInterleaved)},
      {SplitWords("use_mla"), to_number(model.mla.has_value())},
      {SplitWords("is_causal causal rotary_scaling_factor rope_ratio"), 1},
  };
  if (model.mla) {  // For MLA, transformers saves the rotary size as head_dim.
    checks.push_back({SplitWords("head_dim"), 1.0 * rope.rotary_dim});
    checks.push_back({fraction_keys, 1});
  }
  if (const int32_t window = GetMaxWindowTokens(model); window > 0) {
    checks.push_back({SplitWords("sliding_window_size"), 1.0 * window});
    checks.push_back({SplitWords("use_sliding_window"), 1});
  }
  return checks;
}

// Returns whether the value of `key` implies that the model does not use RoPE.
bool ReplacesRope(const ConfigObject& object, const std::string& key) {
  if (key == "alibi" || key == "use_alibi") return object.HasValue(key, 1);
  return key == "position_embedding_type" &&
         std::ranges::contains(SplitWords("absolute alibi nope"),
                               object.ReadString(key).value_or(""));
}

// Reports `key` as unsupported. The message suggests flags only if the key disables RoPE, because
// whether any other key can be ignored depends on the engine's code.
void RejectKey(const ConfigObject& object, const std::string& key, const Family& family) {
  std::string message =
      absl::StrFormat("%s may change the cache, and is not supported in the %s family",
                      object.DescribeKey(key), GetName(family));
  if (family.mla.kv_lora_rank == 0 && ReplacesRope(object, key)) {
    absl::StrAppend(&message,
                    "; for a pool without RoPE, whose engine handles positions, pass --set "
                    "rotary_dim=0 --ignore-key ",
                    object.GetKeyPath(key));
  }
  object.ReportError(message);
}

// Checks the keys that cannot be validated by comparison with a single number.
void CheckSpecialKeys(const ConfigObject& config, const Family& family, const ModelSpec& model) {
  config.SkipKeys(SplitWords(family.ignored_keys));
  config.SkipKeys({"max_window_layers", "chunk_size_feed_forward"});
  if (config.HasKey("layer_types")) config.SkipKeys({"sliding_window_pattern"});
  if (GetMaxWindowTokens(model) == 0) config.SkipKeys({"use_sliding_window"});
  if (family.windows.rule == Family::WindowRule::kNone && config.HasKey("sliding_window")) {
    const int32_t window = config.ReadInt("sliding_window", -1, kMaxModelTokens).value_or(0);
    if (window > 0 && window < model.usable_tokens && !config.HasValue("use_sliding_window", 0)) {
      RejectKey(config, "sliding_window", family);
    }
  }
  if (const auto type = config.ReadString("position_embedding_type")) {
    const char* pairing_type = model.pairing == Pairing::kHalf ? "rope_gpt_neox" : "rope_gptj";
    if (*type != "rope" && *type != "rotary" && *type != pairing_type) {
      RejectKey(config, "position_embedding_type", family);
    }
  }
}

}  // namespace

void CheckUnreadKeys(const ConfigObject& config, const Family& family, const RopeConfig& rope,
                     const ModelSpec& model) {
  const std::vector<RedundantKeyCheck> checks = BuildRedundantKeyChecks(family, rope, model);
  // Returns whether `key` can be ignored. If `strict` is true, every key name is assumed to affect
  // the cache.
  const auto is_ignorable = [&](const ConfigObject& object, const std::string& key, bool strict) {
    bool is_redundant_key = false;
    for (const RedundantKeyCheck& check : checks) {
      if (!std::ranges::contains(check.keys, key)) continue;
      if (object.HasValue(key, check.value)) return true;
      is_redundant_key = true;
    }
    if (is_redundant_key) return false;
    if (strict) {
      const bool is_multiplier = key == "factor" || key == "attn_factor" ||
                                 key == "attention_factor" || key == "extrapolation_factor";
      return is_multiplier ? object.HasValue(key, 1) : !object.IsTruthy(key);
    }
    return !object.IsTruthy(key) || !MayChangeCache(key);
  };

  CheckSpecialKeys(config, family, model);
  for (const std::string& key : config.GetUnreadKeys()) {
    if (!is_ignorable(config, key, /*strict=*/false)) return RejectKey(config, key, family);
  }
  for (const ConfigObject& source : rope.sources) {
    for (const std::string& key : source.GetUnreadKeys()) {
      if (!is_ignorable(source, key, /*strict=*/true)) return RejectKey(source, key, family);
    }
  }
}

}  // namespace kvkeep
