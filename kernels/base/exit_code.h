// The exit codes of the `kvkeep` command.
#pragma once

#include "absl/status/status.h"

namespace kvkeep {

inline constexpr int kUsageExitCode = 2;

// Returns the documented exit code for a command that ended with `status`.
inline int GetExitCode(const absl::Status& status) {
  switch (status.code()) {
    case absl::StatusCode::kOk:
      return 0;
    case absl::StatusCode::kInvalidArgument:
      return kUsageExitCode;
    case absl::StatusCode::kUnavailable:
      return 3;
    case absl::StatusCode::kNotFound:
      return 4;
    case absl::StatusCode::kUnauthenticated:
    case absl::StatusCode::kPermissionDenied:
      return 5;
    case absl::StatusCode::kDeadlineExceeded:
      return 6;
    default:
      return 1;
  }
}

}  // namespace kvkeep
