// Compares parsed configs and their cos/sin tables with the behaviour of transformers. The
// synthetic models are always tested; the published models are tested if ../shared/models exists.
#include "tests/unit/model/reference_models.h"

#include <algorithm>
#include <utility>

#include "server/model/model_report.h"
#include "tests/unit/model/model_testing.h"

namespace kvkeep {
namespace {

using Json = nlohmann::json;
using testing::ElementsAre;

PoolSpec MakeReferencePool(const ReferenceModel& reference, int32_t max_tokens) {
  return MakePoolSpec(ParseModelConfig(reference.config).value(),
                      {.capacity_pages = 64, .max_tokens = max_tokens})
      .value();
}

void ExpectReportMatches(const ReferenceModel& reference) {
  Json expected_report = reference.expected;
  for (const char* key : {"model", "reference_class", "reference_deinterleaves"}) {
    expected_report.erase(key);
  }
  for (Json& table : expected_report["tables"]) table.erase("samples");
  ASSERT_OK_AND_ASSIGN(const ModelSpec model, ParseModelConfig(reference.config));
  const Json expected = expected_report.flatten();
  const Json actual = Json::parse(FormatModelAsJson(model)).flatten();
  ASSERT_EQ(actual.size(), expected.size());
  for (const auto& [path, value] : expected.items()) {
    ASSERT_TRUE(actual.contains(path)) << path;
    if (value.is_number_float()) {
      EXPECT_NEAR(actual[path].get<double>() / value.get<double>(), 1, 1e-5) << path;
    } else {
      EXPECT_EQ(actual[path].dump(), value.dump()) << path;
    }
  }
}

// Returns the unrotated values of `sample`. The published samples all use one fixed input.
std::vector<double> GetSampleInput(const Json& sample) {
  if (sample.contains("input")) return sample["input"];
  std::vector<double> input(sample["output"].size());
  for (int i = 0; i < std::ssize(input); ++i) input[i] = (7 * i % 13 - 6) / 4.0;
  return input;
}

void ExpectRotationsMatch(const ReferenceModel& reference) {
  const Json& tables = reference.expected["tables"];
  for (size_t table = 0; table < tables.size(); ++table) {
    for (const Json& sample : tables[table]["samples"]) {
      const int32_t position = sample["position"];
      const std::vector<double> input = GetSampleInput(sample);
      const std::vector<double> output = sample["output"];
      const PoolSpec pool = MakeReferencePool(reference, position + 1);
      const std::vector<float> values = BuildRopeTable(pool, table);
      const int pair_count = pool.geometry.rotary_dim / 2;
      const float* cos = &values[values.size() - 2 * pair_count];
      const float* sin = cos + pair_count;
      const bool is_half = pool.geometry.pairing == Pairing::kHalf;
      const double tolerance = 1e-5 + 1e-6 * position;
      for (int pair = 0; pair < pair_count; ++pair) {
        const int first = is_half ? pair : 2 * pair;
        const int second = is_half ? pair + pair_count : first + 1;
        ASSERT_NEAR(input[first] * cos[pair] - input[second] * sin[pair], output[first], tolerance)
            << position;
        ASSERT_NEAR(input[second] * cos[pair] + input[first] * sin[pair], output[second], tolerance)
            << position;
      }
    }
  }
}

// Checks a LongRoPE model whose short table applies to sequences of up to `switch_length` tokens.
void ExpectShortAndLongVariants(const ReferenceModel& reference, int32_t switch_length) {
  const int32_t max_tokens = switch_length + 304;
  const PoolSpec pool = MakeReferencePool(reference, max_tokens);
  EXPECT_THAT(pool.cache.table_rows, ElementsAre(switch_length, max_tokens));
  const std::vector<float> both_variants = BuildRopeTable(pool, 0);
  const std::vector<float> short_rows = BuildRopeTable(MakeReferencePool(reference, 100), 0);
  EXPECT_TRUE(std::equal(short_rows.begin(), short_rows.end(), both_variants.begin()));
  const auto long_variant = both_variants.begin() + switch_length * pool.geometry.rotary_dim;
  EXPECT_FALSE(std::equal(short_rows.begin(), short_rows.end(), long_variant));
}

// Position 15962 is not representable in bf16, and cos(15962) is -0.9080.
void ExpectExactPositions(const ReferenceModel& reference) {
  const PoolSpec pool = MakeReferencePool(reference, 16384);
  ASSERT_EQ(pool.geometry.dtype, DType::kBFloat16);
  EXPECT_NEAR(BuildRopeTable(pool, 0)[15962 * pool.geometry.rotary_dim], -0.9080, 1e-4);
}

double GetFirstFrequency(const PoolSpec& pool, int layer) {
  return pool.tables[pool.geometry.layers[layer].table].base.inv_freq[0];
}

// Returns the number of layer groups and the number of layers in each.
std::pair<int, int> GetGroupShape(const ReferenceModel& reference) {
  const PoolGeometry geometry = MakeReferencePool(reference, /*max_tokens=*/0).geometry;
  return {geometry.group_count, geometry.page_layers};
}

class SyntheticModelsTest : public testing::Test {
 protected:
  const ReferenceModels models_ = LoadSyntheticModels("known_architectures.json");
};

TEST_F(SyntheticModelsTest, ReportMatchesTransformers) {
  ForEachModel(models_, ExpectReportMatches);
}

TEST_F(SyntheticModelsTest, RotationsMatchTransformers) {
  ForEachModel(models_, ExpectRotationsMatch);
}

TEST_F(SyntheticModelsTest, PositionsAreNotRoundedToThePoolDType) {
  ExpectExactPositions(models_.at("llama_llama3"));
}

TEST_F(SyntheticModelsTest, YarnCorrectsEitherTheTableOrTheSoftmaxScale) {
  const PoolSpec mla = MakeReferencePool(models_.at("deepseek_v3_yarn"), 16);
  EXPECT_EQ(BuildRopeTable(mla, 0)[0], 1.0F);
  // The expected softmax scale is (1 + 0.1 * mscale_all_dim * ln(factor))^2 / sqrt(qk_nope_head_dim
  // + qk_rope_head_dim).
  EXPECT_NEAR(mla.softmax_scale, std::pow(1 + 0.05 * std::log(8), 2) / std::sqrt(24), 1e-6);
  EXPECT_NEAR(BuildRopeTable(MakeReferencePool(models_.at("qwen3_yarn"), 16), 0)[0],
              1 + 0.1 * std::log(2), 1e-5);
}

TEST_F(SyntheticModelsTest, Gemma3ScalesOnlyItsFullAttentionLayers) {
  const PoolSpec pool = MakeReferencePool(models_.at("gemma3_linear"), 0);
  EXPECT_EQ(GetFirstFrequency(pool, 0), 1);
  EXPECT_EQ(GetFirstFrequency(pool, 2), 0.25);
}

TEST_F(SyntheticModelsTest, LongRopePoolKeepsTheShortVariant) {
  ExpectShortAndLongVariants(models_.at("phi3_longrope"), 128);
}

TEST_F(SyntheticModelsTest, GroupSizeMinimizesPadding) {
  EXPECT_EQ(GetGroupShape(models_.at("gemma3_linear")), std::pair(3, 2));
  EXPECT_EQ(GetGroupShape(models_.at("gpt_oss_yarn")), std::pair(2, 2));
  EXPECT_EQ(GetGroupShape(models_.at("llama4_chunked")), std::pair(4, 2));
  EXPECT_EQ(GetGroupShape(models_.at("cohere2_sliding")), std::pair(4, 2));
  EXPECT_EQ(GetGroupShape(models_.at("phi3_longrope")), std::pair(1, 2));
  // 5 full and 27 sliding layers: padding 3 sliding layers costs less than 32 page tables.
  EXPECT_EQ(GetGroupShape({MakeTinyConfig("gemma3_text", R"("num_hidden_layers": 32,
                "sliding_window": 8, "max_position_embeddings": 4096)")}),
            std::pair(7, 5));
}

class PublishedModelsTest : public testing::Test {
 protected:
  void SetUp() override {
    if (models_.empty()) GTEST_SKIP() << "../shared/models is absent";
  }

  const ReferenceModels models_ = LoadPublishedModels("models");
};

TEST_F(PublishedModelsTest, ReportMatchesTransformers) {
  ForEachModel(models_, ExpectReportMatches);
}

TEST_F(PublishedModelsTest, RotationsMatchTransformers) {
  ForEachModel(models_, ExpectRotationsMatch);
}

TEST_F(PublishedModelsTest, PositionsAreNotRoundedToThePoolDType) {
  ExpectExactPositions(models_.at("llama-3.1-8b"));
}

TEST_F(PublishedModelsTest, YarnCorrectsEitherTheTableOrTheSoftmaxScale) {
  const PoolSpec mla = MakeReferencePool(models_.at("deepseek-v2-lite"), 16);
  EXPECT_EQ(BuildRopeTable(mla, 0)[0], 1.0F);
  EXPECT_NEAR(mla.softmax_scale, 0.114721, 1e-6);
  EXPECT_NEAR(BuildRopeTable(MakeReferencePool(models_.at("qwen3-4b-yarn"), 16), 0)[0], 1.13863,
              1e-5);
}

TEST_F(PublishedModelsTest, Gemma3ScalesOnlyItsFullAttentionLayers) {
  const PoolSpec pool = MakeReferencePool(models_.at("gemma-3-27b"), 0);
  EXPECT_EQ(GetFirstFrequency(pool, 0), 1);
  EXPECT_EQ(GetFirstFrequency(pool, 5), 0.125);
}

TEST_F(PublishedModelsTest, LongRopePoolKeepsTheShortVariant) {
  ExpectShortAndLongVariants(models_.at("phi-3-mini-128k-su"), 4096);
  ExpectShortAndLongVariants(models_.at("phi-4-mini"), 4096);
}

TEST_F(PublishedModelsTest, GroupSizeMinimizesPadding) {
  EXPECT_EQ(GetGroupShape(models_.at("gemma-3-27b")), std::pair(7, 10));
  EXPECT_EQ(GetGroupShape(models_.at("gpt-oss-20b")), std::pair(2, 12));
  EXPECT_EQ(GetGroupShape(models_.at("llama-4-scout")), std::pair(4, 12));
  EXPECT_EQ(GetGroupShape(models_.at("command-r7b")), std::pair(4, 8));
  EXPECT_EQ(GetGroupShape(models_.at("phi-4-mini")), std::pair(1, 32));
}

}  // namespace
}  // namespace kvkeep
