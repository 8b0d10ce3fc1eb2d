// Checks that applying the flags that error messages suggest never produces a wrong geometry.
#include <nlohmann/json.hpp>

#include "absl/strings/str_replace.h"
#include "absl/strings/str_split.h"
#include "server/model/families.h"
#include "tests/unit/model/model_testing.h"
#include "tests/unit/model/reference_models.h"

namespace kvkeep {
namespace {

// Adds the flags in `message` to `overrides`, substituting 64 for any placeholder value. Returns
// false if `message` has no flags.
bool ApplySuggestedFlags(absl::string_view message, ModelOverrides& overrides) {
  const std::vector<std::string> words = absl::StrSplit(message, absl::ByAnyChar(" ,;"));
  bool applied = false;
  for (size_t i = 0; i + 1 < words.size(); ++i) {
    if (words[i] == "--family") {
      overrides.family = words[i + 1];
    } else if (words[i] == "--ignore-key") {
      overrides.ignore_keys.push_back(words[i + 1]);
    } else if (words[i] == "--set") {
      overrides.settings.push_back(
          absl::StrReplaceAll(words[i + 1], {{"=VALUE", "=64"}, {"=N", "=64"}}));
    } else {
      continue;
    }
    applied = true;
  }
  return applied;
}

absl::StatusOr<ModelSpec> ParseWithSuggestedFlags(const std::string& config,
                                                  ModelOverrides overrides = {}) {
  constexpr int kMaxAttempts = 20;
  absl::StatusOr<ModelSpec> model = ParseModelConfig(config, overrides);
  for (int attempt = 1; attempt < kMaxAttempts && !model.ok(); ++attempt) {
    if (!ApplySuggestedFlags(model.status().message(), overrides)) break;
    model = ParseModelConfig(config, overrides);
  }
  return model;
}

void ExpectErrorWithoutSuggestion(const std::string& config, const ModelOverrides& overrides = {}) {
  const absl::Status status = ParseModelConfig(config, overrides).status();
  EXPECT_TRUE(absl::IsInvalidArgument(status)) << config;
  EXPECT_THAT(std::string(status.message()), testing::Not(testing::HasSubstr("--")));
}

// Compares `model` with `expected`, which lists the cache geometry of each layer.
void ExpectGeometry(const ModelSpec& model, const nlohmann::json& expected) {
  ASSERT_EQ(model.layers.size(), expected["layers"].size());
  for (size_t index = 0; index < model.layers.size(); ++index) {
    const LayerSpec& layer = model.layers[index];
    const nlohmann::json& reference = expected["layers"][index];
    ASSERT_EQ(GetLayerKindName(layer.kind), reference["kind"].get<std::string>()) << index;
    ASSERT_EQ(layer.window_tokens, reference.value("window", 0));
    ASSERT_EQ((model.mla ? 1 : 2) * model.num_kv_heads * model.head_dim,
              reference.value("elements_per_token", 0.0));
    ASSERT_EQ(reference.value("state_elements", 0), 0);
    ASSERT_EQ(layer.table < 0 ? 0 : model.rotary_dim, reference.value("rotary_dim", 0)) << index;
    if (layer.table < 0) continue;
    const double last_frequency = model.tables[layer.table].base.inv_freq.back();
    ASSERT_NEAR(last_frequency / reference["inv_freq_last"].get<double>(), 1, 1e-5);
  }
}

void ExpectCorrectOrRejectedByEveryFamily(const ReferenceModel& reference) {
  if (const absl::StatusOr<ModelSpec> model = ParseWithSuggestedFlags(reference.config);
      model.ok()) {
    ExpectGeometry(*model, reference.expected);
  } else {
    ExpectErrorWithoutSuggestion(reference.config);
  }
  for (const Family& family : GetFamilies()) {
    SCOPED_TRACE(GetName(family));
    const absl::StatusOr<ModelSpec> model =
        ParseWithSuggestedFlags(reference.config, {.family = GetName(family)});
    if (model.ok()) ExpectGeometry(*model, reference.expected);
  }
}

TEST(ErrorAdviceTest, SyntheticModelsAreCorrectOrRejectedByEveryFamily) {
  ForEachModel(LoadSyntheticModels("unknown_architectures.json"),
               ExpectCorrectOrRejectedByEveryFamily);
}

TEST(ErrorAdviceTest, PublishedModelsAreCorrectOrRejectedByEveryFamily) {
  const ReferenceModels models = LoadPublishedModels("models-2026");
  if (models.empty()) GTEST_SKIP() << "../shared/models-2026 is absent";
  ForEachModel(models, ExpectCorrectOrRejectedByEveryFamily);
}

TEST(ErrorAdviceTest, UnsupportedCacheHasNoSuggestionAndNoFamilyAcceptsIt) {
  for (const char* member : {
           R"("layers_block_type": ["mamba", "attention", "mlp", "mamba"])",
           R"("layer_types": ["conv", "full_attention", "conv", "full_attention"])",
           R"("num_kv_shared_layers": 2)",
           R"("index_topk": 64)",
           R"("sconv_kernel_size": 4)",
           R"("layer_rope_theta": [100, 0, 100, 0])",
           R"("rope_theta": null)",
           R"("rope_parameters": {"rope_type": "proportional"})",
           R"("sliding_window": 8, "rope_parameters":
                {"sliding_attention": {"rope_theta": 100}, "full_attention": null})",
       }) {
    SCOPED_TRACE(member);
    const std::string config = MakeTinyConfig("novel", member);
    ExpectErrorWithoutSuggestion(config);
    for (const Family& family : GetFamilies()) {
      EXPECT_FALSE(ParseWithSuggestedFlags(config, {.family = GetName(family)}).ok())
          << GetName(family);
    }
  }
}

TEST(ErrorAdviceTest, AmbiguousKeyOfKnownFamilyHasNoSuggestion) {
  ExpectErrorWithoutSuggestion(MakeTinyConfig("llama", R"("partial_rotary_factor": 0.5)"));
  ExpectErrorWithoutSuggestion(
      MakeTinyConfig("llama", R"("position_embedding_type": "rope_gptj")"));
  ExpectErrorWithoutSuggestion(MakeTinyConfig("gemma2", R"("layer_types": ["full_attention"])"));
  ExpectErrorWithoutSuggestion(MakeTinyConfig("gptj", R"("n_layer": 5)"));
  ExpectErrorWithoutSuggestion(MakeTinyConfig("mixtral", R"("sliding_window": 8, "layer_types":
      ["full_attention", "sliding_attention", "full_attention", "sliding_attention"])"));
}

TEST(ErrorAdviceTest, SuggestedFlagsForAlibiDisableRope) {
  ASSERT_OK_AND_ASSIGN(const ModelSpec model,
                       ParseWithSuggestedFlags(MakeTinyConfig("llama", R"("alibi": true)")));
  EXPECT_EQ(model.layers.size(), 4);
  EXPECT_EQ(model.rotary_dim, 0);
}

TEST(ErrorAdviceTest, TextModelFamilyIsSuggestedOnlyIfItParsesTheConfig) {
  const auto make_wrapper_config = [](const std::string& text_config) {
    return absl::StrCat(R"({"model_type": "novel", "text_config": )", text_config, "}");
  };
  ASSERT_OK_AND_ASSIGN(const ModelSpec model,
                       ParseWithSuggestedFlags(make_wrapper_config(MakeTinyConfig("qwen2"))));
  EXPECT_EQ(model.family, "qwen2");
  ExpectErrorWithoutSuggestion(
      make_wrapper_config(MakeTinyConfig("qwen2", R"("cross_attention_layers": [1])")));
}

}  // namespace
}  // namespace kvkeep
