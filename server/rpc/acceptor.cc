#include "server/rpc/acceptor.h"

#include <fcntl.h>
#include <sys/eventfd.h>
#include <sys/socket.h>
#include <sys/stat.h>

#include <algorithm>
#include <vector>

#include "absl/strings/str_replace.h"
#include "absl/time/clock.h"
#include "server/base/log.h"
#include "server/keeper/descriptor_reserve.h"
#include "server/rpc/tcp_socket.h"

namespace kvkeep {
namespace {

constexpr absl::Duration kEvictionTimeout = absl::Milliseconds(50);

ino_t GetSocketInode(int fd) {
  struct stat file = {};
  return fstat(fd, &file) == 0 && S_ISSOCK(file.st_mode) ? file.st_ino : 0;
}

// Shuts down `fd` if it still refers to `inode`. Operates on a duplicate, because the socket's
// owner may close and reuse `fd` after the inode check.
void ShutDownSocket(int fd, ino_t inode) {
  const Fd duplicate(fcntl(fd, F_DUPFD_CLOEXEC, 0));
  const int target = duplicate.valid() ? duplicate.get() : fd;
  if (GetSocketInode(target) == inode) shutdown(target, SHUT_RDWR);
}

// Converts `address` to gRPC's form: no IPv6 zone, and an IPv4-mapped address written as IPv4.
HostPort NormalizePeerAddress(HostPort address) {
  address.host.erase(std::min(address.host.find('%'), address.host.size()));
  if (address.host.contains('.')) address.host.erase(0, address.host.rfind(':') + 1);
  return address;
}

}  // namespace

Acceptor::Acceptor(const char* name, size_t max_connections, Policy policy)
    : name_(name),
      max_connections_(max_connections),
      policy_(policy),
      spare_descriptor_(eventfd(0, EFD_CLOEXEC)) {}

Fd Acceptor::AcceptConnection(const Fd& listener) {
  const absl::MutexLock lock(&mutex_);
  Fd socket = AcceptSocket(listener);
  if (!socket.valid()) return {};
  EraseConnection(socket.get());
  Connection connection = {.inode = GetSocketInode(socket.get()), .accept_index = accept_count_++};
  if (policy_ == Policy::kEvictUnauthenticated) {
    const absl::StatusOr<HostPort> peer = GetPeerAddress(socket);
    if (!peer.ok()) return {};  // The peer has already reset the connection.
    const HostPort address = NormalizePeerAddress(*peer);
    connection.peer_host = address.host;
    connection.peer_address = address.ToString();
  }
  if (!AdmitConnection(connection)) {
    LogLimitWarning("rejecting new connections");
    return {};
  }
  if (!connection.peer_address.empty())
    unauthenticated_fds_[connection.peer_address] = socket.get();
  connections_[socket.get()] = std::move(connection);
  return socket;
}

Fd Acceptor::AcceptSocket(const Fd& listener) {
  const auto accept = [&] {
    return Fd(accept4(listener.get(), nullptr, nullptr, SOCK_NONBLOCK | SOCK_CLOEXEC));
  };
  if (!spare_descriptor_.valid()) spare_descriptor_ = Fd(eventfd(0, EFD_CLOEXEC));
  Fd socket = accept();
  if (!socket.valid() && (errno == EMFILE || errno == ENFILE)) {
    spare_descriptor_ = Fd();
    socket = accept();
  }
  if (socket.valid() || errno == EAGAIN || errno == ECONNABORTED) return socket;
  if (!EvictConnection()) {
    LogLimitWarning("cannot accept new connections");
    absl::SleepFor(absl::Milliseconds(100));  // An immediate retry would fail again.
  }
  return {};
}

bool Acceptor::AdmitConnection(Connection& connection) {
  const size_t max_unauthenticated = std::max<int64_t>(GetDescriptorLimit() / 8, 1);
  const auto is_full = [&]() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    return connections_.size() >= max_connections_ ||
           unauthenticated_fds_.size() >= max_unauthenticated;
  };
  if (is_full()) EraseClosedConnections();
  const int free_count = CountFreeDescriptors(kReconnectReserve);
  switch (policy_) {
    case Policy::kRejectNewConnection:
      return !is_full() && free_count >= kReconnectReserve;
    case Policy::kUseAdministrationReserve:
      if (is_full()) return false;
      connection.evictable = free_count < kAdministrationReserve;
      if (free_count < kSnapshotReserve) EvictConnection();
      return true;
    case Policy::kEvictUnauthenticated:
      connection.evictable = true;
      return (!is_full() && free_count >= kAdministrationReserve) ||
             (free_count >= kSnapshotReserve && EvictConnection());
  }
  return false;
}

bool Acceptor::EvictConnection() {
  EraseClosedConnections();
  absl::flat_hash_map<absl::string_view, int> counts_by_host;
  for (const auto& [fd, connection] : connections_) {
    counts_by_host[connection.peer_host] += connection.evictable;
  }
  const auto victim = std::ranges::min_element(connections_, {}, [&](const auto& entry) {
    const Connection& connection = entry.second;
    return std::tuple(!connection.evictable, -counts_by_host[connection.peer_host],
                      connection.accept_index);
  });
  if (victim == connections_.end() || !victim->second.evictable) return false;
  LogLimitWarning(policy_ == Policy::kEvictUnauthenticated
                      ? "closing unauthenticated connections"
                      : "closing connections that use the descriptor reserve");
  const int fd = victim->first;
  const ino_t inode = victim->second.inode;
  ShutDownSocket(fd, inode);
  EraseConnection(fd);
  // Wait until another thread closes the evicted descriptor; otherwise a burst of connections could
  // exhaust the descriptor reserve.
  for (const absl::Time deadline = absl::Now() + kEvictionTimeout;
       policy_ == Policy::kUseAdministrationReserve && GetSocketInode(fd) == inode &&
       absl::Now() < deadline;) {
    absl::SleepFor(absl::Milliseconds(1));
  }
  return true;
}

void Acceptor::EraseConnection(int fd) {
  const auto connection = connections_.extract(fd);
  if (!connection) return;
  const auto entry = unauthenticated_fds_.find(connection.mapped().peer_address);
  if (entry != unauthenticated_fds_.end() && entry->second == fd) unauthenticated_fds_.erase(entry);
}

void Acceptor::EraseClosedConnections() {
  std::vector<int> closed_fds;
  for (const auto& [fd, connection] : connections_) {
    if (GetSocketInode(fd) != connection.inode) closed_fds.push_back(fd);
  }
  for (const int fd : closed_fds) EraseConnection(fd);
}

void Acceptor::MarkAuthenticated(const std::string& grpc_peer) {
  const absl::StatusOr<HostPort> peer = ParseHostPort(
      absl::StrReplaceAll(grpc_peer.substr(grpc_peer.find(':') + 1), {{"%5B", "["}, {"%5D", "]"}}));
  if (!peer.ok()) return;
  const std::string address = NormalizePeerAddress(*peer).ToString();
  const absl::MutexLock lock(&mutex_);
  if (const auto entry = unauthenticated_fds_.extract(address)) {
    connections_[entry.mapped()].evictable = false;
  }
}

void Acceptor::DisconnectAll() {
  const absl::MutexLock lock(&mutex_);
  for (const auto& [fd, connection] : connections_) ShutDownSocket(fd, connection.inode);
}

void Acceptor::LogLimitWarning(const char* action) {
  if (absl::Now() - last_warning_time_ < absl::Seconds(10)) return;
  last_warning_time_ = absl::Now();
  if (connections_.size() >= max_connections_) {
    LogWarning("%s has reached the limit of %d connections; %s", name_, max_connections_, action);
  } else {
    LogWarning("%s has %d connections and has reached the limit of %d open files; %s", name_,
               connections_.size(), GetDescriptorLimit(), action);
  }
}

}  // namespace kvkeep
