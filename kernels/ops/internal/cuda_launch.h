// Kernel launch helpers, with support for programmatic dependent launch.
#pragma once

#include <cuda_runtime.h>

#include <atomic>

#include "kernels/base/tensor.h"
#include "kernels/device/cuda_call.h"

namespace kvkeep::ops {

constexpr uint32_t kWarpSize = 32;

// Blocks until the stream's previous kernel has completed. Until the call returns, the caller must
// not write memory, or read memory that the previous kernel may write. At least one thread of an
// overlapping launch must call WaitForPreviousKernel; otherwise a later kernel could complete
// before both kernels.
__device__ __forceinline__ void WaitForPreviousKernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// Allows the stream's next kernel to start, which must then call WaitForPreviousKernel.
__device__ __forceinline__ void AllowNextKernelToStart() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

// Prefetches `address` to L2. The call may precede WaitForPreviousKernel, because L2 is coherent
// with the previous kernel's writes.
__device__ __forceinline__ void PrefetchToL2(const char* address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

// Uninitialized shared memory through which one thread broadcasts a value to its thread block, so
// that the other warps do not recompute it.
template <typename T>
union SharedValue {
  __device__ SharedValue() {}
  T value;
};

// Returns whether the code that `device` runs for `kernel` contains the griddepcontrol
// instructions. The result depends on the architecture that the code was compiled for, so it is the
// same for all kvkeep kernels and is cached for each device.
inline bool SupportsDependentLaunch(const void* kernel, int device) {
  static std::atomic<int> ptx_versions[64];
  std::atomic<int> uncached_version = 0;
  std::atomic<int>& version = device >= 0 && device < 64 ? ptx_versions[device] : uncached_version;
  cudaFuncAttributes attributes;
  if (version == 0 && cudaFuncGetAttributes(&attributes, kernel) == cudaSuccess) {
    version = attributes.ptxVersion;
  }
  return version >= 90;
}

struct LaunchShape {
  dim3 blocks;
  int threads;
  bool overlap;  // Whether the kernel may start before the previous kernel has completed.
};

template <typename Params>
absl::Status LaunchCudaKernel(void (*kernel)(Params), const Params& params, LaunchShape shape,
                              int device, Stream stream) {
  const ScopedCudaDevice current(device);
  const auto* function = reinterpret_cast<const void*>(kernel);
  cudaLaunchAttribute overlap = {.id = cudaLaunchAttributeProgrammaticStreamSerialization};
  overlap.val.programmaticStreamSerializationAllowed = 1;
  const cudaLaunchConfig_t config = {
      .gridDim = shape.blocks,
      .blockDim = dim3(shape.threads),
      .stream = static_cast<cudaStream_t>(stream.handle),
      .attrs = &overlap,
      .numAttrs = shape.overlap && SupportsDependentLaunch(function, device) ? 1U : 0U};
  void* arguments[] = {const_cast<Params*>(&params)};
  return KVKEEP_CUDA_CALL(cudaLaunchKernelExC, &config, function, arguments);
}

}  // namespace kvkeep::ops
