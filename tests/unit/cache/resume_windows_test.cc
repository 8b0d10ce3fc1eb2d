// Hit rates of conversations on models with windowed layers.
#include <algorithm>
#include <numeric>
#include <ostream>
#include <random>
#include <tuple>

#include "server/cache/cache.h"
#include "tests/support/status_testing.h"

namespace kvkeep {
namespace {

using Kind = GroupOptions::Kind;
using Tokens = std::vector<uint32_t>;

struct WindowedModel {
  Kind kind;
  int32_t window_tokens;
  int32_t windowed_group_count;
  int32_t full_group_count;
  int32_t page_tokens;
};

std::ostream& operator<<(std::ostream& out, const WindowedModel& model) {
  return out << model.windowed_group_count << " groups with a window of " << model.window_tokens;
}

constexpr int32_t kChunkTokens = 64;

// Serves one request at a time: chunked prefill, followed by one decode step for each output token.
class ConversationServer {
 public:
  ConversationServer(const WindowedModel& model, int32_t page_count, EvictionKind eviction)
      : cache_(MakeOptions(model, page_count, eviction)) {}

  Tokens MakeTokens(int32_t count) {
    Tokens tokens(count);
    for (uint32_t& token : tokens) token = next_token_++;
    return tokens;
  }

  // Returns the hit's length in tokens.
  int32_t ServeRequest(const Tokens& prompt, const Tokens& output = {}) {
    const PromptSpec spec = {.scope = "s", .tokens = prompt};
    const SequenceState state = cache_
                                    .AdmitSequence(kClient, SequenceId{kSequence},
                                                   Prompt::Create(cache_.options(), spec).value())
                                    .value();
    const auto length = static_cast<int32_t>(prompt.size());
    for (int32_t begin = state.length; begin < length; begin += kChunkTokens) {
      RunStep(std::min(kChunkTokens, length - begin), {});
    }
    for (const uint32_t& token : output) RunStep(1, {&token, 1});
    EXPECT_OK(cache_.ReleaseSequence(kClient, SequenceId{kSequence}, /*preempt=*/false));
    return state.cached_tokens;
  }

  void ReloadFromSnapshot() {
    std::string bytes;
    cache_.SaveSnapshot(bytes);
    cache_ = Cache::LoadSnapshot(cache_.options(), bytes).value();
  }

 private:
  static constexpr ClientId kClient{1};
  static constexpr uint64_t kSequence = 1;

  static CacheOptions MakeOptions(const WindowedModel& model, int32_t page_count,
                                  EvictionKind eviction) {
    std::vector<GroupOptions> groups(model.windowed_group_count, {model.kind, model.window_tokens});
    groups.resize(groups.size() + model.full_group_count);
    return {.capacity_pages = page_count,
            .page_tokens = model.page_tokens,
            .max_tokens = 1 << 16,
            .groups = groups,
            .eviction = eviction};
  }

  void RunStep(int32_t token_count, absl::Span<const uint32_t> ids) {
    ASSERT_OK(cache_.PlanStep(kClient, {{&kSequence, 1}, {&token_count, 1}}, plan_));
    cache_.FinishStep(plan_.step);
    ASSERT_OK(cache_.CommitStep(kClient, {plan_.step, ids}));
  }

  Cache cache_;
  Plan plan_;
  uint32_t next_token_ = 0;
};

class ResumeWindowsTest : public testing::TestWithParam<std::tuple<WindowedModel, EvictionKind>> {
 protected:
  static constexpr int32_t kSessionCount = 6;
  static constexpr int32_t kTurnCount = 6;
  static constexpr int32_t kFirstPromptTokens = 1500;

  static const WindowedModel& model() { return std::get<0>(GetParam()); }

  // The pool has `window_count` windows for each session, plus the pages of one running step.
  static ConversationServer MakeServer(int32_t session_tokens, int32_t window_count) {
    const auto count_pages = [](int32_t tokens) { return tokens / model().page_tokens + 2; };
    const int32_t window_pages = count_pages(model().window_tokens + kChunkTokens / 2);
    const int32_t session_pages = model().full_group_count * count_pages(session_tokens) +
                                  model().windowed_group_count * window_pages * window_count;
    const int32_t step_pages =
        model().windowed_group_count * (window_pages + count_pages(kChunkTokens));
    return {model(), kSessionCount * session_pages + step_pages, std::get<1>(GetParam())};
  }

  // Expects each turn to hit all full pages of the previous turn. If `keeps_output` is false, a
  // turn omits the previous output, as chat templates omit reasoning tokens.
  static void ExpectEveryTurnToResume(int32_t input_tokens, int32_t output_tokens,
                                      bool keeps_output, bool shuffles) {
    const int32_t session_tokens = kFirstPromptTokens + kTurnCount * (input_tokens + output_tokens);
    // The cache cannot predict whether a session resumes after its prompt or after its output.
    ConversationServer server = MakeServer(session_tokens, output_tokens > 0 ? 2 : 1);
    std::vector<Tokens> sessions(kSessionCount);
    std::vector<int32_t> order(kSessionCount);
    std::ranges::iota(order, 0);
    std::mt19937 random(1);  // NOLINT(bugprone-random-generator-seed)
    for (int32_t turn = 0; turn < kTurnCount; ++turn) {
      if (shuffles) std::ranges::shuffle(order, random);
      for (const int32_t index : order) {
        Tokens& tokens = sessions[index];
        const int64_t expected = std::ssize(tokens) / model().page_tokens * model().page_tokens;
        tokens.append_range(server.MakeTokens(turn == 0 ? kFirstPromptTokens : input_tokens));
        const Tokens output = server.MakeTokens(output_tokens);
        ASSERT_EQ(server.ServeRequest(tokens, output), expected)
            << "turn " << turn << ", session " << index;
        if (keeps_output) tokens.append_range(output);
      }
      server.ReloadFromSnapshot();
    }
  }
};

TEST_P(ResumeWindowsTest, SessionsThatFitHitInEveryTurn) {
  for (const int32_t input_tokens : {7, 333}) {
    ExpectEveryTurnToResume(input_tokens, 0, /*keeps_output=*/true, /*shuffles=*/false);
    ExpectEveryTurnToResume(input_tokens, 0, /*keeps_output=*/true, /*shuffles=*/true);
  }
}

TEST_P(ResumeWindowsTest, TurnsResumeAfterTheOutputOrBeforeIt) {
  ExpectEveryTurnToResume(50, 301, /*keeps_output=*/true, /*shuffles=*/false);
  ExpectEveryTurnToResume(50, 301, /*keeps_output=*/false, /*shuffles=*/false);
}

TEST_P(ResumeWindowsTest, SharedPrefixHitsFromItsThirdUse) {
  if (model().full_group_count == 0 && std::get<1>(GetParam()) == EvictionKind::kLru) {
    GTEST_SKIP()
        << "the LRU policy has no ghost cache, so it cannot detect an evicted shared prefix";
  }
  constexpr int32_t kSharedTokens = 640;
  constexpr int32_t kSuffixTokens = 1000;
  ConversationServer server = MakeServer(kSharedTokens + kSuffixTokens, /*window_count=*/1);
  for (int32_t i = 0; i < 2 * kSessionCount; ++i) {
    server.ServeRequest(server.MakeTokens(kSuffixTokens));
  }
  const Tokens shared_prefix = server.MakeTokens(kSharedTokens);
  for (int32_t use = 1; use <= 20; ++use) {
    Tokens prompt = shared_prefix;
    prompt.append_range(server.MakeTokens(kSuffixTokens));
    const int32_t hit_tokens = server.ServeRequest(prompt);
    if (use >= 3) {
      ASSERT_EQ(hit_tokens, kSharedTokens) << "use " << use;
    }
  }
}

INSTANTIATE_TEST_SUITE_P(
    Models, ResumeWindowsTest,
    testing::Combine(testing::Values(WindowedModel{Kind::kSliding, 128, 5, 1, 16},
                                     WindowedModel{Kind::kSliding, 100, 1, 1, 16},
                                     WindowedModel{Kind::kSliding, 9, 3, 1, 16},
                                     WindowedModel{Kind::kSliding, 250, 1, 0, 16},
                                     WindowedModel{Kind::kSliding, 200, 7, 2, 64},
                                     WindowedModel{Kind::kChunked, 256, 3, 1, 64}),
                     testing::Values(EvictionKind::kDefault, EvictionKind::kLru)));

}  // namespace
}  // namespace kvkeep
