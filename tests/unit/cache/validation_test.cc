// Tests that invalid input and exceeded limits are rejected with an error that states the cause.
#include "server/cache/base/limits.h"
#include "tests/unit/cache/test_helpers.h"

namespace kvkeep {
namespace {

constexpr ClientId kClient{1};

absl::Status ValidatePrompt(const PromptSpec& spec) {
  return Prompt::Create(MakeSmallPoolOptions(1), spec).status();
}

TEST(ValidationTest, RejectsInvalidPrompts) {
  EXPECT_TRUE(HasError(ValidatePrompt(MakePromptSpec(4, 0, "")), Code::kInvalidArgument,
                       "scope is required"));
  EXPECT_TRUE(HasError(ValidatePrompt(MakePromptSpec(4, 0, std::string(1025, 'x'))),
                       Code::kInvalidArgument, "1024"));
  EXPECT_TRUE(
      HasError(ValidatePrompt(MakePromptSpec(4097)), Code::kOutOfRange, "max_tokens of 4096"));
  const absl::Span<const uint32_t> tokens = MakePromptSpec(4).tokens;
  EXPECT_TRUE(
      HasError(ValidatePrompt({"a", tokens, {{2, 3, "d"}}}), Code::kInvalidArgument, "not within"));
  EXPECT_TRUE(HasError(ValidatePrompt({"a", tokens, {{2, INT32_MAX, "d"}}}), Code::kInvalidArgument,
                       "within"));
  EXPECT_TRUE(
      HasError(ValidatePrompt({"a", tokens, {{2, 2, ""}}}), Code::kInvalidArgument, "digest of 0"));
  EXPECT_TRUE(HasError(ValidatePrompt({"a", tokens, {{2, 2, "d"}, {0, 3, "e"}}}),
                       Code::kInvalidArgument, "overlaps"));
  EXPECT_TRUE(
      HasError(ValidatePrompt({"a", tokens, {}, {0, 1, 2}}), Code::kInvalidArgument, "require 4"));
  EXPECT_TRUE(
      HasError(ValidatePrompt({"a", tokens, {}, {0, 1, 2, -1}}), Code::kOutOfRange, "position -1"));
  EXPECT_TRUE(
      HasError(ValidatePrompt({.scope = "a", .max_tokens = 4097}), Code::kOutOfRange, "1 to 4096"));
  EXPECT_TRUE(
      HasError(ValidatePrompt({.scope = "a", .window = {4, 4}}), Code::kInvalidArgument, "sink"));
}

TEST(ValidationTest, RejectsInvalidOptions) {
  EXPECT_TRUE(
      HasError(CheckCacheOptions(MakeSmallPoolOptions(0)), Code::kInvalidArgument, "got 0"));
  EXPECT_TRUE(HasError(CheckCacheOptions(MakeSmallPoolOptions(1 << 27)), Code::kInvalidArgument,
                       "134217726"));
  EXPECT_TRUE(
      HasError(CheckCacheOptions(MakeSmallPoolOptions(1, {{GroupOptions::Kind::kChunked, 0}})),
               Code::kInvalidArgument, "window of 0"));
  CacheOptions options = MakeSmallPoolOptions(1);
  options.table_rows = {4096, 100};
  EXPECT_TRUE(HasError(CheckCacheOptions(options), Code::kInvalidArgument, "must increase"));
}

class CacheValidationTest : public testing::Test {
 protected:
  CacheValidationTest() { EXPECT_OK(AdmitSequence(1, MakePromptSpec(20))); }
  void TearDown() override { EXPECT_OK(cache_.CheckInvariants()); }

  absl::Status AdmitSequence(uint64_t id, const PromptSpec& spec = {.scope = "a"}) {
    return cache_.AdmitSequence(kClient, SequenceId{id}, *Prompt::Create(cache_.options(), spec))
        .status();
  }
  absl::Status PlanStep(const StepRequest& request) {
    return cache_.PlanStep(kClient, request, plan_);
  }
  absl::Status CommitStep(const CommitRequest& request) {
    return cache_.CommitStep(kClient, request);
  }
  // Only an out-of-pages error has a shortfall payload, because preemption does not resolve other
  // limit errors.
  static bool IsLimitError(const absl::Status& status, int32_t limit) {
    return HasError(status, Code::kResourceExhausted, std::to_string(limit)) &&
           !GetPageShortfall(status);
  }

  Cache cache_{MakeSmallPoolOptions(128)};
  Plan plan_;
};

TEST_F(CacheValidationTest, RejectsInvalidSteps) {
  const auto is_rejected = [&](const StepRequest& request, const char* text) {
    return HasError(PlanStep(request), Code::kInvalidArgument, text);
  };
  EXPECT_TRUE(is_rejected({}, "got 0"));
  EXPECT_TRUE(is_rejected({{1}, {1, 1}}, "1 sequences but 2 counts"));
  EXPECT_TRUE(is_rejected({{1}, {1}, {{.index = 1}}}, "has index 1"));
  EXPECT_TRUE(is_rejected({{1}, {1}, {{.index = 0}, {.index = 0}}}, "two extensions"));
  EXPECT_TRUE(is_rejected({{1}, {1}, {{.lookahead = kMaxLookahead + 1}}}, "lookahead is 4097"));
  EXPECT_TRUE(is_rejected({{1}, {2}, {{.parents = {-1}}}}, "1 tree parents for 2"));
  EXPECT_TRUE(is_rejected({{1}, {2}, {{.parents = {-1, 1}}}}, "node 1 has parent 1"));
  EXPECT_TRUE(is_rejected({{1}, {257}, {{.parents = std::vector(257, -1)}}}, "limit is 256"));
  EXPECT_TRUE(HasError(PlanStep({{1}, {INT32_MAX}}), Code::kOutOfRange, "max_tokens of 4096"));
  EXPECT_TRUE(HasError(PlanStep({.sequences = {1}, .counts = {20}, .max_step_tokens = 19}),
                       Code::kOutOfRange, "at most 19"));
  EXPECT_TRUE(HasError(PlanStep({.sequences = {1}, .counts = {20}, .max_table_pages = 1}),
                       Code::kOutOfRange, "2 pages"));
  ASSERT_OK(AdmitSequence(2, {.scope = "a", .rope_mode = RopeMode::kNone}));
  EXPECT_TRUE(is_rejected({{1, 2}}, "different RoPE modes"));
  EXPECT_EQ(cache_.GetStats().pages.free, 128);
}

TEST_F(CacheValidationTest, RejectsInvalidCommits) {
  ASSERT_OK(PlanStep({{1}, {22}}));
  const StepId step = plan_.step;
  const auto is_rejected = [&](const CommitRequest& request, const char* text) {
    return HasError(CommitStep(request), Code::kInvalidArgument, text);
  };
  EXPECT_TRUE(is_rejected({step, {7}}, "22 tokens, but 1 ids"));
  EXPECT_TRUE(is_rejected({step, MakePromptSpec(22, 101).tokens},
                          "index 0 is 101, but the prompt has 100"));
  EXPECT_TRUE(is_rejected({step, {7}, {1}, {1}}, "got 1 token ids; expected 22"));
  EXPECT_TRUE(is_rejected({step, {7, 8}, {2}, {2}}, "2 is not in the step"));
  EXPECT_TRUE(is_rejected({step, {7, 8}, {1}, {3}}, "2 ids remain"));
  EXPECT_TRUE(is_rejected({step, {7, 8, 9}, {1}, {2}}, "not assigned to any sequence"));
  EXPECT_TRUE(is_rejected({step, {7, 8}, {1, 1}}, "twice"));
  EXPECT_TRUE(HasError(CommitStep({StepId{2}}), Code::kNotFound, "no step 2"));
  EXPECT_TRUE(HasError(cache_.CommitStep(ClientId{2}, {step}), Code::kNotFound, "no step 1"));
  EXPECT_OK(CommitStep({step, {7, 8}, {1}, {2}}));
  EXPECT_TRUE(HasError(cache_.AbortStep(kClient, step), Code::kFailedPrecondition, "committed"));
}

TEST_F(CacheValidationTest, RejectsInvalidTreePaths) {
  ASSERT_OK(PlanStep({{1}, {3}, {{.parents = {-1, 0, 0}}}}));
  const auto accept_path = [&](int32_t leaf, absl::Span<const uint32_t> ids) {
    return cache_.AcceptTreePath(kClient, SequenceId{1}, leaf, ids);
  };
  EXPECT_TRUE(HasError(accept_path(2, {}), Code::kFailedPrecondition, "uncommitted"));
  ASSERT_OK(CommitStep({plan_.step, {5, 6, 7}}));
  EXPECT_TRUE(HasError(accept_path(3, {}), Code::kInvalidArgument, "leaf 3"));
  EXPECT_TRUE(HasError(accept_path(2, {5}), Code::kInvalidArgument, "2 nodes, but 1 ids"));
  EXPECT_TRUE(HasError(accept_path(2, {5, 6}), Code::kInvalidArgument, "node 2"));
  EXPECT_OK(accept_path(2, {5, 7}));
}

TEST_F(CacheValidationTest, EnforcesTheSequenceLimit) {
  for (uint64_t id = 2; id <= kMaxClientSequences; ++id) ASSERT_OK(AdmitSequence(id << 32));
  EXPECT_TRUE(IsLimitError(AdmitSequence(0), kMaxClientSequences));
  EXPECT_TRUE(IsLimitError(cache_.ForkSequence(kClient, SequenceId{1}, SequenceId{0}, 0).status(),
                           kMaxClientSequences));
  ASSERT_OK(cache_.ReleaseSequence(kClient, SequenceId{1}, false));
  EXPECT_OK(AdmitSequence(0));
}

TEST_F(CacheValidationTest, EnforcesTheStepLimits) {
  for (int32_t i = 0; i < kMaxUncommittedSteps; ++i) ASSERT_OK(PlanStep({{1}}));
  ASSERT_OK(AdmitSequence(2));
  EXPECT_TRUE(IsLimitError(PlanStep({{2}}), kMaxUncommittedSteps));
  ASSERT_OK(CommitStep({StepId{1}}));
  EXPECT_TRUE(IsLimitError(PlanStep({{1}}), kMaxSequenceSteps));
  EXPECT_OK(PlanStep({{2}}));
}

TEST_F(CacheValidationTest, EnforcesTheReadLimit) {
  const auto begin_read = [&] {
    return cache_.BeginRead(kClient, SequenceId{1}, 0, 0, 0).status();
  };
  for (int32_t i = 0; i < kMaxReads; ++i) ASSERT_OK(begin_read());
  EXPECT_TRUE(IsLimitError(begin_read(), kMaxReads));
}

TEST_F(CacheValidationTest, EnforcesThePinLimit) {
  ASSERT_OK(PlanStep({{1}, {20}}));
  ASSERT_OK(CommitStep({plan_.step}));
  cache_.FinishStep(plan_.step);
  std::vector<uint32_t> tokens(32);
  std::ranges::iota(tokens, 100);
  const auto pin_prompt = [&](uint32_t last_token) {
    tokens.back() = last_token;
    return cache_.PinPrefix(*Prompt::Create(cache_.options(), {"a", tokens}),
                            absl::InfiniteFuture());
  };
  for (int32_t i = 0; i < kMaxPins; ++i) ASSERT_OK(pin_prompt(i));
  EXPECT_TRUE(IsLimitError(pin_prompt(kMaxPins).status(), kMaxPins));
  EXPECT_OK(pin_prompt(0));
}

TEST_F(CacheValidationTest, RetainsOnlyRecentCancelledSteps) {
  for (int32_t i = 0; i <= kMaxRetainedCancelledSteps; ++i) {
    ASSERT_OK(PlanStep({{1}}));
    cache_.FailStep(plan_.step, absl::InternalError("injected failure"));
    cache_.FinishStep(plan_.step);
    ASSERT_OK(cache_.TruncateSequence(kClient, SequenceId{1}, 0));
  }
  EXPECT_TRUE(HasError(CommitStep({StepId{1}}), Code::kFailedPrecondition, "not a recent step"));
  EXPECT_TRUE(HasError(CommitStep({StepId{2}}), Code::kAborted, "injected failure"));
  EXPECT_EQ(cache_.TakeFailures(kClient).size(), kMaxRetainedCancelledSteps);
  EXPECT_TRUE(cache_.TakeCancelledSteps().empty());
}

}  // namespace
}  // namespace kvkeep
