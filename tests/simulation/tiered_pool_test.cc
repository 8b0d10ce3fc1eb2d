// Tests pools with tiers, peers and an elastic size, under server crashes and keeper errors.
#include <unistd.h>

#include <filesystem>

#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"
#include "tests/simulation/test_prefixes.h"
#include "tests/support/status_testing.h"

namespace kvkeep {
namespace {

using testing::HasSubstr;

class TieredPoolTest : public testing::Test {
 protected:
  ~TieredPoolTest() override { std::filesystem::remove_all(directory_); }

  v1::PoolSpec MakeDiskTierSpec() const {
    v1::PoolSpec spec;
    spec.set_disk_dir(directory_);
    spec.set_disk_size("256KiB");
    return spec;
  }
  bool HasTierFiles() const { return !std::filesystem::is_empty(directory_); }

 private:
  const std::string directory_ = absl::StrCat(testing::TempDir(), "kvkeep-tier-", getpid());
};

v1::PoolSpec MakeElasticSpec() {
  v1::PoolSpec spec;
  spec.set_max_pages(64);
  return spec;
}

// After a crash, the new server's background thread completes the resize.
void WaitForResize(SimulatedDaemon& daemon) {
  const absl::Time deadline = absl::Now() + absl::Seconds(20);
  while (daemon.GetPool().GetStatus().resize().pending()) {
    ASSERT_LT(absl::Now(), deadline) << daemon.GetPool().GetStatus().ShortDebugString();
    absl::SleepFor(absl::Microseconds(100));
  }
}

void ResizePool(SimulatedDaemon& daemon, int32_t pages) {
  const int64_t initial_capacity = daemon.GetPool().GetStatus().stats().capacity();
  while (!daemon.TryCall([&] { EXPECT_OK(daemon.GetPool().resizer().RequestResize("", pages)); })) {
    WaitForResize(daemon);
    EXPECT_THAT(daemon.GetPool().GetStatus().stats().capacity(),
                testing::AnyOf(initial_capacity, pages));
  }
  WaitForResize(daemon);
  EXPECT_EQ(
      daemon.GetPool().GetStatus().stats().free() + daemon.GetPool().GetStatus().stats().cached(),
      pages);
}

// Creates, resizes, fills and deletes a pool. The tier never has to evict, so its writer thread
// changes nothing that a crash image depends on.
void RunPoolLifecycle(SimulatedDaemon& daemon) {
  v1::PoolSpec spec = MakeElasticSpec();
  spec.set_host_size("16KiB");
  daemon.CreatePool(/*shard_count=*/2, spec);
  const int64_t initial_bytes = daemon.GetPool().GetStatus().memory_bytes();
  ResizePool(daemon, 60);
  EXPECT_GT(daemon.GetPool().GetStatus().memory_bytes(), initial_bytes);
  for (const int prefix_number : {1, 2, 3, 4}) StorePrefix(daemon, prefix_number);
  ResizePool(daemon, 4);  // Evicts two prefixes, and relocates another.
  for (const int prefix_number : {4, 3, 2, 1}) {
    EXPECT_EQ(LoadPrefix(daemon, prefix_number), 2) << prefix_number;
  }
  for (const char* scope : {"s1", "s3"}) {
    SendTextRequest(daemon, 0, absl::StrCat("orders { drop_scope { scope: '", scope, "' } }"));
  }
  ResizePool(daemon, SimulatedDaemon::kPageCount);
  EXPECT_EQ(daemon.GetPool().GetStatus().memory_bytes(), initial_bytes);
  for (const int prefix_number : {1, 2, 3, 4}) {
    EXPECT_EQ(LoadPrefix(daemon, prefix_number), prefix_number % 2 == 0 ? 2 : 0) << prefix_number;
  }
  EXPECT_EQ(daemon.GetPool().GetStatus().stats().held(), 0);
  EXPECT_THAT(SimulatedDaemon::GetWarnings(), testing::IsEmpty());
  while (!daemon.pools().ListPools().empty()) {
    daemon.TryCall([&] { EXPECT_OK(daemon.pools().DeletePool(SimulatedDaemon::kPoolName, true)); });
  }
  EXPECT_THAT(daemon.store().CopyEntries(), testing::IsEmpty());
}

TEST_F(TieredPoolTest, CrashAtAnyWritePointPreservesPagesAndDrops) {
  int point = 0;
  for (bool crashed = true; crashed && !HasFailure(); ++point) {
    SCOPED_TRACE(testing::Message() << "a crash at write point " << point);
    SimulatedDaemon daemon({.segment_bytes = 1 << 20});
    daemon.ScheduleCrash(point);
    RunPoolLifecycle(daemon);
    crashed = daemon.crash_count() > 0;
  }
  EXPECT_GT(point, 100);
}

TEST_F(TieredPoolTest, GrowthThatKeeperRejectsChangesNothing) {
  SimulatedDaemon daemon({});
  daemon.CreatePool(/*shard_count=*/2, MakeElasticSpec());
  const std::string initial_status = daemon.GetPool().GetStatus().DebugString();
  daemon.store().RejectEntry("pool/7/shard/1");
  EXPECT_TRUE(HasError(daemon.GetPool().resizer().RequestResize("", 60),
                       absl::StatusCode::kResourceExhausted, "the keeper rejected the entry"));
  EXPECT_EQ(daemon.GetPool().GetStatus().DebugString(), initial_status);
  daemon.store().RejectEntry("");
  ResizePool(daemon, 60);
}

TEST_F(TieredPoolTest, NextServerRemovesFilesOfDeletedPool) {
  SimulatedDaemon daemon({});
  daemon.CreatePool(1, MakeDiskTierSpec());
  ASSERT_OK(daemon.GetPool().MarkDeleted(/*force=*/true));
  ASSERT_TRUE(HasTierFiles());
  daemon.RestartServer(/*is_upgrade=*/false);
  EXPECT_FALSE(HasTierFiles());
  EXPECT_THAT(daemon.store().CopyEntries(), testing::IsEmpty());
}

TEST_F(TieredPoolTest, DeletionThatKeeperRejectsChangesNothing) {
  SimulatedDaemon daemon({});
  daemon.CreatePool(1, MakeDiskTierSpec());
  daemon.store().RejectEntry("pool/7/deleted");
  EXPECT_TRUE(HasError(daemon.pools().DeletePool(SimulatedDaemon::kPoolName, /*force=*/true),
                       absl::StatusCode::kResourceExhausted, "was not deleted"));
  StorePrefix(daemon, 1);
  daemon.RestartServer(/*is_upgrade=*/false);
  EXPECT_EQ(LoadPrefix(daemon, 1), 2);
  EXPECT_TRUE(HasTierFiles());
}

TEST_F(TieredPoolTest, RequestNumberReusedForOtherOperationsIsRejected) {
  for (const bool is_upgrade : {false, true}) {
    SimulatedDaemon daemon({});
    daemon.CreatePool(1);
    const auto admit = [&](int sequence) {
      return SendTextRequest(
          daemon, 1,
          absl::StrCat("orders { admit { sequence: ", sequence, " ", FormatPrompt(1), "}}"));
    };
    const std::string response = admit(1);
    EXPECT_THAT(admit(2), HasSubstr("already been used for other operations"));
    daemon.RestartServer(is_upgrade);
    EXPECT_THAT(admit(2), HasSubstr("whole_message: true"));
    EXPECT_EQ(admit(1), response);
    EXPECT_EQ(daemon.GetPool().GetStatus().stats().sequences(), 1);
  }
}

TEST_F(TieredPoolTest, FailedCreationRemovesOnlyEmptyTierFiles) {
  for (const bool has_stored_pages : {false, true}) {
    if (has_stored_pages) {
      SimulatedDaemon earlier_daemon({});
      earlier_daemon.CreatePool(1, MakeDiskTierSpec());
      StorePrefix(earlier_daemon, 1);
    }
    SimulatedDaemon daemon({});
    daemon.store().RejectEntry("pool/7");
    EXPECT_FALSE(
        daemon.pools().CreatePool(SimulatedDaemon::MakePoolRequest(1, MakeDiskTierSpec())).ok());
    EXPECT_THAT(daemon.store().CopyEntries(), testing::IsEmpty());
    EXPECT_EQ(HasTierFiles(), has_stored_pages);
  }
}

// A peer that has every page. The scope "s1" is dropped locally while its response is in flight.
class DroppingPeerDirectory final : public PeerDirectory {
  class CompletePageSource final : public PageSource {
    bool ContainsKey(const PageKey& /*key*/) override { return true; }
    void LoadPages(absl::Span<PageLoad> pages) override {
      for (PageLoad& page : pages) page.is_loaded = true;
    }
  };

  bool empty() const override { return false; }
  absl::Status CheckPeerName(const std::string& /*peer_name*/) const override {
    return absl::OkStatus();
  }
  std::unique_ptr<PageSource> RequestPrefix(Pool& pool, const std::string& /*peer_name*/,
                                            const v1::Prompt& /*prompt_proto*/,
                                            const Prompt& /*prompt*/, int32_t /*local_token_count*/,
                                            int32_t /*token_count*/,
                                            CancelCheck /*is_cancelled*/) override {
    v1::Order drop;
    drop.mutable_drop_scope()->set_scope("s1");
    v1::Result result;
    EXPECT_OK(pool.operations().ExecuteOperation(ClientId{2}, drop, result));
    return std::make_unique<CompletePageSource>();
  }
};

TEST_F(TieredPoolTest, DropInvalidatesInFlightLoadFromPeer) {
  DroppingPeerDirectory peers;
  SimulatedDaemon daemon({.peers = &peers});
  daemon.CreatePool(1);
  for (const int prefix_number : {1, 2}) {
    SendTextRequest(daemon, 0,
                    absl::StrCat("orders { admit { peer: 'p' sequence: ", prefix_number, " ",
                                 FormatPrompt(prefix_number), "}}"));
    EXPECT_THAT(
        SendTextRequest(daemon, 0,
                        absl::StrCat("orders { match { ", FormatPrompt(prefix_number), " } }")),
        HasSubstr(prefix_number == 1 ? "tokens: 0" : "tokens: 8"));
  }
}

}  // namespace
}  // namespace kvkeep
