// Copies whole blocks between two paged buffers that have different layouts, such as an engine's
// per-layer caches and a pool's pages, for all layers in one launch.
#pragma once

#include <cstdint>

#include "absl/status/status.h"
#include "absl/types/span.h"
#include "kernels/base/tensor.h"

namespace kvkeep {

// A buffer is a list of [blocks, ...] tensors that have the same number of blocks, and any types,
// shapes and strides. The bytes of block `b` are those of each tensor's `[b]` in the order of their
// addresses, concatenated in the order of the list. If the two buffers' blocks differ in size, the
// leading bytes that fit in both are copied.
struct TransferBlocksArgs {
  absl::Span<const Tensor> source;
  absl::Span<const Tensor> destination;

  // Block source_blocks[i] is copied to block destination_blocks[i]. The lists are in host memory,
  // and are validated before anything is copied. A destination block must not repeat. The caller
  // must ensure that no destination block overlaps a source block.
  absl::Span<const int32_t> source_blocks;
  absl::Span<const int32_t> destination_blocks;
};

// One launch copies up to 2,048 blocks of up to 384 contiguous ranges each, and a larger call uses
// several launches. A launch does not overlap with other kernels.
absl::Status TransferBlocks(const TransferBlocksArgs& args, Stream stream);

}  // namespace kvkeep
