// A worst-case producer kernel for tests of programmatic dependent launch.
#pragma once

#include "absl/status/status.h"
#include "kernels/base/tensor.h"

namespace kvkeep {

// Launches a kernel that immediately allows the stream's next kernel to start, sleeps for 200
// microseconds, and then copies the contiguous tensor `source` to `destination`.
absl::Status LaunchDelayedCopy(const Tensor& destination, const Tensor& source, Stream stream);

}  // namespace kvkeep
