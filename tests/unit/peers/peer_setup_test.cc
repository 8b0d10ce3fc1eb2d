// Tests the steps that precede a transfer: option validation, the handshake and lane registration.
#include <gmock/gmock.h>

#include "server/peers/lane_registry.h"
#include "server/peers/peer_network.h"
#include "server/peers/transfer_protocol.h"
#include "tests/support/status_testing.h"

namespace kvkeep {
namespace {

using testing::HasSubstr;

PeerOptions MakePeerOptions(std::vector<std::string> peers = {}) {
  PeerOptions options = {.peers = std::move(peers), .timeout_seconds = 5, .lane_count = 2};
  options.access.token_file = "unread-token-file";
  return options;
}

std::string GetCreationError(const PeerOptions& options) {
  return std::string(PeerNetwork::Create(options, {}).status().message());
}

TEST(PeerNetworkTest, ListsAndFindsConfiguredPeers) {
  ASSERT_OK_AND_ASSIGN(
      const auto network,
      PeerNetwork::Create(MakePeerOptions({"b=127.0.0.1:2", "a=127.0.0.1:1"}), {}));
  EXPECT_THAT(network->ListPeerHealth(),
              testing::ElementsAre(testing::Field(&PeerHealth::name, "a"),
                                   testing::Field(&PeerHealth::name, "b")));
  EXPECT_EQ(network->FindPeer("b").value()->address(), "127.0.0.1:2");
  EXPECT_TRUE(absl::IsNotFound(network->FindPeer("c").status()));
}

TEST(PeerNetworkTest, RejectsInvalidOptions) {
  EXPECT_THAT(GetCreationError(MakePeerOptions({"a"})), HasSubstr("NAME=HOST:PORT"));
  EXPECT_THAT(GetCreationError(MakePeerOptions({"a=127.0.0.1:1", "a=127.0.0.1:2"})),
              HasSubstr("an earlier peer has the name a"));
  PeerOptions options = MakePeerOptions();
  options.lane_count = 0;
  EXPECT_THAT(GetCreationError(options), HasSubstr("--peer-lanes"));
  options = MakePeerOptions();
  options.transport = PeerTransport::kUcx;
  EXPECT_THAT(GetCreationError(options), HasSubstr("needs --peer-interface"));
  options.interface = "all";
  EXPECT_THAT(GetCreationError(options), HasSubstr("must name each device"));
}

TEST(HandshakeTest, RequiresEqualVersionAndTransport) {
  const v1::PeerHello sender = CreateHello(MakePeerOptions());
  v1::PeerHello receiver = sender;
  receiver.set_timeout_seconds(1);
  EXPECT_OK(CheckHellosMatch(sender, receiver));
  receiver.set_transport(v1::PEER_TRANSPORT_UCX);
  EXPECT_THAT(CheckHellosMatch(sender, receiver).ToString(), HasSubstr("--peer-transport"));
  receiver.set_version(sender.version() + 1);
  EXPECT_THAT(CheckHellosMatch(sender, receiver).ToString(), HasSubstr("protocol version"));
}

TEST(LaneRegistryTest, LaneIsClaimedOnceAndOnlyByItsCredential) {
  LaneRegistry registry;
  const auto stream = std::make_shared<TimedStream>();
  const uint64_t lane_id = registry.RegisterLane("owner", stream);
  EXPECT_TRUE(absl::IsNotFound(registry.ClaimLane("other", lane_id).status()));
  EXPECT_EQ(registry.ClaimLane("owner", lane_id).value(), stream);
  EXPECT_TRUE(absl::IsNotFound(registry.ClaimLane("owner", lane_id).status()));
}

TEST(LaneRegistryTest, LaneExpiresWithItsStream) {
  LaneRegistry registry;
  const uint64_t lane_id = registry.RegisterLane("owner", std::make_shared<TimedStream>());
  EXPECT_TRUE(absl::IsNotFound(registry.ClaimLane("owner", lane_id).status()));
}

}  // namespace
}  // namespace kvkeep
