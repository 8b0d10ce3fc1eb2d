// Compares the default eviction policy with LRU, on a real trace and on synthetic workloads.
#include <filesystem>
#include <random>

#include "server/replay/replayer.h"
#include "tests/support/status_testing.h"

namespace kvkeep {
namespace {

using Blocks = std::vector<uint64_t>;
using Trace = std::vector<TraceRequest>;

double MeasureHitRate(const Trace& trace, int64_t capacity_tokens, int32_t page_tokens,
                      EvictionKind eviction) {
  Replayer replayer = Replayer::Create({capacity_tokens, page_tokens, eviction}).value();
  for (const TraceRequest& request : trace) EXPECT_OK(replayer.ServeRequest(request));
  return replayer.result().hit_rate();
}

TEST(EvictionTest, OutperformsLruOnTheConversationTrace) {
  const std::string path = KVKEEP_SHARED_DIR "/traces/conversation_trace.jsonl.xz";
  if (!std::filesystem::exists(path)) GTEST_SKIP() << "the trace file does not exist: " << path;
  Trace trace;
  ASSERT_OK(ReadTrace(path, [&](const TraceRequest& request) {
    trace.push_back(request);
    return absl::OkStatus();
  }));
  struct TestCase {
    int64_t capacity;
    double lru_hit_rate;
    double gain;
  };
  for (const TestCase test_case :
       {TestCase{500'000, 0.0456, 1.5}, TestCase{1'000'000, 0.0559, 2},
        TestCase{3'000'000, 0.1437, 1.3}, TestCase{10'000'000, 0.2976, 1}}) {
    const double lru_hit_rate = MeasureHitRate(trace, test_case.capacity, 512, EvictionKind::kLru);
    EXPECT_NEAR(lru_hit_rate, test_case.lru_hit_rate, 0.0001);
    EXPECT_GE(MeasureHitRate(trace, test_case.capacity, 512, EvictionKind::kDefault),
              test_case.gain * lru_hit_rate);
  }
  EXPECT_GE(MeasureHitRate(trace, 1'000'000, 64, EvictionKind::kDefault),
            2 * MeasureHitRate(trace, 1'000'000, 64, EvictionKind::kLru));
  // A pool that never evicts hits every full block that occurred earlier in the trace.
  EXPECT_NEAR(MeasureHitRate(trace, 100'000'000, 512, EvictionKind::kDefault), 0.3734, 0.0001);
}

class WorkloadTest : public testing::Test {
 protected:
  static constexpr int32_t kRequestCount = 5000;

  int32_t DrawIntInRange(int32_t low, int32_t high) { return low + random_() % (high - low + 1); }
  Blocks AppendNewBlocks(Blocks blocks, int32_t count) {
    for (int32_t i = 0; i < count; ++i) blocks.push_back(next_block_++);
    return blocks;
  }
  std::vector<Blocks> MakeDocuments(int32_t count, int32_t min_blocks, int32_t max_blocks) {
    std::vector<Blocks> documents(count);
    for (Blocks& blocks : documents) {
      blocks = AppendNewBlocks({}, DrawIntInRange(min_blocks, max_blocks));
    }
    return documents;
  }
  // Appends a request of `blocks` followed by 7 unique tokens.
  void AddRequest(const Blocks& blocks) {
    trace_.push_back({static_cast<int32_t>(blocks.size()) * 512 + 7, AppendNewBlocks(blocks, 1)});
  }

  // If only recency predicts reuse, the two policies differ by noise of a few requests.
  void ExpectNoWorseThanLru() {
    constexpr double kTolerance = 0.002;
    double gain = 0;
    for (const int32_t page_tokens : {128, 512}) {
      for (const int64_t capacity : {250'000, 500'000, 1'000'000, 3'000'000}) {
        const double difference =
            MeasureHitRate(trace_, capacity, page_tokens, EvictionKind::kDefault) -
            MeasureHitRate(trace_, capacity, page_tokens, EvictionKind::kLru);
        EXPECT_GE(difference, -kTolerance) << capacity << " tokens in pages of " << page_tokens;
        gain += difference;
      }
    }
    EXPECT_GE(gain, -kTolerance);
  }

  void AddAgentRequests(int32_t count, bool is_round_robin) {
    const Blocks system_prompt = AppendNewBlocks({}, 4);
    std::vector<Blocks> agents(count, system_prompt);
    for (int32_t i = 0; i < kRequestCount; ++i) {
      Blocks& agent = agents[is_round_robin ? i % count : DrawIntInRange(0, count - 1)];
      const bool is_finished = std::ssize(agent) > DrawIntInRange(30, 2000) || agent.size() > 160;
      AddRequest(agent =
                     AppendNewBlocks(is_finished ? system_prompt : agent, DrawIntInRange(1, 3)));
    }
  }

  std::mt19937_64 random_{7};  // NOLINT(bugprone-random-generator-seed)
  uint64_t next_block_ = 0;
  Trace trace_;
};

TEST_F(WorkloadTest, UniqueSuffixesAfterSharedPrefixes) {
  const std::vector<Blocks> shared_prefixes = MakeDocuments(40, 2, 10);
  for (int32_t i = 0; i < kRequestCount; ++i) {
    AddRequest(AppendNewBlocks(shared_prefixes[DrawIntInRange(0, 39)], DrawIntInRange(2, 40)));
  }
  ExpectNoWorseThanLru();
  EXPECT_GT(MeasureHitRate(trace_, 250'000, 512, EvictionKind::kDefault),
            2 * MeasureHitRate(trace_, 250'000, 512, EvictionKind::kLru));
}

TEST_F(WorkloadTest, ChangingWorkingSet) {
  while (trace_.size() < kRequestCount) {
    const std::vector<Blocks> hot_documents = MakeDocuments(80, 5, 30);
    for (int32_t i = 0; i < 600; ++i) {
      AddRequest(AppendNewBlocks(hot_documents[DrawIntInRange(0, 79)], DrawIntInRange(0, 2)));
    }
  }
  ExpectNoWorseThanLru();
}

TEST_F(WorkloadTest, AgentLoopsInRoundRobinOrder) {
  AddAgentRequests(24, /*is_round_robin=*/true);
  ExpectNoWorseThanLru();
}

TEST_F(WorkloadTest, AgentLoopsInRandomOrder) {
  AddAgentRequests(32, /*is_round_robin=*/false);
  ExpectNoWorseThanLru();
}

}  // namespace
}  // namespace kvkeep
