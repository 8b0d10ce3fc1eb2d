// Error reporting for invalid indices. Every operation in kernels/ops that reads indices on the
// device takes an optional `error_flag`: one int32 that the device can write, which may be mapped
// host memory labelled with that device.
//
// A launcher validates everything that is visible to the host, and a rejected launch changes
// nothing. Indices are validated by the kernel that reads them: it skips the affected row or page,
// processes the others, and stores a nonzero code in the flag. No kernel clears the flag. Without a
// flag, the cpu device returns the error from the launcher. The cuda device returns it from
// TakeDefaultErrorFlag, or from the process's first launcher call after the kernel has run, and
// that call launches nothing.
//
// No launcher allocates device memory or synchronizes, so all can be captured in a CUDA graph.
#pragma once

#include <cstdint>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "kernels/base/tensor.h"

namespace kvkeep {

// Converts a flag value to a status: OK for 0, and otherwise an error that names the kind of
// invalid index and the token or list entry that had it.
absl::Status ErrorFlagStatus(int32_t code);

// Returns whether `status` is the ErrorFlagStatus of a step that wrote every layer, but stored keys
// with Append for sequences in RoPE mode "normal". No other flag value maps to this status code.
inline bool IsUnrotatedKeysError(const absl::Status& status) {
  return absl::IsFailedPrecondition(status);
}

// Returns and clears the error of the completed GPU launches that had no `error_flag`. Does not
// synchronize.
absl::Status TakeDefaultErrorFlag();

namespace ops {

// Returns the flag that launchers use for GPU launches without an `error_flag`: one word of pinned
// host memory for the process. The first call allocates the word, which is allowed during graph
// capture. Thread-safe.
absl::StatusOr<int32_t*> GetDefaultErrorFlag(DeviceId device);

}  // namespace ops

}  // namespace kvkeep
