#include "server/state/proto_conversions.h"

#include <algorithm>
#include <array>
#include <optional>
#include <vector>

#include "absl/functional/function_ref.h"
#include "kernels/base/byte_size.h"
#include "kernels/device/device.h"
#include "proto/cpp/conversions.h"
#include "server/cache/cache.h"

namespace kvkeep {
namespace {

static_assert(static_cast<int>(Layout::kLayerMajor) + 1 == v1::LAYOUT_LAYER_MAJOR);
static_assert(static_cast<int>(Pairing::kInterleaved) + 1 == v1::PAIRING_INTERLEAVED);
static_assert(static_cast<int>(RopeMode::kInline) + 1 == v1::ROPE_MODE_INLINE);
static_assert(static_cast<int>(EvictionKind::kLru) + 1 == v1::EVICTION_LRU);

template <typename Repeated>
auto ToVector(const Repeated& field) {
  return std::vector(field.begin(), field.end());
}

absl::StatusOr<ModelSpec> ParseModelSpec(const v1::PoolSpec& spec) {
  KVKEEP_ASSIGN_OR_RETURN(const auto pairing, FromWire<Pairing>(spec.pairing()));
  if (spec.has_config()) {
    return ParseModelConfig(spec.config(), {.family = spec.family(),
                                            .pairing = pairing,
                                            .ignore_keys = ToVector(spec.ignore_keys()),
                                            .settings = ToVector(spec.settings())});
  }
  if (!spec.has_shape()) {
    return absl::InvalidArgumentError(
        "a pool needs a config or a shape, or page_bytes for opaque pages, but the spec has none");
  }
  if (!spec.family().empty() || !spec.ignore_keys().empty() || !spec.settings().empty()) {
    return absl::InvalidArgumentError(
        "family, ignore_keys and settings apply only to a config, but the spec has a shape");
  }
  const v1::ModelShape& shape = spec.shape();
  return MakeModelSpec({.layers = shape.layers(),
                        .kv_heads = shape.kv_heads(),
                        .head_dim = shape.head_dim(),
                        .q_heads = shape.q_heads(),
                        .mla_rank = shape.mla_rank(),
                        .window_tokens = shape.window(),
                        .rotary_dim = shape.rotary_dim(),
                        .pairing = pairing,
                        .theta = shape.theta(),
                        .inv_freq = ToVector(shape.inv_freq()),
                        .attention_factor = shape.attention_factor(),
                        .extension_factors = ToVector(shape.extension_factors()),
                        .switch_length = shape.switch_length()});
}

// Rejects the fields of `spec` that describe a model or its layout.
absl::Status CheckOpaqueSpecFields(const v1::PoolSpec& spec) {
  constexpr std::array<absl::string_view, 13> kOpaqueFields = {
      "page_bytes", "size",      "pages",    "page_tokens", "shards", "eviction", "max_size",
      "max_pages",  "host_size", "disk_dir", "disk_size",   "events", "devices"};
  std::vector<const google::protobuf::FieldDescriptor*> fields;
  v1::PoolSpec::GetReflection()->ListFields(spec, &fields);
  for (const google::protobuf::FieldDescriptor* field : fields) {
    if (std::ranges::contains(kOpaqueFields, field->name())) continue;
    return InvalidArgument("%s does not apply to a pool of opaque pages (page_bytes=%d)",
                           field->name(), spec.page_bytes());
  }
  return absl::OkStatus();
}

// Rejects an explicit 0, which PoolOptions would interpret as the default value.
absl::Status CheckNonZeroIfSet(const char* name, bool is_set, double value) {
  return is_set && value == 0 ? InvalidArgument("%s is 0, and must be positive", name)
                              : absl::OkStatus();
}

// Builds a pool spec of `size`, or of `options.capacity_pages` if `size` is null.
absl::StatusOr<PoolSpec> MakeSizedPoolSpec(
    absl::FunctionRef<absl::StatusOr<PoolSpec>(const PoolOptions&)> make_spec, PoolOptions options,
    const std::string* size, int64_t device_bytes) {
  if (size == nullptr) return make_spec(options);
  KVKEEP_ASSIGN_OR_RETURN(options.size_bytes, ParseSize(*size, device_bytes));
  if (options.size_bytes > device_bytes) {
    return ResourceExhausted("a size of %s is more than the device's %s of memory",
                             FormatSize(options.size_bytes), FormatSize(device_bytes));
  }
  absl::StatusOr<PoolSpec> pool = make_spec(options);
  KVKEEP_RETURN_IF_ERROR(
      AnnotateStatus(pool.status(), "a pool of " + FormatSize(options.size_bytes)));
  return pool;
}

}  // namespace

absl::StatusOr<PoolSpec> ParsePoolSpec(const v1::PoolSpec& spec, int64_t device_bytes) {
  KVKEEP_RETURN_IF_ERROR(
      CheckNonZeroIfSet("page_tokens", spec.has_page_tokens(), spec.page_tokens()));
  KVKEEP_RETURN_IF_ERROR(CheckNonZeroIfSet("max_tokens", spec.has_max_tokens(), spec.max_tokens()));
  KVKEEP_RETURN_IF_ERROR(CheckNonZeroIfSet("shards", spec.has_shards(), spec.shards()));
  KVKEEP_RETURN_IF_ERROR(CheckNonZeroIfSet("num_layers", spec.has_num_layers(), spec.num_layers()));
  KVKEEP_RETURN_IF_ERROR(
      CheckNonZeroIfSet("theta", spec.shape().has_theta(), spec.shape().theta()));
  KVKEEP_RETURN_IF_ERROR(CheckNonZeroIfSet("attention_factor", spec.shape().has_attention_factor(),
                                           spec.shape().attention_factor()));
  std::optional<ModelSpec> model;
  if (spec.has_page_bytes()) {
    KVKEEP_RETURN_IF_ERROR(CheckOpaqueSpecFields(spec));
  } else {
    KVKEEP_ASSIGN_OR_RETURN(model, ParseModelSpec(spec));
  }
  const auto make_spec = [&](const PoolOptions& options) {
    return model ? MakePoolSpec(*model, options) : MakeOpaquePoolSpec(spec.page_bytes(), options);
  };
  KVKEEP_ASSIGN_OR_RETURN(const auto layout, FromWire<Layout>(spec.layout()));
  KVKEEP_ASSIGN_OR_RETURN(const auto rope_mode, FromWire<RopeMode>(spec.rope_mode()));
  KVKEEP_ASSIGN_OR_RETURN(const auto eviction, FromWire<EvictionKind>(spec.eviction()));
  PoolOptions options = {.capacity_pages = spec.pages(),
                         .page_tokens = spec.page_tokens(),
                         .layout = layout.value_or(Layout::kPageMajor),
                         .max_tokens = spec.max_tokens(),
                         .shards = spec.shards(),
                         .first_layer = spec.first_layer(),
                         .num_layers = spec.num_layers(),
                         .rope_mode = rope_mode.value_or(RopeMode::kNormal),
                         .k_scales = ToVector(spec.k_scales()),
                         .v_scales = ToVector(spec.v_scales()),
                         .eviction = eviction.value_or(EvictionKind::kDefault),
                         .keep_whole_context = spec.keep_context()};
  if (!spec.dtype().empty()) {
    KVKEEP_ASSIGN_OR_RETURN(options.dtype, ParseDType(spec.dtype()));
  }
  KVKEEP_ASSIGN_OR_RETURN(
      PoolSpec pool, MakeSizedPoolSpec(make_spec, options, spec.has_size() ? &spec.size() : nullptr,
                                       device_bytes));
  if (spec.max_capacity_case() == v1::PoolSpec::MAX_CAPACITY_NOT_SET) return pool;
  if (options.layout == Layout::kLayerMajor) {
    return InvalidArgument(
        "only a page-major pool can have a max_size, but `layout` is layer-major");
  }
  options.capacity_pages = spec.max_pages();
  absl::StatusOr<PoolSpec> max_size_pool = MakeSizedPoolSpec(
      make_spec, options, spec.has_max_size() ? &spec.max_size() : nullptr, device_bytes);
  KVKEEP_RETURN_IF_ERROR(AnnotateStatus(max_size_pool.status(), "max_size"));
  if (const int64_t bytes = max_size_pool->geometry.tables_offset();
      bytes > RoundUp(device_bytes, 256)) {
    return ResourceExhausted("max_pages requires %s, more than the device's %s of memory",
                             FormatSize(bytes), FormatSize(device_bytes));
  }
  max_size_pool->cache.initial_capacity_pages = pool.cache.capacity_pages;
  KVKEEP_RETURN_IF_ERROR(CheckCacheOptions(max_size_pool->cache));
  return max_size_pool;
}

v1::PoolInfo ToProto(const PoolSpec& spec) {
  const PoolGeometry& geometry = spec.geometry;
  v1::PoolInfo info;
  info.set_dtype(GetName(geometry.dtype));
  info.set_layout(ToWire<v1::Layout>(geometry.layout));
  info.set_pages(geometry.page_count);
  info.set_page_tokens(spec.cache.page_tokens);
  info.set_page_layers(geometry.page_layers);
  info.set_page_bytes(geometry.page_bytes());
  info.set_shard_bytes(geometry.bytes());
  info.set_max_tokens(spec.cache.max_tokens);
  info.set_first_layer(spec.first_layer);
  info.set_q_heads(spec.total_q_heads);
  info.set_kv_heads(spec.total_kv_heads);
  info.set_shard_kv_heads(geometry.kv_heads);
  info.set_head_dim(geometry.head_dim);
  info.set_mla(spec.cache.mla);
  for (size_t i = 0; i < geometry.layers.size(); ++i) {
    v1::LayerInfo& layer = *info.add_layers();
    layer.set_group(geometry.layers[i].group);
    layer.set_index(geometry.layers[i].index);
    layer.set_table(geometry.layers[i].table);
    layer.set_k_scale(geometry.layers[i].k_scale);
    layer.set_v_scale(geometry.layers[i].v_scale);
    layer.set_window_tokens(spec.layers[i].window_tokens);
    layer.set_chunked(spec.layers[i].kind == GroupOptions::Kind::kChunked);
  }
  info.set_groups(geometry.group_count);
  info.set_rope_mode(ToWire<v1::RopeMode>(spec.cache.rope_mode));
  info.set_rotary_dim(geometry.rotary_dim);
  info.set_pairing(ToWire<v1::Pairing>(geometry.pairing));
  AssignRepeatedField(*info.mutable_mrope_axes(), geometry.mrope_axes);
  info.set_tables(geometry.table_count);
  AssignRepeatedField(*info.mutable_table_rows(), spec.cache.table_rows);
  if (info.table_rows().empty()) info.add_table_rows(geometry.table_rows);
  info.set_softmax_scale(spec.softmax_scale);
  info.set_elastic(spec.cache.initial_capacity_pages > 0);
  info.set_opaque(geometry.is_opaque);
  return info;
}

v1::PoolStats ToProto(const CacheStats& stats) {
  v1::PoolStats proto;
  proto.set_capacity(stats.pages.capacity);
  proto.set_free(stats.pages.free);
  proto.set_held(stats.pages.held);
  proto.set_cached(stats.pages.cached);
  proto.set_quarantined(stats.pages.quarantined);
  proto.set_sequences(stats.sequences);
  proto.set_sequence_tokens(stats.sequence_tokens);
  proto.set_steps(stats.steps);
  proto.set_queried_tokens(stats.queried_tokens);
  proto.set_hit_tokens(stats.hit_tokens);
  proto.set_evicted_pages(stats.evicted_pages);
  return proto;
}

void ToProto(const SequenceState& state, v1::SequenceResult& proto) {
  proto.set_length(state.length);
  proto.set_reserved(state.reserved);
  proto.set_cached_tokens(state.cached_tokens);
  proto.set_failed(state.failed);
}

void ToProto(const Plan& plan, v1::Plan& proto) {
  proto.set_step(static_cast<uint64_t>(plan.step));
  proto.set_rope_mode(ToWire<v1::RopeMode>(plan.rope_mode));
  AssignRepeatedField(*proto.mutable_sequences(), plan.sequences);
  AssignRepeatedField(*proto.mutable_tables(), plan.tables);
  AssignRepeatedField(*proto.mutable_query_lengths(), plan.query_lengths);
  AssignRepeatedField(*proto.mutable_lengths(), plan.lengths);
  AssignRepeatedField(*proto.mutable_positions(), plan.positions);
  AssignRepeatedField(*proto.mutable_rope_rows(), plan.rope_rows);
  AssignRepeatedField(*proto.mutable_rope_offsets(), plan.rope_offsets);
  AssignRepeatedField(*proto.mutable_tree_sizes(), plan.tree_sizes);
  AssignRepeatedField(*proto.mutable_tree_parents(), plan.tree_parents);
  AssignRepeatedField(*proto.mutable_copies(), plan.copies);
  AssignRepeatedField(*proto.mutable_moves(), plan.moves);
  AssignRepeatedField(*proto.mutable_move_starts(), plan.move_starts);
  AssignRepeatedField(*proto.mutable_zeroes(), plan.zeroes);
  proto.clear_groups();
  for (const GroupPlan& group : plan.groups) {
    v1::GroupPlan& group_proto = *proto.add_groups();
    AssignRepeatedField(*group_proto.mutable_slots(), group.slots);
    AssignRepeatedField(*group_proto.mutable_kv_lengths(), group.kv_lengths);
    AssignRepeatedField(*group_proto.mutable_sink_rows(), group.sink_rows);
    AssignRepeatedField(*group_proto.mutable_window_rows(), group.window_rows);
    AssignRepeatedField(*group_proto.mutable_dropped_tokens(), group.dropped_tokens);
    AssignRepeatedField(*group_proto.mutable_table_edits(), group.table_edits);
  }
}

}  // namespace kvkeep
