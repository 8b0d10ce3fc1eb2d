#include <random>

#include "absl/strings/str_replace.h"
#include "absl/strings/str_split.h"
#include "server/model/families.h"
#include "server/model/model_report.h"
#include "tests/unit/model/model_testing.h"

namespace kvkeep {
namespace {

using testing::DoubleNear;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::Not;
using testing::Pointwise;

// Formats each layer as the first letter of its kind and its table index, as in "s0 f-". Returns
// the error message if `model` is an error.
std::string FormatLayers(const absl::StatusOr<ModelSpec>& model) {
  if (!model.ok()) return model.status().ToString();
  std::string text;
  for (const LayerSpec& layer : model->layers) {
    absl::StrAppend(&text, text.empty() ? "" : " ", std::string(1, *GetLayerKindName(layer.kind)),
                    layer.table < 0 ? "-" : absl::StrCat(layer.table));
  }
  return text;
}

std::string FormatJsonReport(const absl::StatusOr<ModelSpec>& model) {
  EXPECT_OK(model);
  return model.ok() ? FormatModelAsJson(*model) : "";
}

void ExpectFrequencies(const RopeFrequencies& actual, const std::vector<double>& inv_freq) {
  EXPECT_THAT(actual.inv_freq, Pointwise(DoubleNear(1e-9), inv_freq));
}

TEST(ModelConfigTest, AbsentKeysUseFamilyDefaultsAndNullKeysAreDerived) {
  ASSERT_OK_AND_ASSIGN(ModelSpec model, ParseModelConfig(R"({"model_type": "qwen3_moe"})"));
  EXPECT_EQ(model.num_kv_heads, 4);
  EXPECT_EQ(model.head_dim, 64);
  EXPECT_EQ(ParseTinyConfig("qwen3")->head_dim, 128);
  EXPECT_EQ(ParseTinyConfig("qwen3", R"("head_dim": null)")->head_dim, 8);
  EXPECT_EQ(ParseTinyConfig("mistral", R"("num_key_value_heads": null)")->num_kv_heads, 4);
}

TEST(ModelConfigTest, EveryModelTypeMapsToItsFamily) {
  for (const Family& family : GetFamilies()) {
    for (const absl::string_view name : absl::StrSplit(family.model_types, ' ')) {
      EXPECT_EQ(FindFamily(name), &family) << name;
      EXPECT_EQ(GetWrappedModelType(name), "") << name;
    }
  }
}

TEST(ModelConfigTest, FamilyDeterminesPairing) {
  EXPECT_EQ(ParseTinyConfig("glm4")->pairing, Pairing::kInterleaved);
  EXPECT_EQ(ParseTinyConfig("glm4_moe")->pairing, Pairing::kHalf);
  EXPECT_EQ(ParseTinyConfig("kimi_k2")->pairing, Pairing::kInterleaved);
  EXPECT_EQ(ParseTinyConfig("deepseek_v3", R"("rope_interleave": false)")->pairing, Pairing::kHalf);
}

TEST(ModelConfigTest, FamilyDeterminesWindowedAndRopeLayers) {
  const std::string enable_window = R"("use_sliding_window": true, "max_window_layers": 2)";
  EXPECT_EQ(FormatLayers(ParseTinyConfig("mistral")), "s0 s0 s0 s0");
  EXPECT_EQ(FormatLayers(ParseTinyConfig("mistral", R"("sliding_window": null)")), "f0 f0 f0 f0");
  EXPECT_EQ(
      FormatLayers(ParseTinyConfig("qwen2", R"("sliding_window": 8, "max_window_layers": 0)")),
      "f0 f0 f0 f0");
  EXPECT_EQ(FormatLayers(ParseTinyConfig("qwen2", enable_window)), "f0 f0 s0 s0");
  EXPECT_EQ(FormatLayers(ParseTinyConfig("qwen2_moe", enable_window)), "s0 f0 f0 f0");
  EXPECT_EQ(FormatLayers(ParseTinyConfig("qwen3_moe", enable_window)), "s0 s0 s0 s0");
  EXPECT_EQ(FormatLayers(ParseTinyConfig("gemma3_text", R"("sliding_window_pattern": 3)")),
            "s0 s0 f1 s0");
  EXPECT_EQ(FormatLayers(ParseTinyConfig("olmo3")), "s0 s0 s0 f0");
  EXPECT_EQ(FormatLayers(ParseTinyConfig("cwm")), "f0 s0 s0 s0");
  EXPECT_EQ(FormatLayers(ParseTinyConfig("cohere2")), "s0 s0 s0 f-");
  EXPECT_EQ(FormatLayers(ParseTinyConfig("exaone4")), "s0 s0 s0 f-");
  EXPECT_EQ(FormatLayers(ParseTinyConfig("exaone4", R"("sliding_window": null)")), "f0 f0 f0 f0");
  EXPECT_EQ(FormatLayers(ParseTinyConfig("llama4", R"("no_rope_layers": [])")), "c0 c0 c0 f-");
  EXPECT_EQ(FormatLayers(ParseTinyConfig("smollm3", R"("no_rope_layers": [1, 0, 1, 1])")),
            "f0 f- f0 f0");
  EXPECT_EQ(
      FormatLayers(ParseTinyConfig("gpt_oss", R"("layer_types": ["full_attention", "full_attention",
                "sliding_attention", "full_attention"])")),
      "f0 f0 s0 f0");
}

TEST(ModelConfigTest, FalconKvHeadCountDependsOnArchitectureFlags) {
  const auto parse_kv_heads = [](const char* extra) {
    return ParseModelConfig(absl::StrCat(R"({"model_type": "falcon", "hidden_size": 64,
        "num_attention_heads": 8, "num_kv_heads": 2)",
                                         extra, "}"))
        .value()
        .num_kv_heads;
  };
  EXPECT_EQ(parse_kv_heads(""), 1);
  EXPECT_EQ(parse_kv_heads(R"(, "multi_query": false)"), 8);
  EXPECT_EQ(parse_kv_heads(R"(, "new_decoder_architecture": true)"), 2);
}

TEST(ModelConfigTest, ExaoneAndInternLm3UseFamilyDefaults) {
  EXPECT_EQ(FormatJsonReport(ParseModelConfig(R"({"model_type": "exaone", "num_layers": 2})")),
            FormatJsonReport(ParseModelConfig(R"({"model_type": "llama", "num_hidden_layers": 2,
                "num_key_value_heads": 8, "max_position_embeddings": 4096, "rope_theta": 5e5})")));
  EXPECT_EQ(FormatJsonReport(ParseModelConfig(R"({"model_type": "internlm3", "hidden_size": 64})")),
            FormatJsonReport(ParseModelConfig(R"({"model_type": "llama", "num_hidden_layers": 48,
                "num_key_value_heads": 2, "max_position_embeddings": 32768})")));
}

TEST(ModelConfigTest, MiniMaxAcceptsRotaryDimInsteadOfFraction) {
  const std::string dim = R"("rotary_dim": 64)";
  EXPECT_EQ(ParseTinyConfig("minimax_m2").value().rotary_dim, 128);
  EXPECT_EQ(ParseTinyConfig("minimax_m2", dim).value().rotary_dim, 64);
  EXPECT_EQ(
      ParseTinyConfig("minimax_m2", dim + R"(, "partial_rotary_factor": 0.5)").value().rotary_dim,
      64);
  EXPECT_TRUE(HasInvalidArgumentError(
      ParseTinyConfig("minimax_m2", dim + R"(, "partial_rotary_factor": 1)"), "rotary_dim = 64"));
  EXPECT_TRUE(HasInvalidArgumentError(ParseTinyConfig("solar_open", dim), "rotary_dim = 64"));
}

TEST(ModelConfigTest, RopeScalingDoesNotSilentlyDiscardTheFraction) {
  const std::string saved = R"("rope_parameters": {"partial_rotary_factor": 0.25})";
  const std::string scaled = saved + R"(, "rope_scaling": {"type": "linear", "factor": 2})";
  EXPECT_EQ(ParseTinyConfig("phi", saved).value().rotary_dim, 2);
  EXPECT_TRUE(HasInvalidArgumentError(ParseTinyConfig("phi", scaled),
                                      "--set rope_scaling.partial_rotary_factor="));
  for (const char* setting : {"rope_scaling.partial_rotary_factor=0.25", "rotary_dim=2"}) {
    EXPECT_EQ(ParseTinyConfig("phi", scaled, {.settings = {setting}}).value().rotary_dim, 2);
  }
  // The default rotary fraction of stablelm is 0.25, so discarding the configured 0.25 has no
  // effect.
  EXPECT_EQ(ParseTinyConfig("stablelm", scaled).value().rotary_dim, 2);
}

TEST(ModelConfigTest, ScalingChangesTheFrequencies) {
  const auto parse_table = [](const char* rope) {
    return ParseTinyConfig("llama", absl::StrCat(R"("rope_scaling": {)", rope, "}"))
        .value()
        .tables[0];
  };
  ExpectFrequencies(parse_table("").base, {1, 0.1, 0.01, 0.001});
  ExpectFrequencies(parse_table(R"("type": "linear", "factor": 2)").base,
                    {0.5, 0.05, 0.005, 0.0005});
  // At 288 tokens the length scale is 2 * 288 / 64 - 1 = 8.
  const RopeSpec dynamic = parse_table(R"("type": "dynamic", "factor": 2)");
  ExpectFrequencies(dynamic.GetFrequencies(64), {1, 0.1, 0.01, 0.001});
  ExpectFrequencies(dynamic.GetFrequencies(288), {1, 0.05, 0.0025, 0.000125});
  // The YaRN interpolation ramp extends from pair 0 to pair 2.
  const RopeSpec yarn = parse_table(R"("type": "yarn", "factor": 4)");
  ExpectFrequencies(yarn.base, {1, 0.0625, 0.0025, 0.00025});
  EXPECT_NEAR(yarn.base.attention_factor, 1.138629, 1e-6);
  ExpectFrequencies(
      parse_table(R"("type": "llama3", "factor": 2, "low_freq_factor": 1, "high_freq_factor": 1)")
          .base,
      {1, 0.1, 0.005, 0.0005});
}

TEST(ModelConfigTest, YarnAndDynamicScalingExtendTheUsableLength) {
  for (const char* type : {"yarn", "dynamic"}) {
    const std::string rope =
        absl::StrCat(R"("rope_scaling": {"factor": 4, "type": ")", type, "\"}");
    EXPECT_EQ(ParseTinyConfig("qwen2", rope).value().usable_tokens, 256);
  }
}

TEST(ModelConfigTest, PhiMoeReadsAttentionFactorsFromMscaleKeys) {
  ASSERT_OK_AND_ASSIGN(const ModelSpec model, ParseTinyConfig("phimoe", R"("rope_theta": 1e4,
      "rope_scaling": {
      "type": "longrope", "original_max_position_embeddings": 16, "short_mscale": 1.25,
      "long_mscale": 1.5, "short_factor": [1, 1, 1, 1], "long_factor": [1, 2, 4, 8]})"));
  EXPECT_EQ(model.tables[0].GetFrequencies(16).attention_factor, 1.25);
  EXPECT_EQ(model.tables[0].GetFrequencies(17).attention_factor, 1.5);
  ExpectFrequencies(model.tables[0].GetFrequencies(17), {1, 0.05, 0.0025, 0.000125});
}

TEST(ModelConfigTest, MRopeAxesAreSectionedOrInterleaved) {
  const std::string rope = R"("head_dim": 8, "rope_scaling": {"mrope_section": [2, 1, 1]})";
  EXPECT_THAT(ParseTinyConfig("qwen2_vl", rope).value().mrope_axes, ElementsAre(0, 0, 1, 2));
  EXPECT_THAT(ParseTinyConfig("qwen3_vl", rope).value().mrope_axes, ElementsAre(0, 1, 2, 0));
  EXPECT_TRUE(HasInvalidArgumentError(ParseTinyConfig("qwen2_vl"), "the 4 rotary pairs"));
  EXPECT_TRUE(
      HasInvalidArgumentError(ParseTinyConfig("qwen2", rope), "rope_scaling.mrope_section"));
}

TEST(ModelConfigTest, WrapperConfigResolvesToItsTextModel) {
  ASSERT_OK_AND_ASSIGN(const ModelSpec llava, ParseModelConfig(R"({"model_type": "llava",
      "torch_dtype": "float16", "text_config": {"num_hidden_layers": 2}})"));
  EXPECT_EQ(FormatLayers(llava), "f0 f0");
  EXPECT_EQ(llava.dtype, DType::kFloat16);
  const auto make_wrapper_config = [](const char* type) {
    return absl::StrCat(R"({"model_type": ")", type, R"(", "llm_config": )",
                        MakeTinyConfig("qwen2"), "}");
  };
  EXPECT_EQ(FormatJsonReport(ParseModelConfig(make_wrapper_config("internvl_chat"))),
            FormatJsonReport(ParseTinyConfig("qwen2")));
  EXPECT_TRUE(
      HasInvalidArgumentError(ParseModelConfig(make_wrapper_config("novel")), "--family qwen2"));
  EXPECT_EQ(FormatJsonReport(ParseModelConfig(make_wrapper_config("novel"), {.family = "qwen2"})),
            FormatJsonReport(ParseTinyConfig("qwen2")));
}

TEST(ModelConfigTest, UnknownArchitectureRequiresFamilyOverride) {
  EXPECT_TRUE(HasInvalidArgumentError(ParseTinyConfig("novel"), "--family"));
  EXPECT_TRUE(HasInvalidArgumentError(ParseTinyConfig("novel", "", {.family = "lama"}), " llama "));
  ASSERT_OK_AND_ASSIGN(
      const ModelSpec model,
      ParseTinyConfig("novel", "", {.family = "Llama", .pairing = Pairing::kInterleaved}));
  EXPECT_EQ(model.pairing, Pairing::kInterleaved);
  // The default sizes of the chosen family must not be applied to an unknown architecture.
  EXPECT_TRUE(
      HasInvalidArgumentError(ParseModelConfig(R"({"model_type": "novel"})", {.family = "llama"}),
                              "--set num_hidden_layers="));
  EXPECT_TRUE(HasInvalidArgumentError(ParseTinyConfig("novel", "", {.family = "qwen3"}),
                                      "--set head_dim="));
  EXPECT_TRUE(HasInvalidArgumentError(ParseTinyConfig("novel", "", {.family = "kimi_k2"}),
                                      "--set kv_lora_rank="));
}

TEST(ModelConfigTest, UnsupportedCacheKeyIsRejectedUnlessIgnored) {
  for (const std::string member :
       {R"("alibi": true)", R"("mamba_d_state": 16)", R"("num_kv_shared_layers": 2)",
        R"("cross_attention_layers": [1])", R"("index_topk": 64)", R"("v_head_dim": 4)",
        R"("dual_chunk_attention_config": {"a": 1})", R"("sliding_window": 8)",
        R"("partial_rotary_factor": 0.5)", R"("rope_interleaved": true)", R"("is_causal": false)",
        R"("kv_lora_rank": 16)", R"("position_embedding_type": "alibi")", R"("n_head_kv": 1)",
        R"("layer_types": ["linear_attention"])", R"("use_bidirectional_attention": true)"}) {
    const std::string key = member.substr(1, member.find('"', 1) - 1);
    EXPECT_TRUE(HasInvalidArgumentError(ParseTinyConfig("llama", member), key));
    EXPECT_EQ(FormatJsonReport(ParseTinyConfig("llama", member, {.ignore_keys = {key}})),
              FormatJsonReport(ParseTinyConfig("llama")));
  }
}

TEST(ModelConfigTest, DisabledOrConsistentKeyIsAccepted) {
  EXPECT_EQ(FormatJsonReport(
                ParseTinyConfig("llama", R"("alibi": false, "v_head_dim": 8, "rotary_pct": 1.0,
      "sliding_window": 64, "rope_interleaved": false, "image_token_index": 7, "property": 1)")),
            FormatJsonReport(ParseTinyConfig("llama")));
}

TEST(ModelConfigTest, UnsupportedRopeParametersAreRejected) {
  const auto parse = [](const char* rope, const ModelOverrides& overrides = {}) {
    return ParseTinyConfig("llama", absl::StrCat(R"("rope_scaling": {)", rope, "}"), overrides);
  };
  EXPECT_TRUE(HasInvalidArgumentError(parse(R"("type": "novel")"), "is not a RoPE type"));
  EXPECT_TRUE(HasInvalidArgumentError(parse(R"("type": "linear")"), "--set rope_scaling.factor="));
  EXPECT_TRUE(HasInvalidArgumentError(parse(R"("factor": 2)"), "--set rope_scaling.rope_type="));
  EXPECT_TRUE(HasInvalidArgumentError(parse(R"("alpha": 2)"), "rope_scaling.alpha = 2"));
  EXPECT_OK(parse(R"("alpha": 2)", {.ignore_keys = {"rope_scaling.alpha"}}));
  EXPECT_TRUE(HasInvalidArgumentError(parse(R"("type": "su", "short_factor": [1])"), "1 factors"));
  EXPECT_TRUE(HasInvalidArgumentError(
      parse(R"("type": "yarn")", {.settings = {"rope_parameters.rope_theta=500"}}), "contradicts"));
  EXPECT_TRUE(HasInvalidArgumentError(ParseTinyConfig("olmo3", R"("rope_theta": 500)"),
                                      "sliding_attention.rope_theta"));
  EXPECT_TRUE(HasInvalidArgumentError(ParseTinyConfig("gpt_neox", R"("rope_theta": 500)"),
                                      "rope_theta = 500"));
}

TEST(ModelConfigTest, SettingsOverrideConfigKeys) {
  EXPECT_EQ(FormatJsonReport(
                ParseTinyConfig("mistral", "",
                                {.settings = {"rope_scaling.type=linear", "rope_scaling.factor = 2",
                                              "sliding_window=None"}})),
            FormatJsonReport(
                ParseTinyConfig("llama", R"("rope_scaling": {"type": "linear", "factor": 2})")));
  EXPECT_EQ(ParseTinyConfig("llama", "", {.settings = {"rotary_dim=4"}}).value().rotary_dim, 4);
  EXPECT_EQ(FormatLayers(ParseTinyConfig("llama", R"("alibi": true)",
                                         {.ignore_keys = {"alibi"}, .settings = {"rotary_dim=0"}})),
            "f- f- f- f-");
}

TEST(ModelConfigTest, SettingWithoutEffectIsRejected) {
  const auto parse = [](const char* setting) {
    return ParseTinyConfig("llama", R"("rope_parameters": {"rope_theta": 100})",
                           {.settings = {setting}});
  };
  EXPECT_TRUE(HasInvalidArgumentError(parse("hiden_size=64"), "no effect"));
  EXPECT_TRUE(HasInvalidArgumentError(parse("rope_theta=500"), "no effect"));
  EXPECT_TRUE(HasInvalidArgumentError(parse("model_type=glm"), "no effect"));
  EXPECT_TRUE(HasInvalidArgumentError(parse("rope_theta"), "KEY=VALUE"));
  EXPECT_TRUE(HasInvalidArgumentError(parse("hidden_size.x=1"), "not an object"));
  EXPECT_TRUE(HasInvalidArgumentError(parse("rope_scaling={'type': 1}"), "not JSON"));
}

TEST(ModelConfigTest, AcceptsBomCrlfNonFiniteNumbersAndMixedCase) {
  const std::string saved = "\xEF\xBB\xBF" + MakeTinyConfig(" LLaMA", R"("num_hidden_layers": 4.0,
      "limits": [NaN, Infinity, -Infinity], "note": "NaN \" [[ \\",
      "rope_scaling": {"type": "Linear", "factor": 2e0})");
  EXPECT_EQ(FormatJsonReport(ParseModelConfig(absl::StrReplaceAll(saved, {{"\n", "\r\n"}}))),
            FormatJsonReport(
                ParseTinyConfig("llama", R"("rope_scaling": {"type": "linear", "factor": 2})")));
}

TEST(ModelConfigTest, ErrorNamesTheInvalidValue) {
  EXPECT_TRUE(HasInvalidArgumentError(ParseTinyConfig("llama", R"("rope_theta": NaN)"),
                                      "rope_theta = \"NaN\""));
  EXPECT_TRUE(
      HasInvalidArgumentError(ParseTinyConfig("llama", R"("num_hidden_layers": 4.5)"), "= 4.5"));
  EXPECT_TRUE(HasInvalidArgumentError(ParseTinyConfig("llama", R"("num_hidden_layers": 1e18)"),
                                      "1 to 1024"));
  EXPECT_TRUE(HasInvalidArgumentError(ParseTinyConfig("llama", R"("num_key_value_heads": 3)"),
                                      "share 3 KV heads"));
  EXPECT_TRUE(
      HasInvalidArgumentError(ParseTinyConfig("llama", R"("head_dim": 7)"), "must be even"));
  EXPECT_TRUE(HasInvalidArgumentError(
      ParseTinyConfig("gemma2", R"("layer_types": ["full_attention"])"), "1 entries"));
  EXPECT_TRUE(HasInvalidArgumentError(ParseTinyConfig("cohere2", R"("sliding_window": null)"),
                                      "--set sliding_window"));
  EXPECT_TRUE(HasInvalidArgumentError(ParseTinyConfig("gptj", R"("n_layer": 5)"),
                                      "contradicts n_layer = 5"));
  EXPECT_TRUE(HasInvalidArgumentError(ParseModelConfig("{\n\"a\": 1,\n}"), "line 3"));
  EXPECT_TRUE(HasInvalidArgumentError(ParseModelConfig("[]"), "JSON array"));
}

TEST(ModelConfigTest, OversizedInputIsRejectedAndTextIsEscaped) {
  EXPECT_TRUE(
      HasInvalidArgumentError(ParseModelConfig(std::string(1 << 20, '[')), "deeper than 32"));
  EXPECT_TRUE(HasInvalidArgumentError(ParseModelConfig(std::string(1 << 20, ',')),
                                      "more than 500000 values"));
  EXPECT_TRUE(
      HasInvalidArgumentError(ParseModelConfig(std::string(17 << 20, ' ')), "the limit is"));
  const std::string message =
      ParseTinyConfig("\\u001b[2J" + std::string(9999, 'x')).status().ToString();
  EXPECT_THAT(message, Not(HasSubstr("\x1b")));
  EXPECT_LT(message.size(), 1000);
}

TEST(ModelConfigTest, RandomValuesAreRejectedOrProduceFiniteTables) {
  const std::vector<std::string> keys = absl::StrSplit(
      "num_hidden_layers hidden_size num_attention_heads num_key_value_heads head_dim rotary_dim "
      "max_position_embeddings sliding_window sliding_window_pattern layer_types no_rope_layers "
      "no_rope_layer_interval partial_rotary_factor qk_rope_head_dim rope_theta rope_parameters "
      "rope_scaling rope_scaling.type rope_scaling.factor rope_scaling.beta_fast "
      "rope_scaling.mrope_section rope_scaling.original_max_position_embeddings",
      ' ');
  const std::vector<std::string> values = absl::StrSplit(
      "0 1 2 -1 0.5 16 1e-6 1e6 1073741824 1e300 null true NaN [] [0] [1,1,2] {} yarn dynamic",
      ' ');
  int accepted = 0;
  for (uint32_t seed = 0; seed < 4000; ++seed) {
    std::mt19937 random(seed);
    const auto pick = [&](const auto& list) { return list[random() % list.size()]; };
    ModelOverrides overrides;
    if (seed % 2 == 0) overrides.settings = {"rope_scaling.type=yarn", "rope_scaling.factor=2"};
    for (int i = 0; i < 2; ++i) overrides.settings.push_back(pick(keys).append("=" + pick(values)));
    const absl::StatusOr<ModelSpec> model =
        ParseTinyConfig(GetName(pick(GetFamilies())), "", overrides);
    if (!model.ok()) continue;
    ++accepted;
    ASSERT_OK_AND_ASSIGN(
        const PoolSpec pool,
        MakePoolSpec(*model, {.capacity_pages = 64, .max_tokens = model->fixed_length ? 1 : 4}));
    for (int table = 0; table < pool.geometry.table_count; ++table) {
      for (const float value : BuildRopeTable(pool, table)) {
        ASSERT_TRUE(std::isfinite(value)) << seed;
      }
    }
  }
  EXPECT_GT(accepted, 100);
}

TEST(ModelReportTest, SummaryReportsBytesPerToken) {
  const std::string text = FormatModelAsText(ParseTinyConfig("gemma2", R"("head_dim": 8)").value());
  EXPECT_THAT(text, HasSubstr("512 bytes in fp16 or bf16, 256 in fp8"));
  EXPECT_THAT(text, HasSubstr("256 and 128 past the window"));
}

}  // namespace
}  // namespace kvkeep
