// Tests steps that are delayed, rejected, aborted or failed.
#include <algorithm>
#include <array>

#include "server/cache/base/limits.h"
#include "tests/unit/cache/test_helpers.h"

namespace kvkeep {
namespace {

using ::testing::ElementsAre;
using ::testing::IsEmpty;
using enum Simulation::WorkerOutcome;

TEST(StepTest, ReusedPageIsZeroedAfterItsNewRows) {
  Simulation sim(MakeSmallPoolOptions(1));
  ASSERT_OK(sim.AdmitSequence(1, MakePromptSpec(16)));
  RunStep(sim, *sim.PlanStep({{1, 16}}), kFail);
  ASSERT_OK(sim.ReleaseSequence(1));
  PrefillSequence(sim, 2, MakePromptSpec(3));
  EXPECT_THAT(sim.plan().zeroes, ElementsAre(1, 3));
}

TEST(StepTest, DecodePlanContainsOnlyTableChanges) {
  Simulation sim(MakeSmallPoolOptions(4));
  PrefillSequence(sim, 1, MakePromptSpec(31));
  EXPECT_THAT(sim.plan().groups[0].table_edits, ElementsAre(0, 0, 0, 0, 2, 1, 2));
  ASSERT_OK(sim.RunForwardPass({{1}}));
  EXPECT_THAT(sim.plan().groups[0].table_edits, IsEmpty());
  EXPECT_THAT(sim.plan().groups[0].slots, ElementsAre(2 * 16 + 15));
  EXPECT_THAT(sim.plan().zeroes, IsEmpty());
  ASSERT_OK(sim.RunForwardPass({{1}}));
  EXPECT_THAT(sim.plan().groups[0].table_edits, ElementsAre(0, 0, 0, 2, 1, 3));
}

TEST(StepTest, NestedForksKeepTheirRowsInAnyReleaseOrder) {
  std::array<uint64_t, 3> order = {1, 2, 3};
  do {
    Simulation sim(MakeSmallPoolOptions(5));
    PrefillSequence(sim, 1, MakePromptSpec(20));
    ASSERT_OK(sim.ForkSequence(1, 2, std::nullopt));
    ASSERT_OK(sim.ForkSequence(2, 3, std::nullopt));
    EXPECT_EQ(sim.GetPageCounts().held, 2);
    ASSERT_OK(sim.RunForwardPass({{1}, {2}, {3}}));
    EXPECT_THAT(sim.plan().copies, ElementsAre(2, 3, 4, 2, 4, 4, 2, 5, 4));
    for (const uint64_t id : order) {
      ASSERT_OK(sim.ReleaseSequence(id));
      for (const auto& [remaining_id, reference] : sim.sequences()) {
        EXPECT_EQ(sim.CheckContents(remaining_id), 21);
      }
    }
    EXPECT_EQ(sim.GetPageCounts().held, 0);
  } while (std::ranges::next_permutation(order).found);
}

TEST(StepTest, FailurePropagatesToALaterFinishedStep) {
  Simulation sim(MakeSmallPoolOptions(4));
  ASSERT_OK(sim.AdmitSequence(1, MakePromptSpec(33)));
  const StepId first = *sim.PlanStep({{1, 16}});
  const StepId second = *sim.PlanStep({{1, 16}});
  ASSERT_OK(sim.CommitStep(first));
  ASSERT_OK(sim.CommitStep(second));
  ASSERT_OK(sim.ForkSequence(1, 2, std::nullopt));
  sim.RunNextPlan(0, kFail);
  RunStep(sim, second);
  sim.ReportStep(first);
  EXPECT_EQ(sim.GetPageCounts().free, 4);
  EXPECT_EQ(CountCachedTokens(sim, MakePromptSpec(33)), 0);
  EXPECT_TRUE(GetSequenceState(sim, 2).failed);
  EXPECT_TRUE(HasError(sim.CommitStep(second), Code::kAborted, "step 1 failed: injected failure"));
  EXPECT_TRUE(
      HasError(sim.PlanStep({{1}}), Code::kFailedPrecondition, "truncate the sequence to 0"));
  ASSERT_OK(sim.TruncateSequence(1, 0));
  EXPECT_OK(sim.RunForwardPass({{1}}));
}

TEST(StepTest, OutOfPagesErrorChangesNothing) {
  Simulation sim(MakeSmallPoolOptions(5));
  for (const uint64_t id : {1, 2, 3}) PrefillSequence(sim, id, MakePromptSpec(16, 100 * id));
  const absl::Status status = sim.PlanStep({{1}, {2}, {3}}).status();
  EXPECT_TRUE(HasError(status, Code::kResourceExhausted, "need 3, 2 are available"));
  EXPECT_EQ(GetPageShortfall(status), 1);
  for (const uint64_t id : {1, 2, 3}) EXPECT_EQ(GetSequenceState(sim, id).reserved, 16);
  EXPECT_OK(sim.RunForwardPass({{1}, {2}}));
}

TEST(StepTest, InvalidLastSequenceRejectsTheWholeBatch) {
  Simulation sim(MakeSmallPoolOptions(5));
  PrefillSequence(sim, 1, MakePromptSpec(16));
  PrefillSequence(sim, 2, MakePromptSpec(3));
  EXPECT_TRUE(HasError(sim.PlanStep({{1}, {7}}), Code::kNotFound, "no sequence 7"));
  EXPECT_TRUE(HasError(sim.PlanStep({{1}, {2, 0}}), Code::kInvalidArgument,
                       "sequence 2: the token count is 0"));
  EXPECT_TRUE(HasError(sim.PlanStep({{1}, {1}}), Code::kInvalidArgument, "twice"));
  EXPECT_EQ(GetSequenceState(sim, 1).reserved, 16);
}

TEST(StepTest, ForkAndPopSucceedInAFullPool) {
  Simulation sim(MakeSmallPoolOptions(2));
  PrefillSequence(sim, 1, MakePromptSpec(32));
  ASSERT_OK(sim.ForkSequence(1, 2, 20));
  ASSERT_OK(sim.PopTokens(2, 9));
  EXPECT_EQ(GetPageShortfall(sim.PlanStep({{2}}).status()), 1);
  EXPECT_EQ(sim.CheckContents(2), 11);
}

TEST(StepTest, CopyOfAnAbortedStepIsPlannedAgain) {
  Simulation sim(MakeSmallPoolOptions(4));
  PrefillSequence(sim, 1, MakePromptSpec(20));
  ASSERT_OK(sim.ForkSequence(1, 2, std::nullopt));
  const StepId step = *sim.PlanStep({{2}});
  EXPECT_EQ(sim.CheckContents(2), 20);
  ASSERT_OK(sim.AbortStep(step));
  EXPECT_EQ(sim.GetPageCounts().quarantined, 1);
  RunStep(sim, step, kSkipIfCancelled);
  EXPECT_EQ(sim.GetPageCounts().quarantined, 0);
  ASSERT_OK(sim.RunForwardPass({{2}}));
  EXPECT_THAT(sim.plan().copies, ElementsAre(2, 3, 4));
}

TEST(StepTest, RemovedClientPagesAreQuarantinedUntilItsStepsFinish) {
  Simulation sim(MakeSmallPoolOptions(4));
  PrefillSequence(sim, 1, MakePromptSpec(20));
  const StepId step = *sim.PlanStep({{1, 20}});
  sim.RemoveClient(ClientId{0});
  EXPECT_EQ(sim.GetPageCounts().quarantined, 3);
  ASSERT_OK(sim.AdmitSequence(101, MakePromptSpec(32, 900)));
  EXPECT_EQ(GetPageShortfall(sim.PlanStep({{101, 32}}, 1).status()), 1);
  RunStep(sim, step);
  EXPECT_EQ(sim.GetPageCounts().free, 3);
  EXPECT_EQ(CountCachedTokens(sim, MakePromptSpec(20)), 16);
}

TEST(StepTest, ReleaseBetweenCommitAndFinishStillIndexes) {
  Simulation sim(MakeSmallPoolOptions(4));
  ASSERT_OK(sim.AdmitSequence(1, MakePromptSpec(33)));
  const StepId step = *sim.PlanStep({{1, 33}});
  ASSERT_OK(sim.CommitStep(step));
  ASSERT_OK(sim.ReleaseSequence(1));
  EXPECT_EQ(sim.GetPageCounts().held, 3);
  EXPECT_EQ(CountCachedTokens(sim, MakePromptSpec(33)), 0);
  RunStep(sim, step);
  EXPECT_EQ(CountCachedTokens(sim, MakePromptSpec(33)), 32);
}

TEST(StepTest, CommitAfterReleaseSucceedsOnce) {
  Simulation sim(MakeSmallPoolOptions(4));
  ASSERT_OK(sim.AdmitSequence(1, MakePromptSpec(33)));
  const StepId step = *sim.PlanStep({{1, 33}});
  ASSERT_OK(sim.ReleaseSequence(1));
  RunStep(sim, step);
  EXPECT_OK(sim.CommitStep(step));
  EXPECT_TRUE(HasError(sim.CommitStep(step), Code::kFailedPrecondition, "committed already"));
  EXPECT_EQ(sim.GetPageCounts().free, 4);
}

TEST(StepTest, CommitsRequireStepOrderButNotBatchOrder) {
  Simulation sim(MakeSmallPoolOptions(8));
  for (const uint64_t id : {1, 2}) PrefillSequence(sim, id, MakePromptSpec(15, 100 * id));
  const StepId first = *sim.PlanStep({{1}, {2}});
  const StepId second = *sim.PlanStep({{2}});
  EXPECT_TRUE(HasError(sim.CommitStep(second), Code::kFailedPrecondition, "commit that first"));
  EXPECT_TRUE(
      HasError(sim.ForkSequence(1, 3, std::nullopt), Code::kFailedPrecondition, "length of 15"));
  EXPECT_TRUE(HasError(sim.PopTokens(1, 1), Code::kFailedPrecondition, "commit or abort"));

  // The commit lists the sequences in the opposite order of the batch.
  const std::vector<uint32_t> ids = {215, 115};
  const std::vector<uint64_t> sequence_ids = {2, 1};
  Cache& cache = sim.DetachCache();
  ASSERT_OK(cache.CommitStep(ClientId{0}, {.step = first, .ids = ids, .sequences = sequence_ids}));
  cache.FinishStep(first);
  EXPECT_EQ(CountCachedTokens(sim, MakePromptSpec(17, 100)), 16);
  EXPECT_EQ(CountCachedTokens(sim, MakePromptSpec(17, 200)), 16);
}

TEST(StepTest, UnfinishedStepBindsSequenceAndForksToItsWorkerGroup) {
  Simulation sim(MakeSmallPoolOptions(8));
  ASSERT_OK(sim.AdmitSequence(1, MakePromptSpec(20)));
  const StepId step = *sim.PlanStep({{1, 20}});
  ASSERT_OK(sim.CommitStep(step));
  ASSERT_OK(sim.ForkSequence(1, 2, 5));
  for (const uint64_t id : {1, 2}) {
    EXPECT_TRUE(
        HasError(sim.PlanStep({{id}}, 1), Code::kFailedPrecondition, "same workers as step 1"));
  }
  RunStep(sim, step);
  RunStep(sim, *sim.PlanStep({{1}}, 1), kSucceed, 1);
  EXPECT_THAT(sim.plan().groups[0].table_edits, ElementsAre(0, 0, 0, 0, 2, 1, 2));
  EXPECT_THAT(sim.plan().zeroes, ElementsAre(2, 5));
}

TEST(StepTest, ChunkedPrefillMixesWithDecodeAndLookahead) {
  Simulation sim(MakeSmallPoolOptions(8));
  PrefillSequence(sim, 1, MakePromptSpec(14));
  ASSERT_OK(sim.AdmitSequence(2, MakePromptSpec(40, 900)));
  const std::vector<BatchEntry> batch = {{.id = 1, .lookahead = 4},
                                         {.id = 2, .count = 32, .clip_to_prompt = true}};
  ASSERT_OK(sim.RunForwardPass(batch));
  EXPECT_THAT(sim.plan().lengths, ElementsAre(15, 32));
  EXPECT_THAT(sim.plan().zeroes, ElementsAre(2, 0));
  ASSERT_OK(sim.RunForwardPass(batch));
  EXPECT_THAT(sim.plan().query_lengths, ElementsAre(1, 8));
  EXPECT_TRUE(
      HasError(sim.PlanStep(batch), Code::kInvalidArgument, "all 40 prompt tokens are reserved"));
}

TEST(StepTest, ReadKeepsItsRowsAfterTruncationAndRelease) {
  Simulation sim(MakeSmallPoolOptions(2));
  PrefillSequence(sim, 1, MakePromptSpec(10));
  EXPECT_EQ(sim.BeginRead(1, 0, 2, 9), 7);
  ASSERT_OK(sim.TruncateSequence(1, 4));
  ASSERT_OK(sim.RunForwardPass({{1, 6}}));
  ASSERT_OK(sim.ReleaseSequence(1));
  EXPECT_EQ(sim.GetPageCounts().held, 1);
  sim.ReleasePageRefs();
  EXPECT_EQ(sim.GetPageCounts().held, 0);
}

}  // namespace
}  // namespace kvkeep
