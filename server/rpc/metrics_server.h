// The HTTP server for /metrics. It has one thread and serves one request for each connection.
// Debian's build of prometheus-cpp's server lacks IPv6 and ignores the descriptor reserve.
#pragma once

#include <functional>
#include <list>
#include <string>

#include "absl/status/status.h"
#include "absl/time/time.h"
#include "server/rpc/acceptor.h"

namespace kvkeep {

class MetricsServer {
 public:
  // `address` is HOST:PORT. Port 0 selects a free port.
  explicit MetricsServer(std::string address) : address_(std::move(address)) {}

  absl::Status BindListener();
  // Starts a thread that runs until the process exits, so the server must never be destroyed. If
  // Listen has failed, the thread retries it every second.
  absl::Status StartServing(std::function<std::string()> render_page);

  // Returns HOST:PORT, with the bound port after a successful BindListener. REQUIRES: StartServing
  // has not been called.
  const std::string& address() const { return address_; }

 private:
  struct Connection {
    Fd socket;
    absl::Time deadline;
    std::string request;
    std::string unsent_response;
  };

  void RunAcceptLoop();
  void ServeReadyConnections();
  // Reads the request or writes the response. Returns false if the connection should be closed.
  bool ServeConnection(Connection& connection) const;
  std::string BuildResponse(const std::string& request) const;

  std::string address_;
  Fd listener_;
  Acceptor acceptor_{"the metrics listener", 64, Acceptor::Policy::kUseAdministrationReserve};
  std::function<std::string()> render_page_;
  std::list<Connection> connections_;  // The oldest connection is first.
};

}  // namespace kvkeep
