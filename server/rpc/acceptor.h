// Accepts a listener's connections, within a limit on their number and within the descriptor
// reserve. A rejected connection is closed before a byte is written. Thread-safe.
#pragma once

#include <sys/types.h>

#include <cstdint>  // Debian's flat_hash_map.h uses <cstdint> without including it.
#include <string>

#include "absl/container/flat_hash_map.h"
#include "absl/synchronization/mutex.h"
#include "absl/time/time.h"
#include "kernels/base/fd.h"

namespace kvkeep {

class Acceptor {
 public:
  // Selects which connection is closed when a limit is reached.
  enum class Policy : uint8_t {
    kRejectNewConnection,
    // A connection may use a descriptor from the administration reserve. When the reserve is
    // exhausted, the oldest such connection is evicted, so that an administrator can always
    // connect.
    kUseAdministrationReserve,
    // The policy of the TCP listener. It evicts the oldest unauthenticated connection of the host
    // with the most unauthenticated connections. Unauthenticated connections may use at most an
    // eighth of the descriptor limit.
    kEvictUnauthenticated,
  };

  // `name` identifies the listener in log messages, and must outlive the acceptor.
  Acceptor(const char* name, size_t max_connections, Policy policy);

  // Returns an invalid descriptor if no connection is pending or if the connection was rejected.
  // An accepted connection counts towards the limit until its owner closes the descriptor.
  Fd AcceptConnection(const Fd& listener) ABSL_LOCKS_EXCLUDED(mutex_);

  // Exempts a connection from eviction. `grpc_peer` is grpc::ServerContext::peer(), such as
  // "ipv4:127.0.0.1:5678".
  void MarkAuthenticated(const std::string& grpc_peer) ABSL_LOCKS_EXCLUDED(mutex_);
  // Shuts down every open connection.
  void DisconnectAll() ABSL_LOCKS_EXCLUDED(mutex_);

 private:
  struct Connection {
    // The socket's inode. gRPC does not report when it closes a descriptor, so the connection
    // counts as closed once its descriptor no longer refers to `inode`.
    ino_t inode = 0;
    uint64_t accept_index = 0;
    bool evictable = false;
    std::string peer_host;     // Empty for a Unix socket.
    std::string peer_address;  // HOST:PORT.
  };

  Fd AcceptSocket(const Fd& listener) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  // Returns whether the policy admits `connection`, and sets `connection.evictable`.
  bool AdmitConnection(Connection& connection) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  // Returns false if no connection is evictable.
  bool EvictConnection() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void EraseConnection(int fd) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void EraseClosedConnections() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void LogLimitWarning(const char* action) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  const char* const name_;
  const size_t max_connections_;
  const Policy policy_;

  absl::Mutex mutex_;
  // The accepted connections, keyed by file descriptor.
  absl::flat_hash_map<int, Connection> connections_ ABSL_GUARDED_BY(mutex_);
  // Maps the peer address of each unauthenticated connection to its descriptor.
  absl::flat_hash_map<std::string, int> unauthenticated_fds_ ABSL_GUARDED_BY(mutex_);
  uint64_t accept_count_ ABSL_GUARDED_BY(mutex_) = 0;
  // A descriptor that is closed to accept a connection when no descriptor is free, so that the
  // connection does not stay in the backlog indefinitely.
  Fd spare_descriptor_ ABSL_GUARDED_BY(mutex_);
  absl::Time last_warning_time_ ABSL_GUARDED_BY(mutex_) = absl::InfinitePast();
};

}  // namespace kvkeep
