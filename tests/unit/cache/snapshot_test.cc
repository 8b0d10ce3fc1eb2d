// Tests corrupt and incompatible snapshots. Every Simulation also checks that valid snapshots
// restore the exact state.
#include <cstdlib>
#include <random>

#include "tests/unit/cache/test_helpers.h"

namespace kvkeep {
namespace {

constexpr ClientId kFirstClient{0};

// Returns a snapshot with cached pages, a pin, forks, a window, trees, pending steps and a read.
std::string MakeSnapshotWithPendingWork(const CacheOptions& options) {
  Simulation sim(options);
  PromptSpec spec = MakePromptSpec(9);
  spec.media = {{2, 3, "cat"}};
  PopulateCache(sim, MakePromptSpec(9, 900));
  sim.PinPrefix(MakePromptSpec(9, 900), 5);
  PrefillSequence(sim, 1, spec);
  PrefillSequence(sim, 2, MakePromptSpec(22, 500));
  sim.SetWindow(2, {8, 2}).IgnoreError();
  EXPECT_OK(sim.RunForwardPass({{1, 5, {-1, 0, 0, 1, 2}}}));
  EXPECT_OK(sim.AcceptTreePath(1, 4));
  EXPECT_OK(sim.ForkSequence(1, 3, std::nullopt));
  EXPECT_OK(sim.CommitStep(*sim.PlanStep({{1, 3}, {2, 2}})));
  EXPECT_OK(sim.ForkSequence(1, 4, 13));
  EXPECT_OK(sim.AbortStep(*sim.PlanStep({{4, 6}})));
  EXPECT_OK(sim.PlanStep({{1, 2, {-1, 0}}, {.id = 2, .lookahead = 5}}));
  EXPECT_GT(sim.BeginRead(3, 0, 0, 12), 0);
  std::string bytes;
  sim.cache().SaveSnapshot(bytes);
  return bytes;
}

CacheOptions MakeTinyPoolOptions(std::vector<GroupOptions> groups = {{}}) {
  return {.capacity_pages = 48, .page_tokens = 4, .max_tokens = 64, .groups = std::move(groups)};
}

// Makes random calls of each kind, and ignores their results.
void RunRandomCalls(Cache& cache, std::mt19937_64& random) {
  Plan plan;
  for (int32_t i = 0; i < 40; ++i) {
    const uint64_t sequence_number = 1 + random() % 5;
    const SequenceId id{sequence_number};
    const StepId step{1 + random() % 12};
    const auto argument = static_cast<int32_t>(random() % 20);
    switch (random() % 9) {
      case 0:
        cache.PlanStep(kFirstClient, {{sequence_number}, {argument}}, plan).IgnoreError();
        break;
      case 1:
        cache.CommitStep(kFirstClient, {step}).IgnoreError();
        break;
      case 2:
        if (argument < 5) cache.FailStep(step, absl::InternalError("injected failure"));
        cache.FinishStep(step);
        break;
      case 3:
        cache.ForkSequence(kFirstClient, id, SequenceId{5}, argument).IgnoreError();
        break;
      case 4:
        cache.TruncateSequence(kFirstClient, id, argument).IgnoreError();
        break;
      case 5:
        cache.AcceptTreePath(kFirstClient, id, argument % 2, {}).IgnoreError();
        break;
      case 6:
        cache.BeginRead(kFirstClient, id, 0, 0, std::nullopt).IgnoreError();
        break;
      case 7:
        cache.AbortStep(kFirstClient, step).IgnoreError();
        break;
      default:
        if (argument < 5) cache.ReleaseSequence(kFirstClient, id, false).IgnoreError();
    }
  }
  cache.RemoveClient(kFirstClient);
  cache.ExpirePins(absl::InfiniteFuture());
}

TEST(SnapshotTest, RejectsEveryTruncation) {
  const std::string bytes = MakeSnapshotWithPendingWork(MakeTinyPoolOptions());
  ASSERT_OK(Cache::LoadSnapshot(MakeTinyPoolOptions(), bytes));
  for (size_t size = 0; size < bytes.size(); size += size < 4000 ? 1 : 101) {
    ASSERT_TRUE(absl::IsDataLoss(
        Cache::LoadSnapshot(MakeTinyPoolOptions(), bytes.substr(0, size)).status()))
        << size;
  }
  EXPECT_TRUE(HasError(Cache::LoadSnapshot(MakeTinyPoolOptions(), bytes + "x"), Code::kDataLoss,
                       "follow its end"));
}

TEST(SnapshotTest, RejectsOtherVersionsAndOptions) {
  std::string bytes = MakeSnapshotWithPendingWork(MakeTinyPoolOptions());
  CacheOptions other_options = MakeTinyPoolOptions();
  other_options.identity = "fp8";
  EXPECT_TRUE(
      HasError(Cache::LoadSnapshot(other_options, bytes), Code::kDataLoss, "other options"));
  ++bytes[0];
  EXPECT_TRUE(HasError(Cache::LoadSnapshot(MakeTinyPoolOptions(), bytes), Code::kDataLoss,
                       "format version is 4"));
}

TEST(SnapshotTest, ChangingThePolicyPreservesPagesAndPriorities) {
  Simulation sim(MakeSmallPoolOptions(4));
  PopulateCache(sim, MakePromptSpec(32));
  sim.SetPriority(MakePromptSpec(32), 1);
  PopulateCache(sim, MakePromptSpec(32, 900));
  std::string bytes;
  sim.cache().SaveSnapshot(bytes);
  CacheOptions options = MakeSmallPoolOptions(4);
  options.eviction = EvictionKind::kLru;
  ASSERT_OK_AND_ASSIGN(Cache cache, Cache::LoadSnapshot(options, bytes));
  Plan plan;
  ASSERT_OK(cache.AdmitSequence(kFirstClient, SequenceId{1}, MakePrompt(sim, MakePromptSpec(0))));
  ASSERT_OK(cache.PlanStep(kFirstClient, {{1}, {16}}, plan));
  EXPECT_EQ(cache.MatchPrefix(MakePrompt(sim, MakePromptSpec(33))), 32);
  EXPECT_EQ(cache.MatchPrefix(MakePrompt(sim, MakePromptSpec(33, 900))), 16);
}

// KVKEEP_SNAPSHOT_TRIALS sets the number of corruptions for each pool.
TEST(SnapshotTest, CorruptSnapshotIsRejectedOrUsable) {
  const char* text = std::getenv("KVKEEP_SNAPSHOT_TRIALS");
  const int64_t trial_count = text == nullptr ? 5000 : std::strtoll(text, nullptr, 10);
  std::mt19937_64 random(1);  // NOLINT(bugprone-random-generator-seed)
  for (const CacheOptions& options :
       {MakeTinyPoolOptions(), MakeTinyPoolOptions({{GroupOptions::Kind::kSliding, 6}, {}})}) {
    const std::string valid_snapshot = MakeSnapshotWithPendingWork(options);
    int64_t rejected_count = 0;
    for (int64_t trial = 0; trial < trial_count; ++trial) {
      std::string bytes = valid_snapshot;
      // The first 3000 bytes contain the structure; most of the rest are the eviction policy's
      // counters.
      char& byte = bytes[random() % (trial % 8 == 0 ? bytes.size() : 3000)];
      byte = static_cast<char>(trial % 3 == 0 ? random() : byte + random() % 9 - 4);
      absl::StatusOr<Cache> cache = Cache::LoadSnapshot(options, bytes);
      rejected_count += !cache.ok();
      if (!cache.ok()) continue;
      RunRandomCalls(*cache, random);
      const PageCounts pages = cache->GetStats().pages;
      ASSERT_GE(std::min({pages.free, pages.held, pages.cached, pages.quarantined}), 0) << trial;
    }
    EXPECT_GT(rejected_count, trial_count / 4);
  }
}

}  // namespace
}  // namespace kvkeep
