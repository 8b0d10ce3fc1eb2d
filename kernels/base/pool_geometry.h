// The memory layout of one shard of a pool: its pages, followed by its cos/sin tables. The offset
// of an element is the dot product of (page, layer, K/V, token, head, dim) with the layout's
// strides.
#pragma once

#include <cstdint>
#include <vector>

#include "kernels/base/tensor.h"

namespace kvkeep {

enum class Layout : uint8_t {
  kPageMajor,     // [page, layer, K/V, token, head, dim]
  kPageMajorHnd,  // [page, layer, K/V, head, token, dim]
  kLayerMajor,    // [layer, K/V, page, token, head, dim]
};

// Selects the elements that form rotary pair i of a head: (i, i + rotary_dim / 2) for kHalf, and
// (2i, 2i + 1) for kInterleaved.
enum class Pairing : uint8_t { kHalf, kInterleaved };

struct LayerGeometry {
  int32_t group = 0;   // Index of the layer group whose page table the layer uses.
  int32_t index = 0;   // Index of the layer within a page of that group.
  int32_t table = -1;  // Index of the layer's cos/sin table, or -1 if it has no RoPE.
  float k_scale = 1;   // An fp8 pool stores value * scale.
  float v_scale = 1;
};

struct PoolGeometry {
  // Returns the geometry of `page_count` opaque pages of `page_bytes` each.
  static PoolGeometry MakeOpaque(int32_t page_count, int32_t page_bytes) {
    return {.dtype = DType::kUInt8,
            .page_count = page_count,
            .page_tokens = 1,
            .page_layers = 1,
            .kv_heads = 1,
            .head_dim = page_bytes,
            .mla = true,
            .is_opaque = true};
  }

  DType dtype = DType::kBFloat16;
  Layout layout = Layout::kPageMajor;
  int32_t page_count = 0;  // The count includes page 0, which is reserved for padding.
  int32_t page_tokens = 0;
  int32_t page_layers = 0;  // Number of layers in each group.
  int32_t group_count = 1;
  int32_t kv_heads = 0;  // Number of KV heads in this shard.
  int32_t head_dim = 0;  // An MLA head is the whole row: latent rank plus rotary_dim.
  bool mla = false;      // An MLA pool stores one row per token and has no V part.
  std::vector<LayerGeometry> layers;
  // An opaque page is one uint8 row of `head_dim` bytes, and the pool has no `layers`.
  bool is_opaque = false;

  int32_t rotary_dim = 0;
  Pairing pairing = Pairing::kHalf;
  // The position axis (0 to 2) of each rotary pair. Empty unless the model uses M-RoPE.
  std::vector<int32_t> mrope_axes;
  // Each table is float32 [table_rows, rotary_dim]; a row holds the cosines, then the sines.
  int32_t table_count = 0;
  int32_t table_rows = 0;  // The total rows of a table's consecutively stored variants.

  int32_t kv_tensor_count() const { return mla ? 1 : 2; }
  int32_t position_axes() const { return mrope_axes.empty() ? 1 : 3; }
  int64_t page_bytes() const {
    return int64_t{page_layers} * kv_tensor_count() * page_tokens * kv_heads * head_dim *
           GetElementBytes(dtype);
  }
  int64_t tables_offset() const { return (page_count * page_bytes() + 255) / 256 * 256; }
  int64_t table_bytes() const { return int64_t{table_rows} * rotary_dim * sizeof(float); }
  int64_t bytes() const { return tables_offset() + table_count * table_bytes(); }
};

}  // namespace kvkeep
