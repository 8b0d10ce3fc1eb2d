// Helpers for calling the CUDA runtime: error conversion and a scoped current device.
#pragma once

#include <cuda_runtime_api.h>

#include "kernels/base/status_macros.h"

namespace kvkeep {

// Converts `result` to a status whose message names `call`. Clears the thread's last CUDA error, so
// that the caller's framework does not observe it.
inline absl::Status ConvertCudaResult(cudaError_t result, const char* call) {
  if (result == cudaSuccess) return absl::OkStatus();
  cudaGetLastError();
  return {result == cudaErrorMemoryAllocation ? absl::StatusCode::kResourceExhausted
                                              : absl::StatusCode::kInternal,
          absl::StrFormat("%s: %s", call, cudaGetErrorString(result))};
}

// Calls the CUDA runtime function `function` and converts its result to a status.
#define KVKEEP_CUDA_CALL(function, ...) \
  ::kvkeep::ConvertCudaResult(function(__VA_ARGS__), #function)

// Makes GPU `index` current until destruction. A failure is reported by the next CUDA call.
class ScopedCudaDevice {
 public:
  explicit ScopedCudaDevice(int index) {
    int current_index = 0;
    cudaGetDevice(&current_index);
    if (current_index != index) SwitchDevice(index);
  }
  ScopedCudaDevice(const ScopedCudaDevice&) = delete;
  ScopedCudaDevice& operator=(const ScopedCudaDevice&) = delete;
  ~ScopedCudaDevice() {
    if (switched_) RestoreContext();
  }

 private:
  // SwitchDevice saves the thread's context, which may be null, and RestoreContext restores it.
  // Using cudaSetDevice to restore it would create a context on GPU 0 for a thread that has never
  // selected a GPU.
  void SwitchDevice(int index);
  void RestoreContext();

  bool switched_ = false;
  void* previous_context_ = nullptr;
};

}  // namespace kvkeep
