// CUDA graph capture and event timing for benchmarks. Each function requires a CUDA stream.
#pragma once

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "kernels/device/device.h"

namespace kvkeep {

using StreamWork = absl::FunctionRef<absl::Status()>;

absl::StatusOr<DeviceResource> CaptureGraph(Stream stream, StreamWork work);
absl::Status LaunchGraph(const DeviceResource& graph, Stream stream);

// Returns the microseconds between an event enqueued before `work` and one enqueued after it.
absl::StatusOr<double> TimeOnGpu(Stream stream, StreamWork work);

}  // namespace kvkeep
