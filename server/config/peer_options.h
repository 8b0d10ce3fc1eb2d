// The settings for page transfers between daemons.
#pragma once

#include <string>
#include <vector>

#include "proto/cpp/tcp_dialer.h"

namespace kvkeep {

enum class PeerTransport { kGrpc, kUcx };

// PeerNetwork::Create validates the values.
struct PeerOptions {
  PeerTransport transport = PeerTransport::kGrpc;
  // The comma-separated UCX devices that transfers may use. Ignored with gRPC.
  std::string interface;
  // The daemons from which this daemon may fetch pages, each as NAME=HOST:PORT.
  std::vector<std::string> peers;
  DialOptions access;  // The credentials and the CA for connecting to peers.
  double timeout_seconds = 0;
  int lane_count = 0;  // The number of connections, and of threads, for one transfer.
};

}  // namespace kvkeep
