// The daemon's peer state: its options, the peers that it fetches from, and its incoming sessions.
// Thread-safe.
#pragma once

#include <atomic>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "server/peers/lane_registry.h"
#include "server/peers/peer.h"
#include "server/pool/pool.h"

namespace kvkeep {

class PeerNetwork final : public PeerDirectory {
 public:
  // Validates the syntax of `options`, without reading files or connecting.
  static absl::StatusOr<std::unique_ptr<PeerNetwork>> Create(
      const PeerOptions& options, const TransferBytesCallback& record_received_bytes);
  // Validates `options` and reads the credential files, without opening a port.
  static absl::Status CheckOptions(const PeerOptions& options);

  const PeerOptions& options() const { return options_; }
  // Checks that the transport and the credential files are usable now, and logs the transport. Each
  // new connection reads the files again.
  absl::Status CheckPeerConfiguration() const;
  // Returns one entry for each peer, sorted by name.
  std::vector<PeerHealth> ListPeerHealth() const;
  absl::StatusOr<Peer*> FindPeer(const std::string& name) const;

  bool empty() const override { return peers_.empty(); }
  absl::Status CheckPeerName(const std::string& peer) const override {
    return FindPeer(peer).status();
  }
  std::unique_ptr<PageSource> RequestPrefix(Pool& pool, const std::string& peer,
                                            const v1::Prompt& prompt_proto, const Prompt& prompt,
                                            int32_t known_tokens, int32_t tokens,
                                            CancelCheck is_cancelled) override;

  // ServeTransfers and ServeLane use session_count() and lane_registry().
  std::atomic<int>& session_count() { return session_count_; }
  LaneRegistry& lane_registry() { return lane_registry_; }

 private:
  explicit PeerNetwork(PeerOptions options) : options_(std::move(options)) {}

  absl::Status CheckCredentialFiles() const;
  absl::Status AddPeer(const std::string& flag, const TransferBytesCallback& record_bytes);

  const PeerOptions options_;
  std::map<std::string, std::unique_ptr<Peer>> peers_;  // Immutable after Create.
  std::atomic<int> session_count_ = 0;
  LaneRegistry lane_registry_;
};

}  // namespace kvkeep
