#include "server/model/pool_spec.h"

#include <openssl/sha.h>

#include <algorithm>
#include <limits>
#include <set>
#include <string>
#include <utility>

#include "absl/strings/escaping.h"
#include "absl/strings/str_join.h"
#include "kernels/base/status_macros.h"
#include "kernels/ops/rope_table.h"
#include "server/cache/base/limits.h"
#include "server/model/layer_groups.h"

namespace kvkeep {
namespace {

constexpr int32_t kDefaultMaxTokens = 131072;
constexpr int32_t kMaxTokens = 1 << 24;
constexpr int32_t kMaxShards = 256;
constexpr int64_t kMaxBytes = int64_t{1} << 50;
constexpr int64_t kMaxSlots = std::numeric_limits<int32_t>::max();

absl::StatusOr<DType> ChooseDType(const ModelSpec& model, const PoolOptions& options) {
  if (!options.dtype) return model.dtype == DType::kFloat16 ? DType::kFloat16 : DType::kBFloat16;
  const DType dtype = *options.dtype;
  if (dtype == DType::kFloat16 || dtype == DType::kBFloat16 || dtype == DType::kFloat32 ||
      dtype == DType::kFloat8E4M3) {
    return dtype;
  }
  return InvalidArgument("dtype must be fp16, bf16, fp32 or fp8, not %s", GetName(dtype));
}

absl::StatusOr<int32_t> ChooseMaxTokens(const ModelSpec& model, const PoolOptions& options) {
  KVKEEP_RETURN_IF_ERROR(CheckParameterRange("max_tokens", options.max_tokens, 0, kMaxTokens));
  if (options.max_tokens == 0) return std::min(model.usable_tokens, kDefaultMaxTokens);
  if (model.fixed_length && options.max_tokens > model.usable_tokens) {
    return InvalidArgument("max_tokens is %d, but this %s model's table ends at %d positions",
                           options.max_tokens, model.family, model.usable_tokens);
  }
  return options.max_tokens;
}

absl::StatusOr<int32_t> ComputeKvHeadsPerShard(const ModelSpec& model, int32_t shards) {
  const int32_t kv_heads = model.num_kv_heads;
  if (model.num_q_heads % shards != 0 || (kv_heads % shards != 0 && shards % kv_heads != 0)) {
    return InvalidArgument("%d shards cannot share %d query heads and %d KV heads evenly", shards,
                           model.num_q_heads, kv_heads);
  }
  return std::max(kv_heads / shards, 1);
}

// Returns the pool's range of the model's layers. A window of at least `max_tokens` is removed,
// because no sequence can exceed it.
absl::StatusOr<std::vector<LayerSpec>> ChooseLayers(const ModelSpec& model,
                                                    const PoolOptions& options,
                                                    int32_t max_tokens) {
  const int64_t total = std::ssize(model.layers);
  const int64_t first = options.first_layer;
  const int64_t count = options.num_layers == 0 ? total - first : options.num_layers;
  if (first < 0 || count < 1 || first + count > total) {
    return InvalidArgument("first_layer %d and num_layers %d are not within the model's %d layers",
                           first, options.num_layers, total);
  }
  std::vector<LayerSpec> layers(model.layers.begin() + first, model.layers.begin() + first + count);
  for (LayerSpec& layer : layers) {
    if (layer.window_tokens >= max_tokens) layer = {.table = layer.table};
  }
  return layers;
}

absl::Status SetScales(const char* name, absl::Span<const float> scales,
                       float LayerGeometry::* field, PoolGeometry& geometry) {
  if (scales.empty()) return absl::OkStatus();
  if (geometry.dtype != DType::kFloat8E4M3) {
    return InvalidArgument("%s require an fp8 pool, but dtype is %s", name,
                           GetName(geometry.dtype));
  }
  const size_t layers = geometry.layers.size();
  if (scales.size() != 1 && scales.size() != layers) {
    return InvalidArgument("%s has %d values; expected 1, or one for each of the pool's %d layers",
                           name, scales.size(), layers);
  }
  for (size_t i = 0; i < layers; ++i) {
    geometry.layers[i].*field = scales[i % scales.size()];
    KVKEEP_RETURN_IF_ERROR(CheckParameterRange(name, geometry.layers[i].*field, 1e-12, 1e12));
  }
  return absl::OkStatus();
}

absl::StatusOr<int32_t> CountPages(const PoolOptions& options, const PoolGeometry& geometry) {
  KVKEEP_RETURN_IF_ERROR(CheckParameterRange("size_bytes", options.size_bytes, 0, kMaxBytes));
  KVKEEP_RETURN_IF_ERROR(CheckParameterRange("pages", options.capacity_pages, 0, kMaxSlots));
  if ((options.size_bytes == 0) == (options.capacity_pages == 0)) {
    return InvalidArgument(
        "specify either a size (--size) or a number of pages; got %d bytes and %d pages",
        options.size_bytes, options.capacity_pages);
  }
  const int64_t page_bytes = geometry.page_bytes();
  const int64_t pages =
      options.size_bytes > 0 ? options.size_bytes / page_bytes : options.capacity_pages + 1;
  if (const int64_t min_pages = geometry.group_count + 1; pages < min_pages) {
    return InvalidArgument(
        "the pool is too small: it needs %d pages of %d bytes (%d bytes), one for padding and one "
        "for each layer group, and would have %d",
        min_pages, page_bytes, min_pages * page_bytes, pages);
  }
  if (const int64_t max_pages = std::min(kMaxSlots / geometry.page_tokens, kMaxBytes / page_bytes);
      pages > max_pages) {
    return InvalidArgument(
        "the pool is too large: %d pages of %d tokens and %d bytes; 32-bit slots and a limit of "
        "1 PiB allow %d",
        pages, geometry.page_tokens, page_bytes, max_pages);
  }
  return static_cast<int32_t>(pages);
}

// Returns the row count (the maximum sequence length) of each table variant, in ascending order.
// Dynamic NTK has one variant for each doubling of the length.
std::vector<int32_t> ComputeVariantRows(absl::Span<const RopeSpec> tables, int32_t max_tokens) {
  std::set<int32_t> rows = {max_tokens};
  for (const RopeSpec& table : tables) {
    for (int32_t length = table.switch_length; length > 0 && length < max_tokens; length *= 2) {
      rows.insert(length);
      if (table.type != RopeType::kDynamic) break;
    }
  }
  return {rows.begin(), rows.end()};
}

absl::Status SetRope(const ModelSpec& model, RopeMode mode, PoolSpec& pool) {
  if (mode == RopeMode::kInline &&
      std::ranges::contains(model.tables, RopeType::kLongRope, &RopeSpec::type)) {
    return InvalidArgument(
        "LongRoPE's extension factors need RoPE mode normal or none, not inline");
  }
  pool.tables = model.tables;
  PoolGeometry& geometry = pool.geometry;
  geometry.rotary_dim = model.rotary_dim;
  geometry.pairing = model.pairing;
  geometry.mrope_axes = model.mrope_axes;
  geometry.table_count = std::ssize(model.tables);
  pool.cache.position_axes = geometry.position_axes();
  pool.cache.rope_mode = model.tables.empty() ? RopeMode::kNone : mode;
  if (model.tables.empty()) return absl::OkStatus();
  const std::vector<int32_t> variants = ComputeVariantRows(model.tables, pool.cache.max_tokens);
  for (const int32_t rows : variants) geometry.table_rows += rows;
  if (variants.size() > 1) pool.cache.table_rows = variants;
  return absl::OkStatus();
}

// Returns the SHA-256 for CacheOptions::identity. The keys of stored pages include the digest, so
// the hashed text must not change.
std::string ComputeIdentity(const ModelSpec& model, const PoolSpec& pool) {
  const PoolGeometry& geometry = pool.geometry;
  std::string text = absl::StrFormat(
      "%s page %dx%d heads %d/%dx%d mla %d scale %.12g rope %d %d %s [%s] first %d\n",
      GetName(geometry.dtype), geometry.page_layers, geometry.page_tokens, pool.total_q_heads,
      pool.total_kv_heads, geometry.head_dim, geometry.mla, pool.softmax_scale,
      static_cast<int>(pool.cache.rope_mode), geometry.rotary_dim, GetName(geometry.pairing),
      absl::StrJoin(geometry.mrope_axes, ","), pool.first_layer);
  // A layer's keys depend on the masks of all earlier layers, including those outside this pool.
  for (const LayerSpec& layer : model.layers) {
    absl::StrAppendFormat(&text, "%s %d %d\n", GetLayerKindName(layer.kind), layer.window_tokens,
                          layer.table);
  }
  for (const LayerGeometry& layer : geometry.layers) {
    absl::StrAppendFormat(&text, "%d %d %a %a\n", layer.group, layer.index, layer.k_scale,
                          layer.v_scale);
  }
  for (const RopeSpec& table : pool.tables) {
    for (const int32_t rows : ComputeVariantRows(pool.tables, pool.cache.max_tokens)) {
      // The values are rounded, because the last bit of pow() differs between C libraries.
      const RopeFrequencies variant = table.GetFrequencies(rows);
      absl::StrAppendFormat(&text, "\n%.12g:", variant.attention_factor);
      for (const double value : variant.inv_freq) absl::StrAppendFormat(&text, " %.12g", value);
    }
  }
  unsigned char digest[SHA256_DIGEST_LENGTH];
  SHA256(reinterpret_cast<const unsigned char*>(text.data()), text.size(), digest);
  return absl::BytesToHexString({reinterpret_cast<const char*>(digest), sizeof(digest)});
}

void SetGroups(bool keep_whole_context, PoolSpec& pool) {
  std::vector<LayerSpec> stored_layers = pool.layers;
  if (keep_whole_context) {
    for (LayerSpec& layer : stored_layers) layer = {.table = layer.table};
  }
  LayerGroups groups = GroupLayers(stored_layers, pool.cache.max_tokens);
  pool.geometry.page_layers = groups.page_layers;
  pool.geometry.group_count = std::ssize(groups.groups);
  pool.geometry.layers = std::move(groups.layers);
  pool.cache.groups = std::move(groups.groups);
}

}  // namespace

absl::StatusOr<PoolSpec> MakePoolSpec(const ModelSpec& model, const PoolOptions& options) {
  KVKEEP_RETURN_IF_ERROR(CheckModelHeads(model));
  KVKEEP_RETURN_IF_ERROR(
      CheckParameterRange("page_tokens", options.page_tokens, 0, kMaxPageTokens));
  KVKEEP_RETURN_IF_ERROR(CheckParameterRange("shards", options.shards, 0, kMaxShards));
  PoolSpec pool = {.shards = std::max(options.shards, 1),
                   .total_q_heads = model.num_q_heads,
                   .total_kv_heads = model.num_kv_heads,
                   .first_layer = options.first_layer,
                   .softmax_scale = model.softmax_scale};
  PoolGeometry& geometry = pool.geometry;
  CacheOptions& cache = pool.cache;
  geometry.layout = options.layout;
  geometry.head_dim = model.head_dim;
  geometry.mla = cache.mla = model.mla.has_value();
  geometry.page_tokens = cache.page_tokens = options.page_tokens > 0 ? options.page_tokens
                                             : geometry.mla          ? 64
                                                                     : 16;
  cache.eviction = options.eviction;
  KVKEEP_ASSIGN_OR_RETURN(geometry.dtype, ChooseDType(model, options));
  KVKEEP_ASSIGN_OR_RETURN(geometry.kv_heads, ComputeKvHeadsPerShard(model, pool.shards));
  KVKEEP_ASSIGN_OR_RETURN(cache.max_tokens, ChooseMaxTokens(model, options));
  KVKEEP_ASSIGN_OR_RETURN(pool.layers, ChooseLayers(model, options, cache.max_tokens));
  SetGroups(options.keep_whole_context, pool);
  if (geometry.mla && !options.v_scales.empty() && options.v_scales != options.k_scales) {
    return InvalidArgument(
        "v_scales has %d values that differ from k_scales; an MLA pool has no V, so only k_scales "
        "apply",
        options.v_scales.size());
  }
  KVKEEP_RETURN_IF_ERROR(
      SetScales("k_scales", options.k_scales, &LayerGeometry::k_scale, geometry));
  KVKEEP_RETURN_IF_ERROR(
      SetScales("v_scales", options.v_scales, &LayerGeometry::v_scale, geometry));
  KVKEEP_RETURN_IF_ERROR(SetRope(model, options.rope_mode, pool));
  KVKEEP_ASSIGN_OR_RETURN(geometry.page_count, CountPages(options, geometry));
  cache.capacity_pages = geometry.page_count - 1;
  cache.identity = ComputeIdentity(model, pool);
  return pool;
}

absl::StatusOr<PoolSpec> MakeOpaquePoolSpec(int64_t page_bytes, const PoolOptions& options) {
  constexpr int64_t kAlignmentBytes = 16;
  constexpr int64_t kMaxPageBytes = 1 << 30;
  if (page_bytes < 1 || page_bytes > kMaxPageBytes || page_bytes % kAlignmentBytes != 0) {
    return InvalidArgument("page_bytes is %d; expected a multiple of %d from %d to %d", page_bytes,
                           kAlignmentBytes, kAlignmentBytes, kMaxPageBytes);
  }
  KVKEEP_RETURN_IF_ERROR(
      CheckParameterRange("page_tokens", options.page_tokens, 0, kMaxPageTokens));
  KVKEEP_RETURN_IF_ERROR(CheckParameterRange("shards", options.shards, 0, kMaxShards));
  const int32_t shards = std::max(options.shards, 1);
  PoolSpec pool = {.geometry = PoolGeometry::MakeOpaque(0, static_cast<int32_t>(page_bytes)),
                   .shards = shards,
                   .total_kv_heads = shards};
  KVKEEP_ASSIGN_OR_RETURN(pool.geometry.page_count, CountPages(options, pool.geometry));
  const int32_t page_tokens = std::max(options.page_tokens, 1);
  pool.cache = {
      .capacity_pages = pool.geometry.page_count - 1,
      .page_tokens = page_tokens,
      .max_tokens = page_tokens,
      .rope_mode = RopeMode::kNone,
      .is_opaque = true,
      .identity = absl::StrFormat("opaque page_bytes %d page_tokens %d", page_bytes, page_tokens),
      .eviction = options.eviction};
  return pool;
}

absl::Status FillPoolRopeTable(const PoolSpec& pool, int table, absl::Span<float> out) {
  const int64_t width = pool.geometry.rotary_dim;
  KVKEEP_RETURN_IF_ERROR(CheckParameterRange("table", table, 0, std::ssize(pool.tables) - 1));
  if (std::ssize(out) != pool.geometry.table_rows * width) {
    return InvalidArgument("a table has %d rows of %d floats, but out has %d floats",
                           pool.geometry.table_rows, width, out.size());
  }
  for (const int32_t rows : ComputeVariantRows(pool.tables, pool.cache.max_tokens)) {
    const RopeFrequencies variant = pool.tables[table].GetFrequencies(rows);
    KVKEEP_RETURN_IF_ERROR(
        FillRopeTable({.inv_freq = variant.inv_freq,
                       .attention_factor = variant.attention_factor,
                       .table = Tensor::Dense(out.data(), DType::kFloat32, {}, {rows, width})}));
    out.remove_prefix(rows * width);
  }
  return absl::OkStatus();
}

}  // namespace kvkeep
