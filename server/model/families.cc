#include "server/model/families.h"

#include "absl/algorithm/container.h"
#include "absl/strings/str_split.h"

namespace kvkeep {
namespace {

using enum Family::WindowRule;
using MRope = Family::MRope;
using RopeLayers = Family::RopeLayers;
using Scale = Family::Scale;

constexpr int32_t kAlwaysDerived = Family::kAlwaysDerived;
constexpr Pairing kInterleaved = Pairing::kInterleaved;

constexpr Family::Windows MakeUniformWindows(int32_t tokens) {
  return {.rule = kAll, .tokens = tokens, .reads_layer_types = false};
}
constexpr Family::Windows MakeQwenWindows(Family::WindowRule rule, int32_t layer) {
  return {.rule = rule,
          .tokens = 4096,
          .rule_parameter = layer,
          .rule_parameter_key = "max_window_layers",
          .requires_enable_key = true};
}

// The values come from the config and model classes of transformers 5.27.
// Sizes: {layers, hidden, query heads, KV heads, head_dim, positions}.
// MLA: {kv_lora_rank, q_lora_rank, qk_nope_head_dim, qk_rope_head_dim, v_head_dim}.
// clang-format off
constexpr Family kFamilies[] = {
    {.model_types = "afmoe", .sizes = {32, 2048, 16, 0, 128, 16384},
     .windows = {kLastIsFull, 1024, 4, "global_attn_every_n_layers"},
     .rope_layers = RopeLayers::kWindowed},
    {.model_types = "apertus", .sizes = {32, 4096, 32, 0, 0, 65536}, .theta = 12e6,
     .rope_parameters = R"({"rope_type": "llama3", "rope_theta": 12e6, "factor": 8,
         "original_max_position_embeddings": 8192, "low_freq_factor": 1, "high_freq_factor": 4})"},
    {.model_types = "arcee", .sizes = {32, 2560, 32, 0, 0, 4096}},
    {.model_types = "bitnet", .sizes = {30, 2560, 20, 5, 0, 2048}, .theta = 5e5},
    {.model_types = "cohere", .sizes = {40, 8192, 64, 0, 0, 8192}, .pairing = kInterleaved, .theta = 5e5},
    {.model_types = "cohere2", .sizes = {40, 8192, 64, 0, 0, 8192}, .pairing = kInterleaved,
     .windows = {kLastIsFull, 4096, 4, "sliding_window_pattern"},
     .rope_layers = RopeLayers::kWindowed},
    {.model_types = "cwm", .sizes = {64, 6144, 48, 8, 128, 131072}, .theta = 1e6,
     .rope_parameters = R"({"rope_type": "llama3", "rope_theta": 1e6, "factor": 16,
         "original_max_position_embeddings": 8192, "low_freq_factor": 1, "high_freq_factor": 4})",
     .windows = {kFirstIsFull, 8192, 4}},
    {.model_types = "deepseek_v2", .sizes = {32, 4096, 32, 0, 0, 2048}, .pairing = kInterleaved,
     .mla = {512, 1536, 128, 64, 128}},
    {.model_types = "deepseek_v3 kimi_k2", .sizes = {61, 7168, 128, 0, 0, 4096}, .pairing = kInterleaved,
     .mla = {512, 1536, 128, 64, 128}, .reads_rope_interleave = true},
    {.model_types = "dots1", .sizes = {62, 4608, 32, 32, 0, 2048},
     .windows = {kFromLayer, 4096, 62, "max_window_layers"}},
    {.model_types = "ernie4_5", .sizes = {18, 1024, 16, 2, 128, 131072}, .pairing = kInterleaved,
     .theta = 5e5},
    {.model_types = "ernie4_5_moe", .sizes = {28, 2560, 20, 4, 0, 131072}, .pairing = kInterleaved,
     .theta = 5e5},
    {.model_types = "exaone", .sizes = {32, 4096, 32, 8, 0, 4096}, .theta = 5e5,
     .aliases = "num_hidden_layers=num_layers"},
    {.model_types = "exaone4 exaone_moe", .sizes = {32, 4096, 32, 32, 0, 2048},
     .windows = {kLastIsFull, 4096, 4, "sliding_window_pattern"},
     .rope_layers = RopeLayers::kWindowedOrAll},
    {.model_types = "falcon", .sizes = {32, 4544, 71, kAlwaysDerived, kAlwaysDerived, 2048}, .multi_query = true,
     .aliases = "hidden_size=n_embed"},
    {.model_types = "flex_olmo", .sizes = {32, 4096, 32, 0, 0, 4096}, .theta = 5e5},
    {.model_types = "gemma", .sizes = {28, 3072, 16, 16, 256, 8192}},
    {.model_types = "gemma2 vaultgemma", .sizes = {26, 2304, 8, 4, 256, 8192},
     .windows = {kLastIsFull, 4096, 2}, .scale = Scale::kQueryScalar},
    {.model_types = "gemma3 gemma3_text", .sizes = {26, 2304, 8, 4, 256, 131072}, .theta = 1e6,
     .window_theta = 1e4, .window_theta_key = "rope_local_base_freq",
     .windows = {kLastIsFull, 4096, 6, "sliding_window_pattern"}, .scale = Scale::kQueryScalar,
     .may_be_nested = true},
    {.model_types = "glm glm4", .sizes = {40, 4096, 32, 2, 128, 131072}, .pairing = kInterleaved,
     .rotary_fraction = 0.5},
    {.model_types = "glm4_moe", .sizes = {46, 4096, 96, 8, 0, 131072}, .rotary_fraction = 0.5},
    {.model_types = "glm4_moe_lite", .sizes = {47, 2048, 20, 0, 0, 202752}, .pairing = kInterleaved,
     .mla = {512, 768, 192, 64, 256}, .reads_rope_interleave = true},
    {.model_types = "glm4v glm4v_text", .sizes = {40, 4096, 32, 2, kAlwaysDerived, 32768},
     .pairing = kInterleaved, .rotary_fraction = 1, .mrope = MRope::kSections,
     .mrope_section = {8, 12, 12}, .may_be_nested = true},
    {.model_types = "glm4v_moe glm4v_moe_text", .sizes = {46, 4096, 96, 8, 0, 65536},
     .rotary_fraction = 0.5, .mrope = MRope::kSections, .mrope_section = {8, 12, 12},
     .may_be_nested = true},
    {.model_types = "gpt_neox", .sizes = {44, 6144, 64, kAlwaysDerived, kAlwaysDerived, 2048},
     .theta_key = "rotary_emb_base", .rotary_fraction = 0.25, .fraction_key = "rotary_pct"},
    {.model_types = "gpt_oss", .sizes = {36, 2880, 64, 8, 64, 131072}, .theta = 15e4,
     .rope_parameters = R"({"rope_type": "yarn", "factor": 32, "truncate": false,
         "original_max_position_embeddings": 4096})",
     .windows = {kLastIsFull, 128, 2}},
    {.model_types = "gptj codegen", .sizes = {28, 4096, 16, kAlwaysDerived, kAlwaysDerived, 2048},
     .pairing = kInterleaved, .fixed_rotary_dim = 64,
     .aliases = "num_hidden_layers=n_layer hidden_size=n_embd num_attention_heads=n_head "
                "max_position_embeddings=n_positions"},
    {.model_types = "granite granitemoe granitemoeshared", .sizes = {32, 4096, 32, 0, 0, 2048},
     .scale = Scale::kMultiplier},
    {.model_types = "helium", .sizes = {24, 2560, 20, 20, 128, 4096}, .pairing = kInterleaved,
     .theta = 1e5},
    {.model_types = "internlm3", .sizes = {48, 4096, 32, 2, 128, 32768}},
    {.model_types = "jais2", .sizes = {32, 3328, 26, 0, 0, 8192}},
    {.model_types = "llama", .sizes = {32, 4096, 32, 0, 0, 2048}},
    {.model_types = "llama4 llama4_text", .sizes = {48, 5120, 40, 8, 128, 131072},
     .pairing = kInterleaved, .theta = 5e5, .windows = {kChunkedWithRope, 8192},
     .rope_layers = RopeLayers::kListed, .may_be_nested = true,
     .aliases = "no_rope_layer_interval=nope_layer_interval"},
    {.model_types = "minicpm3", .sizes = {62, 2560, 40, 0, 0, 32768}, .mla = {256, 768, 64, 32, 0}},
    {.model_types = "minimax_m2", .sizes = {62, 3072, 48, 8, 128, 196608}, .theta = 5e6,
     .rotary_fraction = 1, .reads_rotary_dim = true, .ignored_keys = "attn_type_list"},
    {.model_types = "ministral3", .sizes = {34, 4096, 32, 8, 128, 262144},
     .rope_parameters = R"({"rope_type": "yarn", "rope_theta": 1e6, "factor": 16,
         "original_max_position_embeddings": 16384, "mscale": 1, "mscale_all_dim": 1})",
     .windows = MakeUniformWindows(0)},
    {.model_types = "mistral ministral", .sizes = {32, 4096, 32, 8, 0, 131072}, .windows = {kAll, 4096}},
    {.model_types = "mistral4", .sizes = {36, 4096, 32, 0, 0, 1048576}, .pairing = kInterleaved,
     .rope_parameters = R"({"rope_type": "yarn", "rope_theta": 1e4, "factor": 128,
         "original_max_position_embeddings": 8192, "mscale": 1, "mscale_all_dim": 1})",
     .mla = {256, 1024, 64, 64, 128}, .reads_rope_interleave = true},
    {.model_types = "mixtral", .sizes = {32, 4096, 32, 8, 0, 131072}, .theta = 1e6,
     .windows = MakeUniformWindows(0)},
    {.model_types = "nemotron", .sizes = {32, 6144, 48, 0, 0, 4096}, .rotary_fraction = 0.5},
    {.model_types = "olmo olmo2", .sizes = {32, 4096, 32, 0, 0, 2048}},
    {.model_types = "olmo3", .sizes = {32, 4096, 32, 0, 0, 2048}, .theta = 5e5, .window_theta = 5e5,
     .windows = {kLastIsFull, 4096, 4}},
    {.model_types = "olmoe", .sizes = {16, 2048, 16, 0, 0, 4096}},
    {.model_types = "persimmon", .sizes = {36, 4096, 64, kAlwaysDerived, kAlwaysDerived, 16384},
     .rotary_fraction = 0.5},
    {.model_types = "phi", .sizes = {24, 2048, 32, 0, 0, 2048}, .rotary_fraction = 0.5},
    {.model_types = "phi3 phi3_v phi4mm", .sizes = {32, 3072, 32, 0, 0, 4096}, .rotary_fraction = 1,
     .original_positions = 4096, .windows = MakeUniformWindows(0)},
    {.model_types = "phi4_multimodal", .sizes = {32, 3072, 32, 8, 0, 131072}, .rotary_fraction = 1,
     .original_positions = 4096, .windows = MakeUniformWindows(0)},
    {.model_types = "phimoe", .sizes = {32, 4096, 32, 8, 0, 131072}, .theta = 1e6,
     .longrope_mscales = true, .windows = MakeUniformWindows(0)},
    {.model_types = "qwen2 mimo", .sizes = {32, 4096, 32, 32, 0, 32768}, .windows = MakeQwenWindows(kFromLayer, 28)},
    {.model_types = "qwen2_moe", .sizes = {24, 2048, 16, 16, 0, 32768}, .windows = MakeQwenWindows(kEvenBelow, 28)},
    {.model_types = "qwen2_vl qwen2_vl_text qwen2_5_vl qwen2_5_vl_text",
     .sizes = {80, 8192, 64, 8, kAlwaysDerived, 32768}, .theta = 1e6, .mrope = MRope::kSections,
     .mrope_section = {16, 24, 24}, .windows = MakeQwenWindows(kFromLayer, 80), .may_be_nested = true},
    {.model_types = "qwen3", .sizes = {32, 4096, 32, 32, 128, 32768}, .windows = MakeQwenWindows(kFromLayer, 28)},
    {.model_types = "qwen3_moe", .sizes = {24, 2048, 32, 4, 0, 32768},
     .windows = {.rule = kAll, .tokens = 4096, .requires_enable_key = true, .reads_layer_types = false}},
    {.model_types = "qwen3_vl qwen3_vl_text", .sizes = {32, 4096, 32, 32, 128, 128000}, .theta = 5e5,
     .mrope = MRope::kInterleaved, .mrope_section = {24, 20, 20}, .may_be_nested = true},
    {.model_types = "qwen3_vl_moe qwen3_vl_moe_text", .sizes = {24, 2048, 16, 16, 0, 128000},
     .theta = 5e5, .mrope = MRope::kInterleaved, .mrope_section = {24, 20, 20}, .may_be_nested = true},
    {.model_types = "seed_oss", .sizes = {64, 4096, 80, 8, 128, 524288}},
    {.model_types = "smollm3", .sizes = {36, 2048, 16, 4, 0, 32768}, .theta = 2e6,
     .windows = {.rule = kWithoutRope, .requires_enable_key = true}, .rope_layers = RopeLayers::kListed},
    {.model_types = "solar_open", .sizes = {48, 4096, 64, 8, 128, 131072}, .theta = 1e6,
     .rotary_fraction = 1},
    {.model_types = "stablelm", .sizes = {32, 2560, 32, 32, kAlwaysDerived, 4096}, .rotary_fraction = 0.25},
    {.model_types = "starcoder2", .sizes = {30, 3072, 24, 2, 0, 4096}, .windows = MakeUniformWindows(0)},
    {.model_types = "youtu", .sizes = {32, 2048, 16, 0, 0, 131072}, .pairing = kInterleaved,
     .mla = {512, 1536, 128, 64, 128}, .reads_rope_interleave = true},

    // internlm2 and minicpm are not in transformers, and follow the implementations in vLLM 0.10.
    {.model_types = "internlm2 minicpm"},
};
// clang-format on

struct Wrapper {
  const char* model_types;
  const char* text_model_type;
};

constexpr Wrapper kWrappers[] = {
    {"aya_vision cohere2_vision", "cohere2"},
    {"deepseek_vl idefics3 janus llava llava_next llava_next_video smolvlm video_llava vipllava",
     "llama"},
    {"granite_speech", "granite"},
    {"idefics2 mistral3", "mistral"},
    {"internvl llava_onevision qwen2_audio", "qwen2"},
    {"internvl_chat", "(none)"},
    {"kimi_k25", "deepseek_v3"},
};

bool ContainsModelType(const char* model_types, absl::string_view name) {
  return absl::c_linear_search(absl::StrSplit(model_types, ' '), name);
}

}  // namespace

absl::Span<const Family> GetFamilies() { return kFamilies; }

const Family* FindFamily(absl::string_view model_type) {
  for (const Family& family : kFamilies) {
    if (ContainsModelType(family.model_types, model_type)) return &family;
  }
  return nullptr;
}

absl::string_view GetWrappedModelType(absl::string_view model_type) {
  for (const Wrapper& wrapper : kWrappers) {
    if (ContainsModelType(wrapper.model_types, model_type)) return wrapper.text_model_type;
  }
  return {};
}

std::string GetName(const Family& family) {
  return std::string(*absl::StrSplit(family.model_types, ' ').begin());
}

}  // namespace kvkeep
