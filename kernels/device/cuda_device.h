// The CUDA implementations of Device::Open and Device::OpenByUniqueName.
#pragma once

#include <string>

#include "kernels/device/device.h"

namespace kvkeep {

absl::StatusOr<Device*> OpenCudaDevice(int index);
absl::StatusOr<Device*> FindCudaDevice(const std::string& unique_name);

}  // namespace kvkeep
