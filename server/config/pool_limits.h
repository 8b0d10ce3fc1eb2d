// The limits on pools that both the configuration file and the pool registry enforce.
#pragma once

#include <string>

#include "absl/status/status.h"
#include "kernels/base/quote.h"
#include "kernels/base/status_macros.h"
#include "proto/cpp/tcp_access.h"

namespace kvkeep {

inline constexpr size_t kMaxPoolCount = 256;
inline constexpr size_t kMaxPoolNameBytes = 64;

// Rejects a name that is unsafe in logs, metric labels, file names or command lines.
inline absl::Status CheckPoolName(const std::string& name) {
  if (IsValidName(name, kMaxPoolNameBytes) && name[0] != '-') return absl::OkStatus();
  return InvalidArgument(
      "%s is not a pool name; expected 1 to %d letters, digits, '.', '_' and '-', with no '-' "
      "first",
      Quote(name), kMaxPoolNameBytes);
}

}  // namespace kvkeep
