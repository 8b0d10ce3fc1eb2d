// The daemon's address and credentials, and the functions that connect to it. Internal.
#pragma once

#include <atomic>
#include <chrono>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>

#include "absl/status/statusor.h"
#include "client/cpp/connect_options.h"
#include "client/cpp/deadline.h"
#include "kernels/base/fd.h"
#include "proto/cpp/tcp_dialer.h"

namespace kvkeep::client {

// The maximum number of attempts of a request, because the request itself may crash each server.
inline constexpr int kMaxAttempts = 8;

// A gRPC connection to one server process. Thread-safe.
struct ServerLink {
  const std::shared_ptr<grpc::Channel> channel;
  const Fd socket;  // Reports POLLHUP when the server exits. A TCP link has no valid `socket`.

  // The time of the server's first response, or of the connection until there is a response.
  std::atomic<std::chrono::steady_clock::time_point> first_seen_time =
      std::chrono::steady_clock::now();
  std::atomic<bool> has_responded = false;
  // `timed_out` is set when a call times out, and cleared after the link's staleness check.
  std::atomic<bool> timed_out = false;
};

class Endpoint {
 public:
  // Reads the environment variables and credential files, and does not connect.
  static absl::StatusOr<Endpoint> Create(const ConnectOptions& options);

  bool remote() const { return tcp_dialer_.has_value(); }
  bool tls() const { return tcp_dialer_ && tcp_dialer_->tls(); }
  // Adds the bearer token, if there is one, to the metadata of `context`.
  void AddAuthorization(grpc::ClientContext& context) const;

  // Connects to the local socket, which carries file descriptors.
  absl::StatusOr<Fd> DialLocalSocket() const;
  // Connects to the gRPC Unix socket. The keeper owns the listener, so connecting succeeds even
  // while no server runs. If `deadline` is not null, also waits until a server accepts the
  // connection.
  absl::StatusOr<std::shared_ptr<ServerLink>> DialGrpc(Deadline* deadline) const;
  // Returns a TCP link, which connects on its first RPC.
  std::shared_ptr<ServerLink> DialTcp() const;

  // Returns kUnavailable with the message "the kvkeep daemon <location> <description>".
  absl::Status MakeUnavailableError(const std::string& description) const;
  // Returns the error for kMaxAttempts consecutive connections that closed without a response.
  absl::Status MakeRejectedError() const;

 private:
  absl::Status InitializeTcpDialer(ConnectOptions options);
  absl::StatusOr<Fd> DialUnixSocket(const char* name, int type) const;

  std::string runtime_dir_;
  bool is_runtime_dir_explicit_ = false;
  std::optional<TcpDialer> tcp_dialer_;
};

// Returns whether `socket` reports one of poll's `events`, or hangs up, within `timeout`.
bool PollSocket(const Fd& socket, int16_t events, absl::Duration timeout);
// Like PollSocket, but blocks until `deadline` expires or is interrupted.
absl::Status WaitForSocket(const Fd& socket, int16_t events, Deadline& deadline);
bool HasHungUp(const Fd& socket);

}  // namespace kvkeep::client
