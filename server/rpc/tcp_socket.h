// Helpers for IPv4 and IPv6 TCP sockets.
#pragma once

#include <string>

#include "absl/status/statusor.h"
#include "kernels/base/fd.h"
#include "proto/cpp/tcp_access.h"

namespace kvkeep {

// Returns a non-blocking socket that is bound to `address` (HOST:PORT) but does not listen yet.
// Port 0 selects a free port.
absl::StatusOr<Fd> BindTcpSocket(const std::string& address);

absl::StatusOr<HostPort> GetBoundAddress(const Fd& socket);
absl::StatusOr<HostPort> GetPeerAddress(const Fd& socket);

}  // namespace kvkeep
