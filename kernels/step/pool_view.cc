#include "kernels/step/pool_view.h"

#include <array>
#include <ranges>
#include <utility>

#include "kernels/base/status_macros.h"
#include "kernels/ops/page_ops.h"
#include "kernels/step/write_markers.h"

namespace kvkeep {
namespace {

// Returns the dimensions of [page, layer, kv, token, head, dim] in memory order, outermost first.
std::array<int, 6> GetDimensionOrder(Layout layout) {
  switch (layout) {
    case Layout::kPageMajorHnd:
      return {0, 1, 2, 4, 3, 5};
    case Layout::kLayerMajor:
      return {1, 2, 0, 3, 4, 5};
    case Layout::kPageMajor:
      break;
  }
  return {0, 1, 2, 3, 4, 5};
}

}  // namespace

int64_t GetTokenRowCount(const RopeAppendArgs& args) {
  return args.qkv.present() ? args.qkv.shape[0] : args.k.shape[0];
}

int64_t GetTokenRowCount(const MlaRopeAppendArgs& args) { return args.latent.shape[0]; }

PoolView::PoolView(PoolGeometry geometry, void* base, DeviceId device)
    : geometry_(std::move(geometry)),
      pages_(
          Tensor::Dense(base, geometry_.dtype, device,
                        {geometry_.page_count, geometry_.page_layers, geometry_.kv_tensor_count(),
                         geometry_.page_tokens, geometry_.kv_heads, geometry_.head_dim})) {
  const std::array<int, 6> dimension_order = GetDimensionOrder(geometry_.layout);
  int64_t stride = 1;
  for (const int dim : std::views::reverse(dimension_order)) {
    pages_.strides[dim] = stride;
    stride *= pages_.shape[dim];
  }
}

absl::Status PoolView::CheckLayer(int32_t layer) const {
  if (layer >= 0 && layer < std::ssize(geometry_.layers)) return absl::OkStatus();
  return OutOfRange("layer %d is out of range: the pool has %d layers", layer,
                    geometry_.layers.size());
}

Tensor PoolView::GetLayerCache(int32_t layer, int part) const {
  return pages_.Select(1, geometry_.layers[layer].index).Select(1, part);
}

Tensor PoolView::GetRopeTable(int32_t table) const {
  return Tensor::Dense(
      pages_.as<char>() + geometry_.tables_offset() + table * geometry_.table_bytes(),
      DType::kFloat32, device(), {geometry_.table_rows, geometry_.rotary_dim});
}

template <typename Args>
absl::Status PoolView::BindStepIndices(int32_t layer, const StepIndices& step, bool skip_rope,
                                       Args& args) const {
  KVKEEP_RETURN_IF_ERROR(CheckLayer(layer));
  if (GetTokenRowCount(args) < step.token_count) {
    return InvalidArgument("the tensors have %d rows, but the step has %d tokens",
                           GetTokenRowCount(args), step.token_count);
  }
  const Rotation& caller_rotation = args.rotation;
  if (caller_rotation.cos_sin.present() || caller_rotation.cos.present() ||
      caller_rotation.positions.present() || args.placement.slots.present() ||
      args.placement.page_table.present()) {
    return InvalidArgument(
        "cos_sin, cos, positions, slots and page_table must be unset in an append to layer %d of a "
        "pool, because they come from its plan",
        layer);
  }
  const LayerGeometry& layer_geometry = geometry_.layers[layer];
  args.placement = {.slots = step.slots.Select(0, layer_geometry.group)};
  args.rotation = {.rotary_dim = geometry_.rotary_dim, .pairing = geometry_.pairing};
  const WriteKind kind = layer_geometry.table < 0 ? WriteKind::kLayerWithoutRope
                         : skip_rope              ? WriteKind::kPlain
                         : step.applies_rope      ? WriteKind::kRotated
                                                  : WriteKind::kRotationSkipped;
  args.marker = {step.markers == nullptr ? nullptr : step.markers + layer,
                 EncodeWriteMarker(GetTokenRowCount(args), kind)};
  if (kind == WriteKind::kRotated) {
    args.rotation.cos_sin = GetRopeTable(layer_geometry.table);
    args.rotation.mrope_axes = geometry_.mrope_axes;
    args.rotation.positions =
        geometry_.mrope_axes.empty() ? step.rope_rows.Select(0, 0) : step.rope_rows;
  }
  args.settled = true;
  args.error_flag = step.error_flag;
  return absl::OkStatus();
}

absl::Status PoolView::BindArguments(int32_t layer, const StepIndices& step, bool skip_rope,
                                     RopeAppendArgs& args) const {
  if (geometry_.mla) {
    return InvalidArgument(
        "cannot call rope_append on layer %d: an MLA pool requires mla_rope_append", layer);
  }
  if (!args.qkv.present() && !(args.k.present() && args.v.present())) {
    return InvalidArgument("an append to a pool requires both k and v, or qkv; k is %s and v is %s",
                           DescribeTensor(args.k), DescribeTensor(args.v));
  }
  KVKEEP_RETURN_IF_ERROR(BindStepIndices(layer, step, skip_rope, args));
  // Setting `args.head_dim` makes a shape error name the mismatched input instead of a valid input.
  if (args.head_dim == 0) args.head_dim = geometry_.head_dim;
  args.key_cache = GetLayerCache(layer, 0);
  args.value_cache = GetLayerCache(layer, 1);
  if (geometry_.dtype == DType::kFloat8E4M3) {
    args.k_scale = geometry_.layers[layer].k_scale;
    args.v_scale = geometry_.layers[layer].v_scale;
  }
  return absl::OkStatus();
}

absl::Status PoolView::BindArguments(int32_t layer, const StepIndices& step, bool skip_rope,
                                     MlaRopeAppendArgs& args) const {
  if (!geometry_.mla) {
    return InvalidArgument(
        "cannot call mla_rope_append on layer %d: the pool is not an MLA pool; use rope_append",
        layer);
  }
  KVKEEP_RETURN_IF_ERROR(BindStepIndices(layer, step, skip_rope, args));
  args.cache = GetLayerCache(layer, 0);
  if (geometry_.dtype == DType::kFloat8E4M3) args.kv_scale = geometry_.layers[layer].k_scale;
  return absl::OkStatus();
}

absl::Status PoolView::RunPageOperations(const PageOperations& operations, const Tensor& error_flag,
                                         Stream stream) const {
  KVKEEP_RETURN_IF_ERROR(CopyPages({pages_, operations.copies, error_flag}, stream));
  KVKEEP_RETURN_IF_ERROR(
      MoveRows({pages_, operations.moves, operations.move_starts, error_flag}, stream));
  return ZeroRows({pages_, operations.zeroes, error_flag}, stream);
}

}  // namespace kvkeep
