#include "server/peers/transfer_protocol.h"

#include "kernels/base/status_macros.h"

namespace kvkeep {
namespace {

constexpr int32_t kPeerProtocolVersion = 2;

const char* GetTransportName(const v1::PeerHello& hello) {
  if (hello.transport() == v1::PEER_TRANSPORT_GRPC) return "grpc";
  return hello.transport() == v1::PEER_TRANSPORT_UCX ? "ucx" : "unknown";
}

}  // namespace

v1::PeerHello CreateHello(const PeerOptions& options) {
  v1::PeerHello hello;
  hello.set_version(kPeerProtocolVersion);
  hello.set_timeout_seconds(options.timeout_seconds);
  hello.set_transport(options.transport == PeerTransport::kUcx ? v1::PEER_TRANSPORT_UCX
                                                               : v1::PEER_TRANSPORT_GRPC);
  return hello;
}

absl::Status CheckHellosMatch(const v1::PeerHello& sender, const v1::PeerHello& receiver) {
  if (sender.version() != receiver.version()) {
    return FailedPrecondition(
        "the sender has peer protocol version %d and the receiver has version %d; upgrade the "
        "older daemon",
        sender.version(), receiver.version());
  }
  if (sender.transport() != receiver.transport()) {
    return FailedPrecondition(
        "the sender has --peer-transport %s and the receiver has %s; they must be equal",
        GetTransportName(sender), GetTransportName(receiver));
  }
  return absl::OkStatus();
}

v1::LoanRequest CreateTransferRequest(Pool& pool, const std::string& scope) {
  v1::LoanRequest request;
  request.set_pool(pool.info().name());
  request.set_identity(pool.pages().identity);
  SetScopeDropAge(pool, scope, request);
  return request;
}

}  // namespace kvkeep
