// A server that crashes at any write point, including those of a recovery, gives the same responses
// as a server that never crashes.
#include <cstdlib>

#include "absl/strings/match.h"
#include "absl/strings/str_join.h"
#include "tests/simulation/scenario.h"
#include "tests/support/status_testing.h"

namespace kvkeep {
namespace {

using testing::Contains;
using testing::HasSubstr;

class CrashSweep {
 public:
  CrashSweep(uint32_t seed, SimulatedDaemon::Options options)
      : seed_(seed), options_(std::move(options)) {}

  // Crashes at every `stride`th write point. For each, it also crashes a second time at every
  // `recovery_stride`th write point of the recovery.
  void SweepCrashPoints(int stride, int recovery_stride) {
    int run_count = 0;
    int point = 0;
    for (; !testing::Test::HasFailure(); point += stride) {
      const int recovery_point_count = CheckScenario({point});
      if (recovery_point_count < 0) break;
      ++run_count;
      for (int i = point % recovery_stride; i < recovery_point_count;
           i += recovery_stride, ++run_count) {
        CheckScenario({point, point + 1 + i});
      }
    }
    if (testing::Test::HasFailure()) return;
    EXPECT_GT(point, 300);
    std::cout << "seed " << seed_ << ": " << point << " write points, " << run_count << " runs\n";
  }

  // Returns the transcript of a run without crashes.
  const std::vector<std::string>& GetExpectedLines(int aborted_operation) {
    if (!expected_lines_.contains(aborted_operation)) {
      SimulatedDaemon daemon(options_);
      expected_lines_[aborted_operation] = RunScenario(daemon, seed_, aborted_operation).lines;
    }
    return expected_lines_[aborted_operation];
  }

 private:
  // Runs the scenario with crashes at `crash_points`, and compares its transcript. Returns the
  // number of write points in the first recovery, or -1 if the run ended before any crash.
  int CheckScenario(const std::vector<int>& crash_points) {
    SCOPED_TRACE(testing::Message() << "seed " << seed_ << ", crashes at write points "
                                    << testing::PrintToString(crash_points));
    Transcript actual;
    int recovery_point_count = -1;
    {
      SimulatedDaemon daemon(options_);
      for (const int point : crash_points) daemon.ScheduleCrash(point);
      actual = RunScenario(daemon, seed_);
      if (daemon.crash_count() > 0) recovery_point_count = daemon.first_recovery_point_count();
    }
    const auto [actual_line, expected_line] =
        std::ranges::mismatch(actual.lines, GetExpectedLines(actual.aborted_operation));
    EXPECT_EQ(
        actual_line == actual.lines.end() ? "" : *actual_line,
        expected_line == GetExpectedLines(actual.aborted_operation).end() ? "" : *expected_line);
    return recovery_point_count;
  }

  uint32_t seed_;
  SimulatedDaemon::Options options_;
  std::map<int, std::vector<std::string>> expected_lines_;
};

// With KVKEEP_SIM_SEEDS=N, this test runs N seeds and crashes at every point of every recovery.
TEST(CrashTest, CrashAtAnyWritePointChangesNoResponse) {
  const char* const seed_count = std::getenv("KVKEEP_SIM_SEEDS");
  for (int seed = 1; seed <= (seed_count == nullptr ? 2 : std::stoi(seed_count)); ++seed) {
    CrashSweep(seed, {}).SweepCrashPoints(/*stride=*/1,
                                          /*recovery_stride=*/seed_count == nullptr ? 7 : 1);
  }
}

TEST(CrashTest, CrashDuringBackgroundCompactionChangesNoResponse) {
  CrashSweep(3, {.compaction_policy = std::launch::async})
      .SweepCrashPoints(/*stride=*/23, /*recovery_stride=*/7);
}

TEST(CrashTest, ScenariosCoverEveryKindOfEvent) {
  std::vector<std::string> lines = CrashSweep(1, {}).GetExpectedLines(0);
  const std::vector<std::string> second_seed_lines = CrashSweep(2, {}).GetExpectedLines(0);
  lines.append_range(second_seed_lines);
  const std::string joined_lines = absl::StrJoin(lines, "\n");
  std::vector<std::string> missing;
  for (const char* const text :
       {" plan: ", "cancelled plan", "cached_tokens", "shortfall_pages", "reported a failure",
        "detached before", "launch: OK", "write: OK", "read: ", "resent: "}) {
    if (!absl::StrContains(joined_lines, text)) missing.emplace_back(text);
  }
  EXPECT_THAT(missing, testing::IsEmpty()) << joined_lines;
}

v1::ScheduleRequest MakeAdmitRequest(uint64_t number, std::initializer_list<uint64_t> sequences) {
  v1::ScheduleRequest request;
  request.set_client(1);
  request.set_number(number);
  for (const uint64_t sequence : sequences) {
    v1::AdmitOrder& admit = *request.add_orders()->mutable_admit();
    admit.set_sequence(sequence);
    admit.mutable_prompt()->set_scope("s");
  }
  return request;
}

TEST(CrashTest, RequestThatCrashesThreeServersIsRejected) {
  constexpr int kPointsPerRecord = 2;
  SimulatedDaemon daemon({.segment_bytes = 1 << 20});
  daemon.CreatePool(1);
  const v1::ScheduleRequest request = MakeAdmitRequest(1, {1, 2});
  // Each crash is in the second operation. It follows the begin_request record and, in the first
  // attempt, the record of the first operation.
  for (const int record_count : {2, 1, 1}) {
    daemon.ScheduleCrash(daemon.write_point_count() + record_count * kPointsPerRecord);
    v1::ScheduleResponse lost_response;
    ASSERT_FALSE(daemon.TryCall(
        [&] { daemon.GetPool().operations().ExecuteRequest(request, lost_response); }));
  }
  const v1::ScheduleResponse response = daemon.SendRequest(request);
  EXPECT_EQ(response.results_size(), 1);
  EXPECT_THAT(response.refusal().message(),
              HasSubstr("crashed 3 times while executing operation 1"));
  EXPECT_EQ(daemon.SendRequest(request).SerializeAsString(), response.SerializeAsString());
  EXPECT_FALSE(daemon.SendRequest(MakeAdmitRequest(2, {3})).has_refusal());
  EXPECT_EQ(daemon.GetPool().GetStatus().stats().sequences(), 2);
}

// Crashes `crash_count` consecutive recoveries. Returns true if the pool survives.
bool SimulateRecoveryCrashes(int crash_count, bool counts_crashes) {
  SimulatedDaemon daemon({.counts_crashes = counts_crashes});
  daemon.CreatePool(1);
  const uint64_t worker = daemon.AttachWorker(ClientId{1}, 0, v1::LAUNCH_WORKER);
  // The first write of a recovery stores the marker that it has begun.
  daemon.before_recovery = [&] {
    if (daemon.crash_count() < crash_count) daemon.ScheduleCrash(daemon.write_point_count() + 1);
  };
  daemon.RestartServer(/*is_upgrade=*/false);
  EXPECT_EQ(daemon.crash_count(), crash_count);
  const bool is_dropped = daemon.pools().ListPools().empty();
  EXPECT_EQ(daemon.GetRing(worker)->closed, is_dropped);
  EXPECT_EQ(daemon.store().CopyEntries().empty(), is_dropped);
  return !is_dropped;
}

TEST(CrashTest, PoolThatCrashesThreeRecoveriesIsDropped) {
  EXPECT_TRUE(SimulateRecoveryCrashes(2, /*counts_crashes=*/true));
  EXPECT_FALSE(SimulateRecoveryCrashes(3, /*counts_crashes=*/true));
  EXPECT_THAT(SimulatedDaemon::GetWarnings(), Contains(HasSubstr("3 consecutive servers crashed")));
}

TEST(CrashTest, KillsDuringRecoveryDoNotDropThePool) {
  EXPECT_TRUE(SimulateRecoveryCrashes(10, /*counts_crashes=*/false));
}

TEST(CrashTest, JournalDestroyedDuringCompactionLosesNoRecord) {
  MemoryStore store({});
  Journal::Options options = {&store, "pool", {}, 1 << 20, std::launch::deferred};
  options.pool_state.cache = {.capacity_pages = 4, .page_tokens = 16, .max_tokens = 1 << 20};
  {
    // This record far exceeds a segment's typical size, so a compaction would free its memory. It
    // does not enlarge the snapshot, which would raise the typical size.
    v1::Record record;
    record.mutable_result()->mutable_step()->mutable_counts()->Resize(1 << 20, 7);
    PoolState state(options.pool_state);
    ASSERT_OK_AND_ASSIGN(const std::unique_ptr<Journal> journal, Journal::Create(options));
    ASSERT_OK(state.ReplayRecord(record));
    journal->AppendRecord(record, state);
  }
  StoreEntries entries = store.CopyEntries();
  std::unique_ptr<PoolState> state;
  EXPECT_OK(Journal::RecoverFromKeeper(options, entries, state));
}

}  // namespace
}  // namespace kvkeep
