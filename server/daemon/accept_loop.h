// The thread that accepts the daemon's connections, and passes each to gRPC or to a local session.
#pragma once

#include <memory>
#include <thread>
#include <vector>

#include "server/keeper/watchdog.h"
#include "server/rpc/acceptor.h"
#include "server/rpc/grpc_server.h"

namespace kvkeep {

struct Listeners {
  Fd grpc;
  Fd local;
  Fd tcp;      // Invalid without --listen.
  Fd updates;  // See kListenerUpdatesEntry. Invalid under a keeper of release 0.2.
};

class AcceptLoop {
 public:
  // The AcceptLoop and its arguments must remain valid until the process exits. REQUIRES:
  // `grpc_server` has not started.
  AcceptLoop(const ServiceBackend& backend, GrpcServer& grpc_server, Watchdog& watchdog);

  // Starts the thread, which first restarts a session for each of `recovered_connections`.
  absl::Status StartLoop(Listeners listeners, std::vector<LocalConnection> recovered_connections);
  // Stops accepting and shuts down every gRPC connection, as the exit of the process would.
  void DisconnectClients();

 private:
  void RunLoop();
  // Replaces the Unix listeners with those that the keeper created when it repaired its directory.
  void ReceiveListeners();
  void StartRecoveredSessions();
  void StartNewSession(Fd socket);
  // Serves `connection` on a new thread. On error `connection` is unchanged.
  absl::Status StartSession(const std::shared_ptr<LocalConnection>& connection);

  const ServiceBackend& backend_;
  GrpcServer& grpc_server_;
  Watchdog& watchdog_;
  Acceptor grpc_acceptor_;
  Acceptor local_acceptor_;
  Acceptor tcp_acceptor_;
  Fd stop_event_;
  std::thread thread_;

  // While `thread_` runs, no other thread accesses the following fields.
  Listeners listeners_;
  std::vector<std::shared_ptr<LocalConnection>> pending_connections_;
  absl::Time last_warning_time_ = absl::InfinitePast();
};

}  // namespace kvkeep
