// The parameters of a block transfer between two buffers, which both devices run.
#pragma once

#include "absl/status/status.h"
#include "kernels/base/tensor.h"
#include "kernels/ops/internal/host_device.h"

namespace kvkeep::ops {

constexpr uint32_t kMaxTransferRanges = 384;
constexpr uint32_t kMaxTransferCopies = 2048;

// A part of a block that is contiguous in both buffers. The addresses are those in block 0, and the
// strides are the bytes between blocks.
struct TransferRange {
  const char* source;
  char* destination;
  int64_t source_stride;
  int64_t destination_stride;
  int64_t bytes;
};

// The lists are kernel parameters, so a launch needs no upload. The host has validated them.
struct TransferParams {
  KVKEEP_HD const char* GetSourceAddress(const TransferRange& range, uint32_t copy) const {
    return range.source + source_blocks[copy] * range.source_stride;
  }
  KVKEEP_HD char* GetDestinationAddress(const TransferRange& range, uint32_t copy) const {
    return range.destination + destination_blocks[copy] * range.destination_stride;
  }

  uint32_t range_count = 0;
  uint32_t copy_count = 0;
  TransferRange ranges[kMaxTransferRanges] = {};
  int32_t source_blocks[kMaxTransferCopies] = {};
  int32_t destination_blocks[kMaxTransferCopies] = {};
};
static_assert(sizeof(TransferParams) <= 32764, "CUDA limits the size of kernel parameters");

// REQUIRES: `range_count` and `copy_count` are positive.
void TransferOnCpu(const TransferParams& params);
absl::Status TransferOnCuda(const TransferParams& params, int device, Stream stream);

}  // namespace kvkeep::ops
