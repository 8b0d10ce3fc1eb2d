#include "server/daemon/accept_loop.h"

#include <poll.h>
#include <sys/eventfd.h>

#include <array>

#include "absl/time/clock.h"
#include "proto/cpp/local_socket.h"
#include "server/base/log.h"
#include "server/rpc/local_session.h"
#include "server/rpc/thread_reservation.h"

namespace kvkeep {
namespace {

// kMaxUnixConnections exceeds kMaxLocalClients, so that a client over the client limit can connect
// and receive an error message.
constexpr int kMaxUnixConnections = ClientRegistry::kMaxLocalClients + 256;
constexpr int kMaxTcpConnections = 1024;

}  // namespace

AcceptLoop::AcceptLoop(const ServiceBackend& backend, GrpcServer& grpc_server, Watchdog& watchdog)
    : backend_(backend),
      grpc_server_(grpc_server),
      watchdog_(watchdog),
      grpc_acceptor_(kGrpcSocket, kMaxUnixConnections, Acceptor::Policy::kUseAdministrationReserve),
      local_acceptor_(kLocalSocket, kMaxUnixConnections, Acceptor::Policy::kRejectNewConnection),
      tcp_acceptor_("the TCP listener", kMaxTcpConnections,
                    Acceptor::Policy::kEvictUnauthenticated),
      stop_event_(eventfd(0, EFD_CLOEXEC)) {
  backend.admission->SetAuthenticationObserver(
      [this](const std::string& peer) { tcp_acceptor_.MarkAuthenticated(peer); });
}

absl::Status AcceptLoop::StartLoop(Listeners listeners,
                                   std::vector<LocalConnection> recovered_connections) {
  if (!stop_event_.valid())
    return absl::ResourceExhaustedError("cannot create the accept loop's eventfd");
  listeners_ = std::move(listeners);
  for (LocalConnection& connection : recovered_connections) {
    pending_connections_.push_back(std::make_shared<LocalConnection>(std::move(connection)));
  }
  KVKEEP_ASSIGN_OR_RETURN(thread_, StartThread([this] { RunLoop(); }));
  return absl::OkStatus();
}

void AcceptLoop::DisconnectClients() {
  if (!thread_.joinable()) return;
  eventfd_write(stop_event_.get(), 1);
  thread_.join();
  listeners_ = {};
  grpc_acceptor_.DisconnectAll();
  tcp_acceptor_.DisconnectAll();
}

void AcceptLoop::RunLoop() {
  while (true) {
    StartRecoveredSessions();
    std::array<pollfd, 5> poll_fds = {{{stop_event_.get(), POLLIN},
                                       {listeners_.grpc.get(), POLLIN},
                                       {listeners_.local.get(), POLLIN},
                                       {listeners_.tcp.get(), POLLIN},
                                       {listeners_.updates.get(), POLLIN}}};
    const bool needs_retry = !pending_connections_.empty() || grpc_server_.IsNearThreadLimit();
    if (poll(poll_fds.data(), poll_fds.size(), needs_retry ? 1000 : -1) == 0) {
      grpc_server_.UpdateThreadQuota();
    }
    if (poll_fds[0].revents != 0) return;
    const Watchdog::Scope scope(watchdog_, "accepting a connection");
    const auto accept = [&](int index, Acceptor& acceptor, const Fd& listener) {
      return poll_fds[index].revents != 0 ? acceptor.AcceptConnection(listener) : Fd();
    };
    if (Fd socket = accept(1, grpc_acceptor_, listeners_.grpc); socket.valid()) {
      grpc_server_.AddUnixConnection(std::move(socket));
    }
    if (Fd socket = accept(2, local_acceptor_, listeners_.local); socket.valid()) {
      StartNewSession(std::move(socket));
    }
    if (Fd socket = accept(3, tcp_acceptor_, listeners_.tcp); socket.valid()) {
      grpc_server_.AddTcpConnection(listeners_.tcp, std::move(socket));
    }
    if (poll_fds[4].revents != 0) ReceiveListeners();
  }
}

void AcceptLoop::ReceiveListeners() {
  v1::KeeperPacket packet;
  absl::StatusOr<std::vector<Fd>> fds = ReceivePacket(listeners_.updates, packet);
  if (fds.ok() && fds->size() == 2) {
    listeners_.grpc = std::move((*fds)[0]);
    listeners_.local = std::move((*fds)[1]);
  } else if (absl::IsUnavailable(fds.status())) {
    listeners_.updates = Fd();
  } else {
    // Aborting is safe, because the keeper also passes the new listeners to the next server.
    DieIfFailed("receiving the repaired listeners from the keeper", fds.status());
  }
}

void AcceptLoop::StartRecoveredSessions() {
  while (!pending_connections_.empty() && StartSession(pending_connections_.back()).ok()) {
    pending_connections_.pop_back();
  }
}

void AcceptLoop::StartNewSession(Fd socket) {
  const auto connection = std::make_shared<LocalConnection>(LocalConnection{std::move(socket)});
  if (const ThreadReservation reservation(GrpcServer::kReservedThreadCount);
      reservation.is_complete() && StartSession(connection).ok()) {
    return;
  }
  grpc_server_.UpdateThreadQuota();
  if (absl::Now() - last_warning_time_ < absl::Seconds(10)) return;
  last_warning_time_ = absl::Now();
  LogWarning("the server has reached its limit of threads; rejecting new clients");
}

absl::Status AcceptLoop::StartSession(const std::shared_ptr<LocalConnection>& connection) {
  const auto serve = [connection, this] {
    ServeLocalSession(std::move(*connection), backend_.pools, backend_.clients);
  };
  KVKEEP_ASSIGN_OR_RETURN(std::thread thread, StartThread(serve));
  thread.detach();
  return absl::OkStatus();
}

}  // namespace kvkeep
