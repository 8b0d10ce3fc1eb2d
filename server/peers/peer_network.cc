#include "server/peers/peer_network.h"

#include <algorithm>

#include "absl/strings/match.h"
#include "absl/strings/str_split.h"
#include "kernels/base/quote.h"
#include "proto/cpp/tcp_access.h"
#include "server/base/log.h"
#include "server/peers/prefix_transfer.h"
#include "server/peers/ucx_link.h"

namespace kvkeep {
namespace {

constexpr double kMinTimeoutSeconds = 0.1;
constexpr double kMaxTimeoutSeconds = 600;
constexpr int kMaxLanes = 16;
constexpr size_t kMaxPeers = 1024;
constexpr size_t kMaxPeerNameBytes = 63;

absl::Status CheckUcxDevices(const std::string& devices) {
  if (devices.empty()) {
    return absl::InvalidArgumentError(
        "--peer-transport ucx needs --peer-interface, a network that only trusted hosts can reach: "
        "UCX neither encrypts nor authenticates");
  }
  for (const absl::string_view device : absl::StrSplit(devices, ',')) {
    if (device.empty() || absl::EqualsIgnoreCase(device, "all") || device[0] == '^') {
      return InvalidArgument(
          "--peer-interface must name each device, such as eth1 or mlx5_0:1; got %s",
          Quote(devices));
    }
  }
  return absl::OkStatus();
}

absl::Status CheckPeerFlags(const PeerOptions& options) {
  if (options.transport == PeerTransport::kUcx) {
    KVKEEP_RETURN_IF_ERROR(CheckUcxDevices(options.interface));
  }
  if (!(options.timeout_seconds >= kMinTimeoutSeconds &&
        options.timeout_seconds <= kMaxTimeoutSeconds)) {
    return InvalidArgument("--peer-timeout must be %g to %g seconds, not %g", kMinTimeoutSeconds,
                           kMaxTimeoutSeconds, options.timeout_seconds);
  }
  if (options.lane_count < 1 || options.lane_count > kMaxLanes) {
    return InvalidArgument("--peer-lanes must be 1 to %d, not %d", kMaxLanes, options.lane_count);
  }
  if (!options.peers.empty() && options.access.token_file.empty() && options.access.cert.empty()) {
    return absl::InvalidArgumentError(
        "--peer needs --peer-token-file, or --peer-cert and --peer-key");
  }
  if (options.peers.size() > kMaxPeers) {
    return InvalidArgument("--peer is given %d times; the limit is %d", options.peers.size(),
                           kMaxPeers);
  }
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<std::unique_ptr<PeerNetwork>> PeerNetwork::Create(
    const PeerOptions& options, const TransferBytesCallback& record_received_bytes) {
  KVKEEP_RETURN_IF_ERROR(CheckPeerFlags(options));
  std::unique_ptr<PeerNetwork> network(new PeerNetwork(options));
  for (const std::string& flag : options.peers) {
    KVKEEP_RETURN_IF_ERROR(AnnotateStatus(network->AddPeer(flag, record_received_bytes),
                                          "--peer " + EscapeText(flag)));
  }
  return network;
}

absl::Status PeerNetwork::CheckOptions(const PeerOptions& options) {
  KVKEEP_ASSIGN_OR_RETURN(const auto network, Create(options, {}));
  return network->CheckCredentialFiles();
}

absl::Status PeerNetwork::AddPeer(const std::string& flag,
                                  const TransferBytesCallback& record_bytes) {
  const auto [name, address] =
      std::pair<std::string, std::string>(absl::StrSplit(flag, absl::MaxSplits('=', 1)));
  if (address.empty() || !IsValidName(name, kMaxPeerNameBytes)) {
    return InvalidArgument(
        "expected NAME=HOST:PORT, where NAME has up to %d letters, digits, '.', '_' and '-'",
        kMaxPeerNameBytes);
  }
  KVKEEP_ASSIGN_OR_RETURN(const HostPort host_port, ParseHostPort(address));
  if (peers_.contains(name)) return InvalidArgument("an earlier peer has the name %s", name);
  peers_[name] = std::make_unique<Peer>(name, host_port.ToString(), options_, record_bytes);
  return absl::OkStatus();
}

absl::Status PeerNetwork::CheckCredentialFiles() const {
  if (peers_.empty()) return absl::OkStatus();
  const std::string& address = peers_.begin()->second->address();  // Peers share credential files.
  return AnnotateStatus(TcpDialer::Create(address, options_.access).status(), "for --peer");
}

absl::Status PeerNetwork::CheckPeerConfiguration() const {
  KVKEEP_RETURN_IF_ERROR(CheckCredentialFiles());
  if (options_.transport == PeerTransport::kGrpc) {
    if (!options_.interface.empty()) {
      LogInfo("peer transfers use gRPC; only --peer-transport ucx uses --peer-interface");
    }
    return absl::OkStatus();
  }
  KVKEEP_ASSIGN_OR_RETURN(const std::string version, LoadUcxLibrary());
  KVKEEP_RETURN_IF_ERROR(AnnotateStatus(
      CreateUcxLink(options_.interface, absl::ZeroDuration()).status(), "--peer-interface"));
  LogInfo("peers use UCX %s on %s, which is neither encrypted nor authenticated", version,
          EscapeText(options_.interface));
  return absl::OkStatus();
}

std::vector<PeerHealth> PeerNetwork::ListPeerHealth() const {
  std::vector<PeerHealth> health;
  health.reserve(peers_.size());
  for (const auto& [name, peer] : peers_) health.push_back(peer->GetHealth());
  return health;
}

absl::StatusOr<Peer*> PeerNetwork::FindPeer(const std::string& name) const {
  if (const auto found = peers_.find(name); found != peers_.end()) return found->second.get();
  if (peers_.empty()) {
    return FailedPrecondition(
        "cannot use peer %s: the daemon has no peers; configure peers with --peer", Quote(name));
  }
  return NotFound("the daemon has no peer named %s; configure peers with --peer", Quote(name));
}

std::unique_ptr<PageSource> PeerNetwork::RequestPrefix(Pool& pool, const std::string& peer,
                                                       const v1::Prompt& prompt_proto,
                                                       const Prompt& /*prompt*/,
                                                       int32_t known_tokens, int32_t tokens,
                                                       CancelCheck is_cancelled) {
  const absl::StatusOr<Peer*> sender = FindPeer(peer);
  return sender.ok() ? FetchPrefix(**sender, pool, prompt_proto, known_tokens, tokens, is_cancelled)
                     : nullptr;
}

}  // namespace kvkeep
