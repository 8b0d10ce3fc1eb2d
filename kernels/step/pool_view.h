// One process's view of a mapped shard, which exposes its layers as tensors and binds them to
// kernel arguments. The daemon and the workers both launch through it, so their results are
// bit-identical.
#pragma once

#include <cstdint>

#include "absl/status/status.h"
#include "kernels/base/pool_geometry.h"
#include "kernels/base/tensor.h"
#include "kernels/ops/mla_rope_append.h"
#include "kernels/ops/rope_append.h"

namespace kvkeep {

// The int32 arrays of a step's plan, on the pool's device. They may be padded past `token_count`.
struct StepIndices {
  int32_t token_count = 0;
  bool applies_rope = false;
  Tensor rope_rows;  // [position_axes, rows]
  Tensor slots;      // [groups, rows]
  Tensor error_flag;
  int32_t* markers = nullptr;  // One write marker for each layer (see write_markers.h), or null.
};

// A plan's page operations, in the list formats of kernels/ops/page_ops.h.
struct PageOperations {
  Tensor copies;
  Tensor moves;
  Tensor move_starts;
  Tensor zeroes;
};

// Returns the token dimension of the key input in `args` (`qkv`, `k` or `latent`), or 0 if absent.
int64_t GetTokenRowCount(const RopeAppendArgs& args);
int64_t GetTokenRowCount(const MlaRopeAppendArgs& args);

class PoolView {
 public:
  PoolView() = default;
  PoolView(PoolGeometry geometry, void* base, DeviceId device);

  const PoolGeometry& geometry() const { return geometry_; }
  DeviceId device() const { return pages_.device; }
  absl::Status CheckLayer(int32_t layer) const;

  // Returns the [page, token, head, dim] keys (`part` 0) or values (`part` 1) of `layer`.
  // REQUIRES: CheckLayer(layer) succeeds.
  Tensor GetLayerCache(int32_t layer, int part) const;
  // Returns cos/sin table `table` as float32 [table_rows, rotary_dim].
  Tensor GetRopeTable(int32_t table) const;

  // Sets the cache, scales, placement and rotation in `args`, which the caller must leave unset,
  // and checks that the inputs are one layer's K and V for `step`. `skip_rope` stores the keys as
  // given.
  absl::Status BindArguments(int32_t layer, const StepIndices& step, bool skip_rope,
                             RopeAppendArgs& args) const;
  absl::Status BindArguments(int32_t layer, const StepIndices& step, bool skip_rope,
                             MlaRopeAppendArgs& args) const;

  // Enqueues the page copies, then the row moves, then the zeroing of `operations`.
  absl::Status RunPageOperations(const PageOperations& operations, const Tensor& error_flag,
                                 Stream stream) const;

 private:
  template <typename Args>
  absl::Status BindStepIndices(int32_t layer, const StepIndices& step, bool skip_rope,
                               Args& args) const;

  PoolGeometry geometry_;
  Tensor pages_;  // [page, layer, kv, token, head, dim]
};

}  // namespace kvkeep
