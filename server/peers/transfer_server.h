// The sender's side of page transfers: it serves a Lend stream and its lanes.
#pragma once

#include <functional>
#include <memory>
#include <string>

#include "server/peers/peer_network.h"

namespace kvkeep {

inline constexpr int kMaxTransferSessions = 128;

// An incoming Lend call.
struct TransferCall {
  BlockingStream stream;
  std::string credential_name;
  // Returns the named `pool` if the caller is authorized to fetch `scope` from it.
  std::function<absl::StatusOr<std::shared_ptr<Pool>>(const std::string& pool,
                                                      const std::string& scope)>
      find_pool;
  TransferBytesCallback record_bytes;
};

// Serves transfers until the receiver disconnects or times out, or a pool shuts down during a
// transfer. Pages are referenced only during a transfer, and are released only after no lane can
// read them.
absl::Status ServeTransfers(PeerNetwork& network, const TransferCall& call);

// Performs the I/O of one gRPC lane of a ServeTransfers call, until that call returns.
absl::Status ServeLane(PeerNetwork& network, const std::string& credential_name,
                       const BlockingStream& stream);

}  // namespace kvkeep
