#include "server/config/configuration.h"

#include <unistd.h>

#include <fstream>

#include "tests/simulation/memory_store.h"
#include "tests/support/status_testing.h"

namespace kvkeep {
namespace {

// Each test starts after a server has run successfully with the file "peer_lanes: 1".
class ConfigurationTest : public testing::Test {
 protected:
  void SetUp() override {
    WriteFile("peer_lanes: 1");
    SelectConfiguration(/*crashed=*/false).SaveLastKnownGoodConfig(store_);
  }
  ~ConfigurationTest() override { unlink(command_line_.config_file.c_str()); }

  void WriteFile(const std::string& text) const {
    std::ofstream(command_line_.config_file) << text;
  }

  // Returns the configuration that a new server would start with.
  Configuration SelectConfiguration(bool crashed) {
    StoreEntries entries = store_.CopyEntries();
    return Configuration::SelectConfiguration(command_line_, Configuration::LoadFile(command_line_),
                                              crashed, entries, store_)
        .value();
  }

  const CommandLine command_line_ = {.config_file = testing::TempDir() + "kvkeep-" +
                                                    std::to_string(getpid()) + ".yaml"};
  MemoryStore store_{StoreImage()};
};

TEST_F(ConfigurationTest, RequestedRestartUsesEditedFile) {
  WriteFile("peer_lanes: 2");
  const Configuration config = SelectConfiguration(/*crashed=*/false);
  EXPECT_EQ(config.options().peers.lane_count, 2);
  EXPECT_TRUE(config.has_fallback());
  EXPECT_THAT(config.problems(), testing::IsEmpty());
}

TEST_F(ConfigurationTest, CrashRecoveryIgnoresEditedFile) {
  WriteFile("peer_lanes: 2");
  const Configuration config = SelectConfiguration(/*crashed=*/true);
  EXPECT_EQ(config.options().peers.lane_count, 1);
  EXPECT_THAT(config.problems(), testing::ElementsAre(testing::HasSubstr("the file has changed")));
}

TEST_F(ConfigurationTest, InvalidFileFallsBackToLastGoodText) {
  WriteFile("peer_lanes: [");
  const Configuration config = SelectConfiguration(/*crashed=*/false);
  EXPECT_EQ(config.options().peers.lane_count, 1);
  EXPECT_THAT(config.problems(), testing::ElementsAre(testing::HasSubstr("invalid YAML")));
}

TEST_F(ConfigurationTest, FailedStartsAlternateBetweenFileAndLastGoodText) {
  WriteFile("peer_lanes: 2");
  EXPECT_EQ(SelectConfiguration(/*crashed=*/false).options().peers.lane_count, 2);
  EXPECT_EQ(SelectConfiguration(/*crashed=*/true).options().peers.lane_count, 1);
  EXPECT_EQ(SelectConfiguration(/*crashed=*/true).options().peers.lane_count, 2);
}

}  // namespace
}  // namespace kvkeep
