// Daemon launches: runs the kernels that a client requests, on the tensors that it shares.
#pragma once

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "kvkeep/v1/compute.pb.h"
#include "server/compute/client_memory.h"
#include "server/pool/pool.h"

namespace kvkeep {

using Operations = google::protobuf::RepeatedPtrField<v1::Operation>;

// Lets the client abandon a launch at any time before its first kernel. Enqueued kernels cannot be
// cancelled, so the launch keeps its pages and mappings until they have completed.
struct LaunchControl {
  // Polled while the launch waits for the device's stream.
  CancelCheck is_cancelled = IsNeverCancelled;
  // Called once, after all waits and checks and before the first kernel. An error ends the launch
  // with no effect.
  absl::FunctionRef<absl::Status()> claim_ticket = absl::OkStatus;
};

// Validates all `operations`, runs them in order, and returns when the last one has completed.
absl::Status LaunchWithoutStep(const Operations& operations, ClientMemory& memory,
                               DeviceExecutor& executor, const LaunchControl& control = {});
// Like LaunchWithoutStep, for appends to `pool` in the step that `request` specifies. An error
// after the first kernel has been enqueued fails the step.
absl::Status LaunchInStep(const v1::LaunchRequest& request, ClientMemory& memory, Pool& pool,
                          const LaunchControl& control = {});

}  // namespace kvkeep
