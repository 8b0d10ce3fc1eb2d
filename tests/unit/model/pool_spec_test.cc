#include "server/model/pool_spec.h"

#include <random>
#include <set>

#include "server/model/layer_groups.h"
#include "tests/unit/model/model_testing.h"

namespace kvkeep {
namespace {

using Kind = GroupOptions::Kind;
using testing::ElementsAre;
using testing::IsEmpty;

// Returns a shape whose 16-token page has 4 * 2 * 16 * 2 * 8 * 2 = 4096 bytes.
ManualShape MakeTestShape() {
  return {.layers = 4,
          .kv_heads = 2,
          .head_dim = 8,
          .q_heads = 8,
          .rotary_dim = 4,
          .pairing = Pairing::kHalf,
          .theta = 100};
}

ManualShape MakeLongRopeShape() {
  ManualShape shape = MakeTestShape();
  shape.extension_factors = {4, 8, 1, 2};
  shape.switch_length = 8;
  return shape;
}

absl::StatusOr<PoolSpec> MakeTestPool(const absl::StatusOr<ModelSpec>& model,
                                      PoolOptions options = {}) {
  KVKEEP_RETURN_IF_ERROR(model.status());
  if (options.size_bytes == 0 && options.capacity_pages == 0) options.capacity_pages = 8;
  return MakePoolSpec(*model, options);
}

absl::StatusOr<PoolSpec> MakeTestPool(const PoolOptions& options,
                                      const ManualShape& shape = MakeTestShape()) {
  return MakeTestPool(MakeModelSpec(shape), options);
}

TEST(PoolSpecTest, SizeDeterminesPageCountAndExcludesTables) {
  ASSERT_OK_AND_ASSIGN(const PoolSpec pool,
                       MakeTestPool({.size_bytes = 4096 * 10 + 4095, .max_tokens = 32}));
  EXPECT_EQ(pool.geometry.page_count, 10);
  EXPECT_EQ(pool.cache.capacity_pages, 9);
  EXPECT_EQ(pool.geometry.bytes(), 4096 * 10 + 32 * 4 * 4);
  EXPECT_EQ(MakeTestPool({.capacity_pages = 9}).value().geometry.page_count, 10);
}

TEST(PoolSpecTest, DefaultsComeFromTheModel) {
  ASSERT_OK_AND_ASSIGN(const PoolSpec half,
                       MakeTestPool(ParseTinyConfig("llama", R"("dtype": "float16")")));
  EXPECT_EQ(half.geometry.dtype, DType::kFloat16);
  EXPECT_EQ(half.cache.max_tokens, 64);
  ASSERT_OK_AND_ASSIGN(const PoolSpec mla,
                       MakeTestPool(ParseTinyConfig("deepseek_v3", R"("dtype": "float32",
      "max_position_embeddings": 163840)")));
  EXPECT_EQ(mla.geometry.dtype, DType::kBFloat16);
  EXPECT_EQ(mla.cache.max_tokens, 131072);
  EXPECT_EQ(mla.geometry.page_bytes(), 4 * 64 * 576 * 2);
}

TEST(PoolSpecTest, ErrorsNameTheInvalidValues) {
  EXPECT_TRUE(HasInvalidArgumentError(MakeTestPool({.size_bytes = 8191}),
                                      "2 pages of 4096 bytes (8192 bytes)"));
  EXPECT_TRUE(
      HasInvalidArgumentError(MakeTestPool({.size_bytes = 8192, .capacity_pages = 1}), "either"));
  EXPECT_TRUE(HasInvalidArgumentError(MakeTestPool({.size_bytes = -1}), "is -1"));
  EXPECT_OK(MakeTestPool({.capacity_pages = (1 << 27) - 2}));
  EXPECT_TRUE(HasInvalidArgumentError(MakeTestPool({.capacity_pages = 1 << 27}), "32-bit slots"));
  EXPECT_TRUE(HasInvalidArgumentError(MakeTestPool({.page_tokens = -16}), "page_tokens is -16"));
  EXPECT_TRUE(HasInvalidArgumentError(MakeTestPool({.dtype = DType::kInt32}), "not int32"));
  EXPECT_TRUE(
      HasInvalidArgumentError(MakeTestPool({.max_tokens = 1 << 25}), "max_tokens is 33554432"));
  EXPECT_TRUE(HasInvalidArgumentError(MakeTestPool({.first_layer = 4}), "4 layers"));
  EXPECT_TRUE(
      HasInvalidArgumentError(MakeTestPool({.first_layer = 2, .num_layers = 3}), "4 layers"));
}

TEST(PoolSpecTest, MaxTokensMayExceedModelLengthUnlessTableIsFixed) {
  EXPECT_OK(MakeTestPool(ParseTinyConfig("llama"), {.max_tokens = 65}));
  EXPECT_TRUE(HasInvalidArgumentError(
      MakeTestPool(ParseTinyConfig("gptj", R"("rotary_dim": 4)"), {.max_tokens = 65}), "at 64"));
}

TEST(PoolSpecTest, ShardsSplitOrReplicateKvHeads) {
  EXPECT_EQ(MakeTestPool({.shards = 1}).value().geometry.kv_heads, 2);
  EXPECT_EQ(MakeTestPool({.shards = 2}).value().geometry.kv_heads, 1);
  EXPECT_EQ(MakeTestPool({.shards = 8}).value().geometry.kv_heads, 1);
  EXPECT_TRUE(HasInvalidArgumentError(MakeTestPool({.shards = 3}), "3 shards"));
  EXPECT_TRUE(HasInvalidArgumentError(MakeTestPool({.shards = 16}), "8 query heads"));
}

TEST(PoolSpecTest, PipelineStageIndexesLayersFromZero) {
  const auto model = ParseTinyConfig("cohere2", R"("sliding_window": 8)");
  ASSERT_OK_AND_ASSIGN(const PoolSpec pool, MakeTestPool(model, {.first_layer = 2}));
  ASSERT_EQ(pool.geometry.layers.size(), 2);
  EXPECT_EQ(pool.cache.groups[pool.geometry.layers[0].group].window_tokens, 8);
  EXPECT_EQ(pool.cache.groups[pool.geometry.layers[1].group].kind, Kind::kFull);
  EXPECT_EQ(pool.geometry.layers[1].table, -1);
}

TEST(PoolSpecTest, WindowCreatesGroupOnlyIfShorterThanMaxTokens) {
  const auto model = ParseTinyConfig("gemma2", R"("sliding_window": 32)");
  EXPECT_EQ(MakeTestPool(model, {.max_tokens = 33}).value().geometry.group_count, 2);
  EXPECT_EQ(MakeTestPool(model, {.max_tokens = 32}).value().geometry.group_count, 1);
  ASSERT_OK_AND_ASSIGN(const PoolSpec whole, MakeTestPool(model, {.keep_whole_context = true}));
  ASSERT_EQ(whole.cache.groups.size(), 1);
  EXPECT_EQ(whole.cache.groups[0].kind, Kind::kFull);
  EXPECT_EQ(whole.layers[0].window_tokens, 32);
  EXPECT_TRUE(HasInvalidArgumentError(MakeTestPool(model, {.capacity_pages = 1}), "needs 3 pages"));
}

TEST(LayerGroupsTest, EachLayerHasUniqueIndexInGroupWithMatchingWindow) {
  for (uint32_t seed = 0; seed < 300; ++seed) {
    SCOPED_TRACE(seed);
    std::mt19937 random(seed);
    std::vector<LayerSpec> layers(1 + random() % 96);
    const uint32_t period = 1 + random() % 8;
    for (LayerSpec& layer : layers) {
      if (random() % period != 0) layer = {Kind::kSliding, 128};
    }
    const LayerGroups result = GroupLayers(layers, 8192);
    std::set<std::pair<int, int>> positions;
    for (size_t i = 0; i < layers.size(); ++i) {
      const LayerGeometry& layer = result.layers[i];
      EXPECT_EQ(result.groups.at(layer.group).window_tokens, layers[i].window_tokens);
      EXPECT_LT(layer.index, result.page_layers);
      EXPECT_TRUE(positions.emplace(layer.group, layer.index).second);
    }
    EXPECT_LE(result.groups.size() * result.page_layers, layers.size() * 4 / 3);
  }
}

TEST(PoolSpecTest, ScalesAreSharedOrPerLayer) {
  const DType fp8 = DType::kFloat8E4M3;
  ASSERT_OK_AND_ASSIGN(const PoolSpec pool,
                       MakeTestPool({.dtype = fp8, .k_scales = {1, 2, 3, 4}, .v_scales = {5}}));
  EXPECT_EQ(pool.geometry.layers[2].k_scale, 3);
  EXPECT_EQ(pool.geometry.layers[2].v_scale, 5);
  EXPECT_TRUE(
      HasInvalidArgumentError(MakeTestPool({.dtype = fp8, .k_scales = {1, 2}}), "4 layers"));
  EXPECT_TRUE(HasInvalidArgumentError(MakeTestPool({.dtype = fp8, .v_scales = {std::nanf("")}}),
                                      "v_scales is nan"));
  EXPECT_TRUE(HasInvalidArgumentError(MakeTestPool({.k_scales = {2}}), "dtype is bf16"));
}

TEST(PoolSpecTest, LongRopeStoresShortVariantBeforeLongVariant) {
  ASSERT_OK_AND_ASSIGN(const PoolSpec pool, MakeTestPool({.max_tokens = 20}, MakeLongRopeShape()));
  EXPECT_THAT(pool.cache.table_rows, ElementsAre(8, 20));
  const std::vector<float> table = BuildRopeTable(pool, 0);
  ASSERT_EQ(table.size(), 28 * 4);
  EXPECT_FLOAT_EQ(table[7 * 4], std::cos(7.0));
  EXPECT_FLOAT_EQ(table[7 * 4 + 3], std::sin(7 * 0.1 / 2));
  EXPECT_FLOAT_EQ(table[(8 + 19) * 4], std::cos(19.0 / 4));
  EXPECT_FLOAT_EQ(table[(8 + 19) * 4 + 3], std::sin(19 * 0.1 / 8));
  EXPECT_THAT(MakeTestPool({.max_tokens = 8}, MakeLongRopeShape()).value().cache.table_rows,
              IsEmpty());
  EXPECT_TRUE(HasInvalidArgumentError(
      MakeTestPool({.rope_mode = RopeMode::kInline}, MakeLongRopeShape()), "not inline"));
  EXPECT_TRUE(HasInvalidArgumentError(FillPoolRopeTable(pool, 0, {}), "28 rows"));
  EXPECT_TRUE(HasInvalidArgumentError(FillPoolRopeTable(pool, 1, {}), "table is 1"));
}

TEST(PoolSpecTest, DynamicNtkStoresOneVariantPerDoubling) {
  const auto model =
      ParseTinyConfig("llama", R"("rope_scaling": {"type": "dynamic", "factor": 5})");
  EXPECT_THAT(MakeTestPool(model).value().cache.table_rows, ElementsAre(64, 128, 256, 320));
}

TEST(PoolSpecTest, IdentityDependsOnEveryOptionThatAffectsStoredValues) {
  std::set<std::string> identities;
  const auto has_new_identity = [&](const PoolOptions& options,
                                    const ManualShape& shape = MakeTestShape()) {
    return identities.insert(MakeTestPool(options, shape).value().cache.identity).second;
  };
  const auto make_shape_with = [](auto ManualShape::* field, auto value) {
    ManualShape shape = MakeTestShape();
    shape.*field = value;
    return shape;
  };
  EXPECT_TRUE(has_new_identity({}));
  EXPECT_FALSE(
      has_new_identity({.capacity_pages = 99, .layout = Layout::kLayerMajor, .max_tokens = 99}));
  EXPECT_TRUE(has_new_identity({.page_tokens = 32}));
  EXPECT_TRUE(has_new_identity({.dtype = DType::kFloat16}));
  EXPECT_TRUE(has_new_identity({.dtype = DType::kFloat8E4M3}));
  EXPECT_TRUE(has_new_identity({.dtype = DType::kFloat8E4M3, .v_scales = {1, 1, 1, 2}}));
  EXPECT_TRUE(has_new_identity({.num_layers = 2}));
  EXPECT_TRUE(has_new_identity({.first_layer = 2}));
  EXPECT_TRUE(has_new_identity({.rope_mode = RopeMode::kInline}));
  EXPECT_TRUE(has_new_identity({}, make_shape_with(&ManualShape::pairing, Pairing::kInterleaved)));
  EXPECT_TRUE(has_new_identity({}, make_shape_with(&ManualShape::theta, 101)));
  EXPECT_TRUE(has_new_identity({}, make_shape_with(&ManualShape::attention_factor, 1.5)));
  EXPECT_TRUE(has_new_identity({}, make_shape_with(&ManualShape::window_tokens, 8)));
  ManualShape long_rope = MakeLongRopeShape();
  EXPECT_TRUE(has_new_identity({}, long_rope));
  long_rope.extension_factors[0] = 5;
  EXPECT_TRUE(has_new_identity({}, long_rope));
}

TEST(ManualShapeTest, RopeIsOptional) {
  ASSERT_OK_AND_ASSIGN(const PoolSpec pool,
                       MakeTestPool({}, {.layers = 1, .head_dim = 576, .mla_rank = 512}));
  EXPECT_EQ(pool.geometry.table_count, 0);
  EXPECT_EQ(pool.geometry.page_bytes(), 64 * 576 * 2);
  EXPECT_EQ(pool.cache.rope_mode, RopeMode::kNone);
}

TEST(ManualShapeTest, RejectsMissingOrConflictingFields) {
  const auto make_model = [](auto edit) {
    ManualShape shape = MakeTestShape();
    edit(shape);
    return MakeModelSpec(shape);
  };
  EXPECT_TRUE(HasInvalidArgumentError(make_model([](auto& s) { s.pairing.reset(); }),
                                      "pairing is required"));
  EXPECT_TRUE(HasInvalidArgumentError(make_model([](auto& s) { s.layers = 0; }), "layers is 0"));
  EXPECT_TRUE(
      HasInvalidArgumentError(make_model([](auto& s) { s.kv_heads = 0; }), "kv_heads is 0"));
  EXPECT_TRUE(HasInvalidArgumentError(make_model([](auto& s) { s.rotary_dim = 10; }),
                                      "at most head_dim 8"));
  EXPECT_TRUE(
      HasInvalidArgumentError(make_model([](auto& s) { s.rotary_dim = 0; }), "rotary_dim is 0"));
  EXPECT_TRUE(HasInvalidArgumentError(make_model([](auto& s) { s.mla_rank = 4; }), "2 KV heads"));
  EXPECT_TRUE(HasInvalidArgumentError(make_model([](auto& s) { s.inv_freq = {1, 2}; }),
                                      "only one of them"));
  EXPECT_TRUE(HasInvalidArgumentError(make_model([](auto& s) { s.extension_factors = {1, 2}; }),
                                      "needs 4"));
  EXPECT_TRUE(HasInvalidArgumentError(make_model([](auto& s) { s.switch_length = 8; }),
                                      "must be set together"));
}

}  // namespace
}  // namespace kvkeep
