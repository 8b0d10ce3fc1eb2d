#include "server/config/config_file.h"

#include "tests/support/status_testing.h"

namespace kvkeep {
namespace {

using testing::ElementsAre;

absl::StatusOr<ConfigFile> ParseYaml(const std::string& text) {
  return ConfigFile::ParseDocument(text, "kvkeep.yaml", "/etc/kvkeep/kvkeep.yaml");
}

testing::AssertionResult IsYamlRejected(const std::string& text, const std::string& message) {
  return HasError(ParseYaml(text), absl::StatusCode::kInvalidArgument, message);
}

TEST(ConfigFileTest, ParsesSettingsAndResolvesRelativePaths) {
  ASSERT_OK_AND_ASSIGN(const ConfigFile file, ParseYaml(R"(
device: [cuda:0, cuda:1]
tls-cert: cert.pem
pools:
  llama: {config: models/llama, pages: 8}
)"));
  EXPECT_THAT(file.settings.at("device"), ElementsAre("cuda:0", "cuda:1"));
  EXPECT_THAT(file.settings.at("tls_cert"), ElementsAre("/etc/kvkeep/cert.pem"));
  ASSERT_EQ(file.pools.size(), 1);
  EXPECT_EQ(file.pools[0].name, "llama");
  EXPECT_EQ(file.pools[0].spec.config(), "/etc/kvkeep/models/llama");
  EXPECT_EQ(file.pools[0].spec.pages(), 8);
}

TEST(ConfigFileTest, OwnKeysOverrideMergedKeys) {
  ASSERT_OK_AND_ASSIGN(const ConfigFile file, ParseYaml(R"(
pools:
  first: &defaults {pages: 8, page_tokens: 32}
  second: {<<: *defaults, pages: 4}
)"));
  EXPECT_EQ(file.pools.at(1).spec.pages(), 4);
  EXPECT_EQ(file.pools.at(1).spec.page_tokens(), 32);
}

TEST(ConfigFileTest, ErrorsGiveFileAndLine) {
  EXPECT_TRUE(IsYamlRejected("device: cpu\ndevise: cpu", "kvkeep.yaml:2: unknown key"));
  EXPECT_TRUE(IsYamlRejected("listen: off\nlisten: off", "kvkeep.yaml:2: key listen appears"));
  EXPECT_TRUE(IsYamlRejected("peer_lanes: many", "kvkeep.yaml:1: peer_lanes"));
}

TEST(ConfigFileTest, RejectsInvalidDocumentsAndPools) {
  EXPECT_TRUE(IsYamlRejected("device: [cpu", "invalid YAML"));
  EXPECT_TRUE(IsYamlRejected("device: cpu\n---\ndevice: cpu", "expected one YAML document"));
  EXPECT_TRUE(IsYamlRejected("pools: {a/b: {pages: 1}}", "is not a pool name"));
  EXPECT_TRUE(IsYamlRejected("pools: {-a: {pages: 1}}", "is not a pool name"));
  EXPECT_TRUE(IsYamlRejected("pools: {a: {size: 101%}}", "at most 100%"));
  EXPECT_TRUE(IsYamlRejected("pools: {a: &a {<<: *a}}", "form a cycle"));
}

}  // namespace
}  // namespace kvkeep
