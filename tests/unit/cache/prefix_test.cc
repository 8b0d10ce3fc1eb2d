// Tests which prompts hit in the prefix index, and which must miss.
#include "server/cache/base/limits.h"
#include "tests/unit/cache/test_helpers.h"

namespace kvkeep {
namespace {

using Kind = GroupOptions::Kind;

TEST(PrefixTest, ScopesSeparateHits) {
  Simulation sim(MakeSmallPoolOptions(8));
  PopulateCache(sim, MakePromptSpec(33, 100, "A"));
  EXPECT_EQ(sim.AdmitSequence(1, MakePromptSpec(33, 100, "B"))->cached_tokens, 0);
  EXPECT_EQ(sim.AdmitSequence(2, MakePromptSpec(33, 100, "A"))->cached_tokens, 32);
  EXPECT_EQ(sim.cache().GetStats().queried_tokens, 99);
  EXPECT_EQ(sim.cache().GetStats().hit_tokens, 32);
}

TEST(PrefixTest, HitExcludesTheLastPromptToken) {
  Simulation sim(MakeSmallPoolOptions(8));
  PopulateCache(sim, MakePromptSpec(32));
  EXPECT_EQ(CountCachedTokens(sim, MakePromptSpec(32)), 16);
  EXPECT_EQ(CountCachedTokens(sim, MakePromptSpec(33)), 32);
}

TEST(PrefixTest, DifferentMediaDigestsShareOnlyThePrecedingText) {
  Simulation sim(MakeSmallPoolOptions(8));
  PromptSpec spec = MakePromptSpec(49);
  spec.media = {{16, 33, "digest-1"}};
  PopulateCache(sim, spec);
  EXPECT_EQ(CountCachedTokens(sim, spec), 48);
  spec.media[0].digest = "digest-2";
  EXPECT_EQ(CountCachedTokens(sim, spec), 16);
  EXPECT_EQ(CountCachedTokens(sim, MakePromptSpec(49)), 16);
}

TEST(PrefixTest, MediaInTheLastPromptPageAffectsItsKey) {
  Simulation sim(MakeSmallPoolOptions(8));
  PromptSpec spec = MakePromptSpec(20);
  spec.media = {{14, 4, "cat"}, {18, 2, "dog"}};
  PrefillSequence(sim, 1, spec);
  ASSERT_OK(sim.RunForwardPass({{1, 13}}));
  std::vector<uint32_t> tokens;
  for (const ReferenceRow& row : sim.sequences().at(1)->rows) tokens.push_back(row.token);
  spec.tokens = tokens;
  EXPECT_EQ(CountCachedTokens(sim, spec), 32);
  spec.media[1].digest = "fox";
  EXPECT_EQ(CountCachedTokens(sim, spec), 16);
}

TEST(PrefixTest, AbortedStepIsNotIndexed) {
  Simulation sim(MakeSmallPoolOptions(8));
  ASSERT_OK(sim.AdmitSequence(1, MakePromptSpec(48)));
  ASSERT_OK_AND_ASSIGN(const StepId step, sim.PlanStep({{1, 48}}));
  EXPECT_EQ(sim.AdmitSequence(2, MakePromptSpec(48))->cached_tokens, 0);
  ASSERT_OK(sim.AbortStep(step));
  RunStep(sim, step);
  EXPECT_EQ(sim.AdmitSequence(3, MakePromptSpec(48))->cached_tokens, 0);
}

TEST(PrefixTest, PagesAfterAnEvictedPageDoNotHit) {
  Simulation sim(MakeSmallPoolOptions(4));
  PopulateCache(sim, MakePromptSpec(49));
  EXPECT_EQ(sim.SetPriority(MakePromptSpec(16), -1), 16);
  PrefillSequence(sim, 1, MakePromptSpec(32, 900));
  EXPECT_EQ(sim.GetPageCounts().cached, 2);
  EXPECT_EQ(CountCachedTokens(sim, MakePromptSpec(49)), 0);
}

TEST(PrefixTest, KeyIncludesRopeModeWindowPositionsAndPoolIdentity) {
  Simulation sim(MakeSmallPoolOptions(8));
  PopulateCache(sim, MakePromptSpec(33));
  PromptSpec spec = MakePromptSpec(33);
  spec.rope_mode = RopeMode::kNone;
  EXPECT_EQ(CountCachedTokens(sim, spec), 0);
  spec = MakePromptSpec(33);
  spec.window = {64, 4};
  EXPECT_EQ(CountCachedTokens(sim, spec), 0);

  spec = MakePromptSpec(33);
  std::vector<int32_t> positions(33);
  std::ranges::iota(positions, 0);
  spec.positions = positions;
  EXPECT_EQ(CountCachedTokens(sim, spec), 32);
  ++positions[31];
  EXPECT_EQ(CountCachedTokens(sim, spec), 16);

  CacheOptions other_options = MakeSmallPoolOptions(8);
  other_options.identity = "fp8";
  EXPECT_EQ(sim.cache().MatchPrefix(*Prompt::Create(other_options, MakePromptSpec(33))), 0);
}

TEST(PrefixTest, RopeTableVariantIsFixedPerSequenceAndSeparatesHits) {
  CacheOptions options = MakeSmallPoolOptions(600);
  options.max_tokens = 131072;
  options.table_rows = {4096, 131072};
  Simulation sim(options);
  PromptSpec spec = MakePromptSpec(3900);
  EXPECT_TRUE(
      HasError(sim.AdmitSequence(1, spec), Code::kInvalidArgument, "max_tokens is required"));
  spec.max_tokens = 4400;
  PrefillSequence(sim, 1, spec);
  EXPECT_EQ(sim.plan().rope_rows[0], 4096);
  ASSERT_OK(sim.RunForwardPass({{1, 500}}));
  EXPECT_EQ(sim.plan().rope_rows.back(), 4096 + 4399);
  EXPECT_TRUE(
      HasError(sim.PlanStep({{1}}), Code::kOutOfRange, "4401 tokens, more than its max_tokens"));
  EXPECT_EQ(CountCachedTokens(sim, spec), 3888);
  spec.max_tokens = 4096;
  EXPECT_EQ(CountCachedTokens(sim, spec), 0);

  spec = MakePromptSpec(20);
  spec.max_tokens = 100;
  PrefillSequence(sim, 2, spec);
  EXPECT_EQ(sim.plan().rope_offsets[0], 0);
}

TEST(PrefixTest, RowsWithoutTokenIdsStopIndexing) {
  Simulation sim(MakeSmallPoolOptions(8));
  PrefillSequence(sim, 1, MakePromptSpec(20));
  ASSERT_OK(sim.RunForwardPass({{1}}, Simulation::CommitIds::kNone));
  ASSERT_OK(sim.RunForwardPass({{1, 40}}));
  ASSERT_OK(sim.ReleaseSequence(1));
  EXPECT_EQ(sim.GetPageCounts().cached, 1);
}

TEST(PrefixTest, DuplicatePagesAreCachedOnce) {
  Simulation sim(MakeSmallPoolOptions(8));
  ASSERT_OK(sim.AdmitSequence(1, MakePromptSpec(33)));
  ASSERT_OK(sim.AdmitSequence(2, MakePromptSpec(49)));
  ASSERT_OK(sim.RunForwardPass({{1, 33}, {2, 49}}));
  ASSERT_OK(sim.ReleaseSequence(1));
  // The next prompt evicts the pages of sequence 1, which are the indexed duplicates.
  PopulateCache(sim, MakePromptSpec(64, 900));
  EXPECT_EQ(CountCachedTokens(sim, MakePromptSpec(49)), 0);
  ASSERT_OK(sim.ReleaseSequence(2));
  EXPECT_EQ(CountCachedTokens(sim, MakePromptSpec(49)), 48);
}

TEST(PrefixTest, PreemptionLeavesThePagesCached) {
  Simulation sim(MakeSmallPoolOptions(8));
  PrefillSequence(sim, 1, MakePromptSpec(40));
  ASSERT_OK(sim.ReleaseSequence(1, /*preempt=*/true));
  // LRU would evict the preempted sequence's pages first.
  for (const uint32_t first_id : {1000, 2000, 3000}) {
    PopulateCache(sim, MakePromptSpec(48, first_id));
  }
  EXPECT_EQ(sim.AdmitSequence(1, MakePromptSpec(40))->cached_tokens, 32);
}

TEST(PrefixTest, HitRequiresOnlyThePagesThatEachGroupAttendsTo) {
  Simulation sim(MakeSmallPoolOptions(22, {{}, {Kind::kSliding, 17}}));
  PrefillSequence(sim, 1, MakePromptSpec(161));
  ASSERT_OK(sim.RunForwardPass({{1}}));
  EXPECT_EQ(sim.GetPageCounts().held, 11 + 2);
  EXPECT_EQ(CountCachedTokens(sim, MakePromptSpec(49)), 48);
  // Prefilling sequence 2 evicts all pages that left the sliding window.
  PrefillSequence(sim, 2, MakePromptSpec(64, 900));
  ASSERT_OK(sim.ReleaseSequence(2));
  EXPECT_EQ(CountCachedTokens(sim, MakePromptSpec(49)), 0);
  EXPECT_EQ(sim.AdmitSequence(3, MakePromptSpec(161))->cached_tokens, 160);
  ASSERT_OK(sim.RunForwardPass({{3}}));
}

TEST(PrefixTest, RepeatedPinReplacesTheExpiryTime) {
  Simulation sim(MakeSmallPoolOptions(4));
  PopulateCache(sim, MakePromptSpec(32));
  EXPECT_EQ(sim.PinPrefix(MakePromptSpec(32), 10), 32);
  EXPECT_EQ(sim.PinPrefix(MakePromptSpec(32), 20), 32);
  ASSERT_OK(sim.AdmitSequence(1, MakePromptSpec(48, 900)));
  sim.ExpirePins(19);
  EXPECT_EQ(GetPageShortfall(sim.PlanStep({{1, 48}}).status()), 1);
  sim.ExpirePins(20);
  EXPECT_OK(sim.PlanStep({{1, 48}}));
}

TEST(PrefixTest, LowerPrioritiesAreEvictedFirst) {
  Simulation sim(MakeSmallPoolOptions(4));
  PopulateCache(sim, MakePromptSpec(32));
  EXPECT_EQ(sim.SetPriority(MakePromptSpec(32), 1), 32);
  for (const uint32_t first_id : {1000, 2000, 3000}) {
    PopulateCache(sim, MakePromptSpec(32, first_id));
  }
  EXPECT_EQ(CountCachedTokens(sim, MakePromptSpec(33)), 32);
  EXPECT_TRUE(
      HasError(sim.DetachCache().SetPriority(MakePrompt(sim, MakePromptSpec(32)), kMaxPriority + 1),
               Code::kInvalidArgument, "-100 to 100"));
  PopulateCache(sim, MakePromptSpec(48, 4000));
  EXPECT_EQ(CountCachedTokens(sim, MakePromptSpec(33)), 16);
}

TEST(PrefixTest, ExistingSequencesOfADroppedScopeAreNotIndexed) {
  Simulation sim(MakeSmallPoolOptions(16));
  PopulateCache(sim, MakePromptSpec(33, 100, "b"));
  ASSERT_OK(sim.AdmitSequence(1, MakePromptSpec(65)));
  ASSERT_OK(sim.RunForwardPass({{1, 32}}));
  EXPECT_EQ(sim.PinPrefix(MakePromptSpec(32), 100), 32);
  EXPECT_EQ(sim.DropScope("a"), 2);
  ASSERT_OK(sim.RunForwardPass({{1, 33}}));
  ASSERT_OK(sim.ReleaseSequence(1));
  EXPECT_EQ(sim.GetPageCounts().free, 14);
  EXPECT_EQ(CountCachedTokens(sim, MakePromptSpec(33, 100, "b")), 32);
  PopulateCache(sim, MakePromptSpec(65));
  EXPECT_EQ(CountCachedTokens(sim, MakePromptSpec(65)), 64);
}

}  // namespace
}  // namespace kvkeep
