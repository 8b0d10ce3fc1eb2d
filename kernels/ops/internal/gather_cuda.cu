#include "kernels/ops/internal/cuda_launch.h"
#include "kernels/ops/internal/gather_params.h"

namespace kvkeep::ops {
namespace {

constexpr int kThreads = 256;

// Each thread gathers one vector.
__global__ void __launch_bounds__(kThreads) GatherKernel(const __grid_constant__ GatherParams p) {
  const uint32_t index = blockIdx.x * kThreads + threadIdx.x;
  if (index < p.vector_count) GatherVector(p, index);
}

}  // namespace

absl::Status GatherOnCuda(const GatherParams& params, int device, Stream stream) {
  return LaunchCudaKernel(
      GatherKernel, params,
      {dim3(CeilDiv(params.vector_count, kThreads)), kThreads, /*overlap=*/false}, device, stream);
}

}  // namespace kvkeep::ops
