// The scenarios of TVM's paged KV cache tests. Each forward pass also verifies every sequence's
// rows.
#include "tests/unit/cache/test_helpers.h"

namespace kvkeep {
namespace {

using ::testing::ElementsAre;
using Kind = GroupOptions::Kind;

std::vector<int32_t> MakeBinaryTree(int32_t end, int32_t begin = 0) {
  std::vector<int32_t> parents;
  for (int32_t node = begin; node < end; ++node) parents.push_back((node + 1) / 2 - 1);
  return parents;
}

std::vector<int32_t> MakeChain(int32_t node_count) {
  std::vector<int32_t> parents(node_count);
  std::ranges::iota(parents, -1);
  return parents;
}

BatchEntry MakeTreeEntry(uint64_t id, std::vector<int32_t> parents) {
  return {id, static_cast<int32_t>(parents.size()), std::move(parents)};
}

class TvmTest : public testing::Test {
 protected:
  explicit TvmTest(const CacheOptions& options = MakeSmallPoolOptions(128)) : sim_(options) {}
  void TearDown() override { sim_.ReleaseAllResources(); }

  // Runs one step, after admitting the sequences of `batch` that do not exist yet.
  void RunForwardPass(const std::vector<BatchEntry>& batch) {
    for (const BatchEntry& entry : batch) {
      if (sim_.sequences().contains(entry.id)) continue;
      ASSERT_OK(sim_.AdmitSequence(entry.id, MakePromptSpec(0)));
    }
    ASSERT_OK(sim_.RunForwardPass(batch));
  }
  void ExtendAllSequences(int32_t count) {
    std::vector<BatchEntry> batch;
    for (const auto& [id, reference] : sim_.sequences()) batch.push_back({id, count});
    RunForwardPass(batch);
  }
  void AdmitWithWindow(uint64_t id, Window window) {
    ASSERT_OK(sim_.AdmitSequence(id, MakePromptSpec(0)));
    ASSERT_OK(sim_.SetWindow(id, window));
  }
  void ReleaseAllSequences() {
    while (!sim_.sequences().empty()) {
      ASSERT_OK(sim_.ReleaseSequence(sim_.sequences().begin()->first));
      for (const auto& [id, reference] : sim_.sequences()) {
        ASSERT_EQ(sim_.CheckContents(id), reference->length);
      }
    }
    EXPECT_EQ(sim_.GetPageCounts().held, 0);
    EXPECT_EQ(sim_.cache().GetStats().sequence_tokens, 0);
  }
  std::vector<int32_t> GetLengths() {
    std::vector<int32_t> lengths;
    for (const auto& [id, reference] : sim_.sequences()) {
      lengths.push_back(GetSequenceState(sim_, id).length);
    }
    return lengths;
  }

  Simulation sim_;
};

// The test parameter is true for an MLA pool.
class TvmFullAttentionTest : public TvmTest, public testing::WithParamInterface<bool> {
 protected:
  TvmFullAttentionTest()
      : TvmTest({.capacity_pages = 128,
                 .max_tokens = 2048,
                 .rope_mode = GetParam() ? RopeMode::kNone : RopeMode::kNormal,
                 .mla = GetParam()}) {}
};
INSTANTIATE_TEST_SUITE_P(Mla, TvmFullAttentionTest, testing::Bool());

TEST_P(TvmFullAttentionTest, PrefillAndDecode) {
  RunForwardPass({{0, 6}});
  RunForwardPass({{1, 8}});
  RunForwardPass({{2, 11}, {3, 16}});
  RunForwardPass({{4, 19}, {5, 20}, {6, 21}, {7, 24}, {8, 24}});
  RunForwardPass({{0, 17}, {2, 5}, {5, 31}, {8, 2}});
  ExtendAllSequences(1);
  ExtendAllSequences(1);
  RunForwardPass({{0}, {2}, {4}});
  RunForwardPass({{8}, {7}});
  EXPECT_THAT(GetLengths(), ElementsAre(26, 10, 19, 18, 22, 53, 23, 27, 29));
  EXPECT_EQ(sim_.cache().GetStats().sequence_tokens, 227);
  EXPECT_TRUE(
      HasError(sim_.AdmitSequence(3, MakePromptSpec(0)), Code::kAlreadyExists, "sequence 3"));
}

TEST_P(TvmFullAttentionTest, ReleaseSequences) {
  for (uint64_t id = 0; id < 5; ++id) {
    RunForwardPass({{0}, {1}, {2}, {3}, {4}});
    ASSERT_OK(sim_.ReleaseSequence(id));
    EXPECT_TRUE(HasError(sim_.ReleaseSequence(id), Code::kNotFound, "no sequence"));
  }
  EXPECT_THAT(GetLengths(), ElementsAre(4, 3, 2, 1));
  ReleaseAllSequences();
}

TEST_P(TvmFullAttentionTest, ForkAtVariousLengths) {
  RunForwardPass({{0, 60}, {1, 88}, {2, 17}, {3, 4}});
  uint64_t child = 4;
  for (const uint64_t parent : {3, 0, 5, 0}) {
    ASSERT_OK(sim_.ForkSequence(parent, child, std::nullopt));
    RunForwardPass({{child++, 20}});
  }
  for (const uint64_t sibling : {8, 9}) ASSERT_OK(sim_.ForkSequence(5, sibling, std::nullopt));
  RunForwardPass({{8, 71}, {9, 20}, {2}});
  child = 10;
  const std::vector<std::pair<uint64_t, int32_t>> forks = {
      {1, 33}, {0, 15}, {0, 16}, {0, 17}, {0, 60}, {5, 60}, {5, 75}, {5, 76}, {5, 77}, {5, 80}};
  for (const auto& [parent, length] : forks) {
    EXPECT_EQ(sim_.ForkSequence(parent, child, length)->length, length);
    RunForwardPass({{child++, 3}});
  }
  EXPECT_TRUE(
      HasError(sim_.ForkSequence(0, 20, 61), Code::kOutOfRange, "61 is outside the sequence's 60"));
  EXPECT_TRUE(HasError(sim_.ForkSequence(0, 1, 0), Code::kAlreadyExists, "sequence 1"));
  ExtendAllSequences(1);
  ReleaseAllSequences();

  RunForwardPass({{0, 7}});
  ASSERT_OK(sim_.ForkSequence(0, 1, std::nullopt));
  RunForwardPass({{0, 10}, {1, 200}});
}

TEST_P(TvmFullAttentionTest, DeeplyNestedForks) {
  RunForwardPass({{0, 30}});
  uint64_t child = 1;
  for (const uint64_t parent : {0, 1, 2, 3, 4, 5, 6, 7, 2, 5, 9}) {
    ASSERT_OK(sim_.ForkSequence(parent, child, std::nullopt));
    RunForwardPass({{child++, 7}});
  }
  RunForwardPass({{3}, {8}, {11}, {0}});
  EXPECT_EQ(GetSequenceState(sim_, 8).length, 30 + 8 * 7 + 1);
  ReleaseAllSequences();
}

TEST_P(TvmFullAttentionTest, PopTokens) {
  RunForwardPass({{0, 35}, {1, 88}, {2, 17}, {3, 4}});
  ASSERT_OK(sim_.ForkSequence(3, 4, std::nullopt));
  RunForwardPass({{4, 35}});
  uint64_t id = 0;
  for (const int32_t count : {17, 57, 16, 0, 37}) ASSERT_OK(sim_.PopTokens(id++, count));
  EXPECT_THAT(GetLengths(), ElementsAre(18, 31, 1, 4, 2));
  EXPECT_EQ(sim_.CheckContents(4), 2);
  EXPECT_TRUE(
      HasError(sim_.PopTokens(4, 3), Code::kOutOfRange, "cannot pop 3 tokens: the sequence has 2"));
  ExtendAllSequences(3);
  ReleaseAllSequences();
}

TEST_F(TvmTest, SlidingWindowWithSink) {
  const std::vector<Window> windows = {{20, 6}, {25, 4}, {30, 8}, {35, 3}, {40, 7}};
  for (uint64_t id = 0; id < 5; ++id) AdmitWithWindow(id, windows[id]);
  RunForwardPass({{0, 4}, {1, 6}, {2, 6}, {3, 7}, {4, 7}});
  RunForwardPass({{0, 20}, {1, 19}, {2, 30}, {3, 35}, {4, 40}});
  ExtendAllSequences(6);
  for (int32_t i = 0; i < 20; ++i) ExtendAllSequences(1);
  for (uint64_t id = 0; id < 5; ++id) EXPECT_EQ(sim_.CheckContents(id), windows[id].tokens);
  EXPECT_THAT(sim_.plan().positions, ElementsAre(49, 50, 61, 67, 72));
  EXPECT_EQ(sim_.GetPageCounts().held, 3 + 4 + 3 + 4 + 4);
  EXPECT_TRUE(HasError(sim_.SetWindow(0, {30, 1}), Code::kFailedPrecondition, "already"));
  EXPECT_TRUE(HasError(sim_.TruncateSequence(0, 20), Code::kFailedPrecondition,
                       "6 to 36, which were dropped"));
  EXPECT_TRUE(
      HasError(sim_.PlanStep({MakeTreeEntry(0, MakeChain(2))}), Code::kInvalidArgument, "window"));
}

TEST_F(TvmTest, WindowAndFork) {
  AdmitWithWindow(0, {30, 15});
  AdmitWithWindow(1, {35, 20});
  AdmitWithWindow(2, {40, 25});
  RunForwardPass({{0, 12}, {1, 18}, {2, 28}});
  ASSERT_OK(sim_.ForkSequence(0, 3, 10));
  ASSERT_OK(sim_.ForkSequence(1, 4, std::nullopt));
  ASSERT_OK(sim_.ForkSequence(2, 5, 18));
  EXPECT_TRUE(HasError(sim_.ForkSequence(2, 6, 26), Code::kFailedPrecondition, "sink of 25"));
  ExtendAllSequences(40);
  EXPECT_EQ(sim_.CheckContents(2), 40);
  EXPECT_EQ(sim_.CheckContents(5), 58);
  ASSERT_OK(sim_.ForkSequence(5, 6, 18));
  ASSERT_OK(sim_.SetWindow(6, {25, 24}));
  RunForwardPass({{6, 30}});
  ExtendAllSequences(1);
  EXPECT_EQ(sim_.CheckContents(6), 25);
}

TEST_F(TvmTest, ForkedPagesExtendTheSink) {
  RunForwardPass({{0, 20}});
  ASSERT_OK(sim_.ForkSequence(0, 1, std::nullopt));
  EXPECT_TRUE(HasError(sim_.SetWindow(1, {16, 2}), Code::kFailedPrecondition, "cannot be dropped"));
  ASSERT_OK(sim_.SetWindow(1, {24, 2}));
  RunForwardPass({{1, 30}});
  RunForwardPass({{1}});
  EXPECT_THAT(sim_.plan().groups[0].sink_rows, ElementsAre(16));
}

TEST_F(TvmTest, RelativePositionsAllowLengthsBeyondMaxTokens) {
  PromptSpec spec = MakePromptSpec(0);
  spec.max_tokens = 32;
  spec.window = {20, 4, /*relative_positions=*/true};
  EXPECT_TRUE(HasError(sim_.AdmitSequence(0, spec), Code::kInvalidArgument, "inline RoPE"));
  spec.rope_mode = RopeMode::kInline;
  ASSERT_OK(sim_.AdmitSequence(0, spec));
  for (int32_t i = 0; i < 100; ++i) RunForwardPass({{0, 2}});
  EXPECT_THAT(sim_.plan().positions, ElementsAre(20, 21));
  EXPECT_EQ(sim_.GetPageCounts().held, 3);
}

class TvmTreeTest : public TvmTest {
 protected:
  TvmTreeTest() { RunForwardPass({{0, 10}, {1, 20}, {2, 30}, {3, 40}}); }

  void AcceptAndDecode(const std::vector<int32_t>& leaves) {
    for (uint64_t id = 0; id < leaves.size(); ++id) {
      ASSERT_OK_AND_ASSIGN(const SequenceState state, sim_.AcceptTreePath(id, leaves[id]));
      EXPECT_EQ(sim_.CheckContents(id), state.length);
      EXPECT_TRUE(
          HasError(sim_.AcceptTreePath(id, leaves[id]), Code::kFailedPrecondition, "no open tree"));
    }
    for (int32_t i = 0; i < 5; ++i) ExtendAllSequences(1);
  }
};

TEST_F(TvmTreeTest, TreesChainAndForest) {
  RunForwardPass({MakeTreeEntry(0, MakeBinaryTree(7)), MakeTreeEntry(1, MakeBinaryTree(15)),
                  MakeTreeEntry(2, MakeChain(10)),
                  MakeTreeEntry(3, {-1, 0, 0, 1, 1, 2, 2, -1, 7, 7, 8, 8, 9, 9})});
  EXPECT_THAT(sim_.plan().tree_sizes, ElementsAre(7, 15, 10, 14));
  EXPECT_THAT(absl::MakeSpan(sim_.plan().positions).first(7),
              ElementsAre(10, 11, 11, 12, 12, 12, 12));
  EXPECT_TRUE(HasError(sim_.PlanStep({{0}}), Code::kFailedPrecondition, "open tree"));
  EXPECT_TRUE(HasError(sim_.ForkSequence(0, 9, 5), Code::kFailedPrecondition, "open tree"));
  AcceptAndDecode({6, 11, 6, 13});
  EXPECT_THAT(GetLengths(), ElementsAre(18, 29, 42, 48));
}

TEST_F(TvmTreeTest, AllChains) {
  RunForwardPass({MakeTreeEntry(0, MakeChain(7)), MakeTreeEntry(1, MakeChain(15)),
                  MakeTreeEntry(2, MakeChain(10)), MakeTreeEntry(3, MakeChain(14))});
  AcceptAndDecode({2, 6, -1, 4});
  EXPECT_THAT(GetLengths(), ElementsAre(18, 32, 35, 50));
}

TEST_F(TvmTreeTest, TreeIsCompactedWhenTheLastSequenceIsAChain) {
  RunForwardPass({MakeTreeEntry(0, MakeBinaryTree(7)), MakeTreeEntry(1, MakeChain(3))});
  ASSERT_OK(sim_.AcceptTreePath(1, 2));
  ASSERT_OK(sim_.AcceptTreePath(0, 6));
  RunForwardPass({{0}, {1}});
  EXPECT_EQ(sim_.plan().moves.size(), 2 * 2);
  EXPECT_THAT(sim_.plan().lengths, ElementsAre(14, 24));
}

TEST_F(TvmTreeTest, RejectedNodesOfAllRoundsAreRemoved) {
  for (int32_t begin = 0; begin < 31; begin = 2 * begin + 1) {
    RunForwardPass({MakeTreeEntry(0, MakeBinaryTree(2 * begin + 1, begin))});
  }
  AcceptAndDecode({29});
  EXPECT_EQ(sim_.CheckContents(0), 10 + 5 + 5);
  EXPECT_EQ(sim_.GetPageCounts().held, 2 + 2 + 3 + 3);
}

TEST_F(TvmTreeTest, AcceptedPathIsPreservedByAbortAndFork) {
  RunForwardPass({MakeTreeEntry(0, MakeBinaryTree(15))});
  ASSERT_OK(sim_.AcceptTreePath(0, 14));
  const StepId step = *sim_.PlanStep({{0, 12}});
  ASSERT_OK(sim_.ForkSequence(0, 9, 13));
  RunStep(sim_, step);
  ASSERT_OK(sim_.AbortStep(step));
  RunForwardPass({{0, 2}, {9, 2}});
  EXPECT_THAT(sim_.plan().lengths, ElementsAre(16, 15));
}

TEST(TvmLayerWindowTest, OnlyTheSlidingGroupHasWindowRows) {
  Simulation sim(MakeSmallPoolOptions(4, {{Kind::kSliding, 3}, {}}));
  ASSERT_OK(sim.AdmitSequence(0, MakePromptSpec(0)));
  for (const int32_t count : {3, 2, 1}) ASSERT_OK(sim.RunForwardPass({{0, count}}));
  EXPECT_THAT(sim.plan().groups[0].window_rows, ElementsAre(3));
  EXPECT_TRUE(sim.plan().groups[1].window_rows.empty());
}

TEST(TvmLayerWindowTest, DroppedPagesAreFreedAndPreventRewinding) {
  for (const Kind kind : {Kind::kSliding, Kind::kChunked}) {
    Simulation sim(MakeSmallPoolOptions(32, {{}, {kind, 32}}));
    ASSERT_OK(sim.AdmitSequence(0, MakePromptSpec(0)));
    for (int32_t i = 0; i < 20; ++i) {
      ASSERT_OK(sim.RunForwardPass({{0, 16}}, Simulation::CommitIds::kNone));
    }
    EXPECT_EQ(sim.GetPageCounts().free, 32 - 20 - (kind == Kind::kSliding ? 3 : 2));
    EXPECT_TRUE(HasError(sim.ForkSequence(0, 1, 100), Code::kFailedPrecondition,
                         "dropped from the sliding window"));
    EXPECT_TRUE(HasError(sim.TruncateSequence(0, 100), Code::kFailedPrecondition, "layer group 1"));
    ASSERT_OK(sim.PopTokens(0, 16));
    EXPECT_OK(sim.RunForwardPass({{0}}));
  }
}

}  // namespace
}  // namespace kvkeep
