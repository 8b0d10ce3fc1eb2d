// The GPU kernel for a block transfer.
#include "kernels/ops/internal/cuda_launch.h"
#include "kernels/ops/internal/transfer_params.h"

namespace kvkeep::ops {
namespace {

constexpr int kTransferThreads = 128;
constexpr int kTransferLoads = 4;  // Loads that each thread issues before it stores.
constexpr int64_t kTransferTileUnits = kTransferThreads * kTransferLoads;

// Thread block (x, y, z) owns the tiles x, x + gridDim.x, ... of range y of copy z.
template <typename Unit>
__global__ void __launch_bounds__(kTransferThreads)
    TransferKernel(const __grid_constant__ TransferParams p) {
  const TransferRange& range = p.ranges[blockIdx.y];
  const auto* source = reinterpret_cast<const Unit*>(p.GetSourceAddress(range, blockIdx.z));
  auto* destination = reinterpret_cast<Unit*>(p.GetDestinationAddress(range, blockIdx.z));
  const int64_t unit_count = static_cast<uint64_t>(range.bytes) / sizeof(Unit);
  for (int64_t first = blockIdx.x * kTransferTileUnits + threadIdx.x; first < unit_count;
       first += gridDim.x * kTransferTileUnits) {
    Unit values[kTransferLoads] = {};
    KVKEEP_UNROLL
    for (int i = 0; i < kTransferLoads; ++i) {
      const int64_t unit = first + i * kTransferThreads;
      if (unit < unit_count) values[i] = __ldcg(source + unit);
    }
    KVKEEP_UNROLL
    for (int i = 0; i < kTransferLoads; ++i) {
      const int64_t unit = first + i * kTransferThreads;
      if (unit < unit_count) __stcg(destination + unit, values[i]);
    }
  }
}

template <typename Unit>
absl::Status LaunchTransferKernel(const TransferParams& params, int64_t block_bytes, int device,
                                  Stream stream) {
  // The grid fits a range of average size, so its size is proportional to the bytes copied.
  const int64_t tile_count =
      CeilDiv(block_bytes / sizeof(Unit), params.range_count * kTransferTileUnits);
  const dim3 blocks(Min(tile_count, kMaxCount), params.range_count, params.copy_count);
  return LaunchCudaKernel(TransferKernel<Unit>, params,
                          {blocks, kTransferThreads, /*overlap=*/false}, device, stream);
}

}  // namespace

absl::Status TransferOnCuda(const TransferParams& params, int device, Stream stream) {
  int64_t block_bytes = 0;
  uintptr_t address_bits = 0;
  for (const TransferRange& range : absl::MakeSpan(params.ranges, params.range_count)) {
    block_bytes += range.bytes;
    address_bits |= reinterpret_cast<uintptr_t>(range.source) |
                    reinterpret_cast<uintptr_t>(range.destination) | range.source_stride |
                    range.destination_stride | range.bytes;
  }
  const auto launch = address_bits % 16 == 0  ? LaunchTransferKernel<uint4>
                      : address_bits % 4 == 0 ? LaunchTransferKernel<uint32_t>
                                              : LaunchTransferKernel<uint8_t>;
  return launch(params, block_bytes, device, stream);
}

}  // namespace kvkeep::ops
