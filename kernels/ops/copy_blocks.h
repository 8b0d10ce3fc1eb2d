// Copies each source page to any number of destination pages, for all layers in one launch.
#pragma once

#include "absl/status/status.h"
#include "absl/types/span.h"
#include "kernels/base/tensor.h"
#include "kernels/ops/error_flag.h"

namespace kvkeep {

struct CopyBlocksArgs {
  // The pool tensor: [page, layer, kv, token, head, dim] of any type, with any layout's strides.
  Tensor pool;
  // The alternative to `pool`: each layer's keys and values as [page, token, head, dim], [page,
  // token, dim] or [page, dim], all with the same type, shape and strides.
  absl::Span<const Tensor> caches;

  // The lists are int32 or int64. Source i is copied to destinations [ends[i - 1], ends[i]), or to
  // destination i if `ends` is absent. A destination must not repeat or also be a source.
  //
  // Host lists work with either device, and are validated before anything is copied. GPU lists, of
  // at most 131,072 pages, are validated by the kernel, which skips the invalid copies.
  Tensor sources;       // [S]
  Tensor destinations;  // [D]
  Tensor ends;          // [S]
  Tensor rows;          // [S], optional: the number of leading tokens to copy from each source.

  Tensor error_flag;
};

absl::Status CopyBlocks(const CopyBlocksArgs& args, Stream stream);

// Performs the host-side checks of CopyBlocks without launching it.
absl::Status Validate(const CopyBlocksArgs& args);

}  // namespace kvkeep
