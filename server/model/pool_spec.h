// Derives a pool's geometry, cache options and cos/sin tables from a model and the operator's
// options.
#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "kernels/base/pool_geometry.h"
#include "kernels/base/tensor.h"
#include "server/cache/base/types.h"
#include "server/model/model_spec.h"
#include "server/model/rope_spec.h"

namespace kvkeep {

// Zero or nullopt selects a member's default. Exactly one of size_bytes and capacity_pages is
// required.
struct PoolOptions {
  int64_t size_bytes = 0;      // Page memory per shard, including page 0 and excluding the tables.
  int64_t capacity_pages = 0;  // Pages available to sequences, which excludes page 0.
  int32_t page_tokens = 0;     // Defaults to 16, or to 64 for MLA.
  std::optional<DType> dtype;  // Defaults to fp16 for an fp16 model, and to bf16 otherwise.
  Layout layout = Layout::kPageMajor;
  int32_t max_tokens = 0;  // Defaults to the model's usable length, limited to 131,072.
  // The number of tensor-parallel ranks. KV heads are split among them, or replicated if there are
  // fewer heads than ranks.
  int32_t shards = 0;
  int32_t first_layer = 0;                 // The first layer of a pipeline stage.
  int32_t num_layers = 0;                  // Defaults to all layers from first_layer on.
  RopeMode rope_mode = RopeMode::kNormal;  // A model without RoPE always gets kNone.
  // The scales of an fp8 pool, which stores value * scale: empty (scale 1), one scale for all
  // layers, or one scale for each layer of the pool.
  std::vector<float> k_scales;
  std::vector<float> v_scales;
  EvictionKind eviction = EvictionKind::kDefault;
  // If set, windowed layers keep every token, and all layers share one page table.
  bool keep_whole_context = false;
};

// A validated pool configuration. Layer indices are relative to `first_layer`.
struct PoolSpec {
  PoolGeometry geometry;  // The geometry of each shard.
  // `cache.identity` hashes everything that determines a stored element's value and its index in a
  // page's [layer, K/V, token, head, dim]. It excludes the layout, the shard count and the size.
  CacheOptions cache;
  int32_t shards = 1;
  int32_t total_q_heads = 0;
  int32_t total_kv_heads = 0;  // Less than shards * geometry.kv_heads if heads are replicated.
  int32_t first_layer = 0;
  double softmax_scale = 1;
  // The attention mask and table of each layer. If keep_whole_context is set, the windows appear
  // only in `layers`.
  std::vector<LayerSpec> layers;
  std::vector<RopeSpec> tables;  // [geometry.table_count]
};

// Builds the pool's configuration deterministically. Every error is kInvalidArgument.
absl::StatusOr<PoolSpec> MakePoolSpec(const ModelSpec& model, const PoolOptions& options);

// Like MakePoolSpec, for opaque pages of `page_bytes` each. It uses only the capacity, page_tokens,
// shards and eviction of `options`.
absl::StatusOr<PoolSpec> MakeOpaquePoolSpec(int64_t page_bytes, const PoolOptions& options);

// Writes cos/sin table `table` to `out` as float32 [geometry.table_rows, rotary_dim], with its
// variants stored consecutively.
absl::Status FillPoolRopeTable(const PoolSpec& pool, int table, absl::Span<float> out);

}  // namespace kvkeep
