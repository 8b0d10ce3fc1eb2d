// The arguments that RopeAppend and MlaRopeAppend share. In shapes, T is the token count, B the
// sequence count and N the tokens per page. Index tensors are int32 or int64, with any strides.
#pragma once

#include <cstdint>

#include "absl/types/span.h"
#include "kernels/base/pool_geometry.h"
#include "kernels/base/tensor.h"

namespace kvkeep {

// A scale factor: either a host value, or a one-element float32 tensor that the kernel reads.
struct Scale {
  Scale(float host_value = 1) : value(host_value) {}
  Scale(const Tensor& device_value) : tensor(device_value) {}

  float value = 1;
  Tensor tensor;
};

// If `address` is not null, an append stores `value` there when it writes its first token to the
// cache. `address` is on the tensors' device. Workers set it; see kernels/step/write_markers.h.
struct WriteMarker {
  int32_t* address = nullptr;
  int32_t value = 0;
};

// The source of each token's rotary angles: `cos_sin`, or `cos` and `sin`. If all three are absent,
// nothing is rotated and the other members are ignored.
struct Rotation {
  // float32 [rows, rotary_dim], holding cosines and then sines; or [rows, pairs, 2], holding (cos,
  // sin) with any strides.
  Tensor cos_sin;
  // Row indices into `cos_sin`: [T], or [3, T] with `mrope_axes`; extra entries are allowed. If
  // `positions` is absent, which requires a page table, a token's position is its cache index.
  Tensor positions;
  // The M-RoPE position axis (0 to 2) of each pair, as at most 256 entries in host memory.
  absl::Span<const int32_t> mrope_axes;

  // Per-token angles in any float type: [T, rotary_dim / 2], or [T, rotary_dim], in which case a
  // pair reads the column of its first element.
  Tensor cos;
  Tensor sin;

  // The number of rotated elements per head. A value of 0 is inferred as the last dimension of
  // `cos_sin` or `cos`, or as 2 * pairs. MLA infers `rotary_dim` from its input tensors.
  int32_t rotary_dim = 0;
  Pairing pairing = Pairing::kHalf;
};

// The cache location of each token, given by either `slots` or `page_table`.
//
// A padding token is not stored. Its other outputs are written if its position is valid, and are
// otherwise skipped without an error.
struct Placement {
  // [T] each token's slot (page * N + row), or -1 for padding. `slots` may be longer than T; tokens
  // past its end are padding.
  Tensor slots;

  // [B, width]. Token j of sequence b has cache index past[b] + j, and is stored in row index % N
  // of page page_table[b, index / N].
  Tensor page_table;
  // [B + 1] cumulative query lengths; tokens past the last entry are padding. If absent, every
  // sequence has T / B tokens.
  Tensor query_starts;
  // [T] each token's sequence index, or -1 for padding. Optional; it avoids a binary search of
  // `query_starts`.
  Tensor token_sequences;
  // [B] each. `past_lengths` gives past[b]; `lengths` also includes the new tokens. If both are
  // absent, past[b] is 0.
  Tensor past_lengths;
  Tensor lengths;
  // [B], also accepted as uint8. A nonzero entry marks a sequence whose tokens are not stored, as
  // on an inactive Helix rank.
  Tensor inactive;
};

}  // namespace kvkeep
