// The parts of the transfer protocol that the sender and the receiver share.
//
// A receiver opens a Lend stream, and both ends exchange a PeerHello. Each transfer then consists
// of a LoanRequest, the sender's LoanOffer, the receiver's LoanChoice, and the selected pages on
// the lanes. peer.proto calls a transfer a loan.
#pragma once

#include <string>
#include <vector>

#include "absl/time/time.h"
#include "kvkeep/v1/peer.pb.h"
#include "server/config/peer_options.h"
#include "server/peers/drop_filter.h"
#include "server/peers/page_stream.h"
#include "server/pool/pool.h"

namespace kvkeep {

// The time without a transfer after which either end closes a connection.
inline constexpr absl::Duration kIdleConnectionTimeout = absl::Minutes(1);

// The pages that a sender offers. They stay referenced until this object is destroyed, and their
// pool must outlive it.
struct OutgoingTransfer {
  std::vector<OutgoingPage> pages;
  std::string keys;  // The value of LoanOffer.keys.
  std::vector<PageRefGuard> page_refs;
};

// Returns this daemon's hello, without lane addresses.
v1::PeerHello CreateHello(const PeerOptions& options);

// Returns kFailedPrecondition if the protocol versions or the transports differ.
absl::Status CheckHellosMatch(const v1::PeerHello& sender, const v1::PeerHello& receiver);

// Returns a request with the fields that prefix and sequence transfers have in common.
v1::LoanRequest CreateTransferRequest(Pool& pool, const std::string& scope);

inline absl::string_view GetKeyBytes(const PageKey& key) {
  return {reinterpret_cast<const char*>(&key), sizeof(key)};
}

}  // namespace kvkeep
