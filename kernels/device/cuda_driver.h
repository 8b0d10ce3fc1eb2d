// Calls the CUDA driver API without linking to the driver library.
#pragma once

#include <cuda.h>

#include "kernels/device/cuda_call.h"

namespace kvkeep {

// The oldest supported driver. A driver rejects requests for a version later than its own.
inline constexpr unsigned kDriverApiVersion = 13000;

// Looks up a driver API function at run time, so that no binary links to the driver library.
template <typename Function>
Function* GetDriverFunction(const char* name) {
  void* function = nullptr;
  cudaGetDriverEntryPointByVersion(name, &function, kDriverApiVersion, cudaEnableDefault, nullptr);
  return reinterpret_cast<Function*>(function);
}

// Calls a driver API function and converts its result to a status. The driver and runtime APIs use
// the same error numbers.
#define KVKEEP_DRIVER_CALL(function, ...)                                                \
  ConvertCudaResult(                                                                     \
      [](auto... args) {                                                                 \
        static auto* const call = GetDriverFunction<decltype(function)>(#function);      \
        return call ? static_cast<cudaError_t>(call(args...)) : cudaErrorSymbolNotFound; \
      }(__VA_ARGS__),                                                                    \
      #function)

}  // namespace kvkeep
