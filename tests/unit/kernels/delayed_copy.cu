#include "kernels/ops/internal/cuda_launch.h"
#include "tests/unit/kernels/delayed_copy.h"

namespace kvkeep {
namespace {

struct DelayedCopyParams {
  char* destination;
  const char* source;
  int64_t bytes;
};

__global__ void DelayedCopyKernel(const DelayedCopyParams p) {
  ops::AllowNextKernelToStart();
  ops::WaitForPreviousKernel();
  for (int i = 0; i < 200; ++i) __nanosleep(1000);
  for (int64_t i = threadIdx.x; i < p.bytes; i += blockDim.x) p.destination[i] = p.source[i];
}

}  // namespace

absl::Status LaunchDelayedCopy(const Tensor& destination, const Tensor& source, Stream stream) {
  const DelayedCopyParams params = {
      destination.as<char>(), source.as<char>(),
      destination.element_count() * GetElementBytes(destination.dtype)};
  return ops::LaunchCudaKernel(DelayedCopyKernel, params, {1, 256, /*overlap=*/true},
                               destination.device.index, stream);
}

}  // namespace kvkeep
