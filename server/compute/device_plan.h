// The indices and page operations of a step's plan, in device memory, for work that the daemon
// launches.
#pragma once

#include <cstdint>

#include "absl/status/statusor.h"
#include "kernels/step/pool_view.h"
#include "kvkeep/v1/local.pb.h"
#include "server/memory/device_executor.h"

namespace kvkeep {

struct DevicePlan {
  // Uploads `plan` in one copy. Positions and slots are padded to `row_count`, as a worker pads
  // them. The result is valid until the next ExecutionContext::UploadIndices.
  static absl::StatusOr<DevicePlan> UploadPlan(const v1::Plan& plan, int64_t row_count,
                                               DeviceExecutor::ExecutionContext& context);

  StepIndices indices;
  PageOperations page_operations;
};

}  // namespace kvkeep
