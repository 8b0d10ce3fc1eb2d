#include "kernels/device/cuda_call.h"

#include "kernels/device/cuda_driver.h"

namespace kvkeep {

void ScopedCudaDevice::SwitchDevice(int index) {
  CUcontext context = nullptr;
  switched_ = KVKEEP_DRIVER_CALL(cuCtxGetCurrent, &context).ok();
  previous_context_ = context;
  cudaSetDevice(index);
}

void ScopedCudaDevice::RestoreContext() {
  KVKEEP_DRIVER_CALL(cuCtxSetCurrent, static_cast<CUcontext>(previous_context_)).IgnoreError();
}

}  // namespace kvkeep
