#include "server/config/settings.h"

#include "tests/support/status_testing.h"

namespace kvkeep {
namespace {

TEST(SettingsTest, DefaultsDisableTcpAndBindMetricsToLoopback) {
  ASSERT_OK_AND_ASSIGN(const ServerOptions options, ResolveSettings({}, {}));
  EXPECT_EQ(options.listen.address, "");
  EXPECT_EQ(options.metrics_address, "127.0.0.1:9477");
  EXPECT_EQ(options.peers.transport, PeerTransport::kGrpc);
}

TEST(SettingsTest, FlagReplacesAllFileValuesOfItsKey) {
  const SettingValues flag_values = {{"peer", {"a=127.0.0.1:1, b=127.0.0.1:2"}}};
  const SettingValues file_values = {{"peer", {"c=127.0.0.1:3"}}, {"metrics_address", {"off"}}};
  ASSERT_OK_AND_ASSIGN(const ServerOptions options, ResolveSettings(flag_values, file_values));
  EXPECT_THAT(options.peers.peers, testing::ElementsAre("a=127.0.0.1:1", "b=127.0.0.1:2"));
  EXPECT_EQ(options.metrics_address, "");
}

TEST(SettingsTest, ErrorNamesFlagAndValue) {
  EXPECT_TRUE(HasError(ResolveSettings({{"peer_transport", {"udp"}}}, {}),
                       absl::StatusCode::kInvalidArgument, "--peer-transport: \"udp\""));
}

TEST(SettingsTest, CredentialsNeedExplicitListenSetting) {
  const SettingValues file_values = {{"credentials", {"credentials.txt"}}};
  EXPECT_TRUE(HasError(ResolveSettings({}, file_values), absl::StatusCode::kInvalidArgument,
                       "specify --listen too"));
  EXPECT_OK(ResolveSettings({{"listen", {"off"}}}, file_values));
}

}  // namespace
}  // namespace kvkeep
