// Tests trace parsing, the statistics of a replay and the replay command.
#include <lzma.h>

#include <CLI/CLI.hpp>
#include <fstream>

#include "server/replay/replay_command.h"
#include "server/replay/replayer.h"
#include "tests/support/status_testing.h"

namespace kvkeep {
namespace {

using ::testing::AllOf;
using ::testing::HasSubstr;
using Code = absl::StatusCode;

constexpr char kFirstLine[] = R"({"timestamp": 0, "input_length": 1100, "hash_ids": [1, 2, 3]})";
constexpr char kSecondLine[] = R"({"input_length": 1030.0, "hash_ids": [1, 4294967298, -5]})";

std::string CompressXz(const std::string& text) {
  std::string bytes(lzma_stream_buffer_bound(text.size()), 0);
  size_t size = 0;
  EXPECT_EQ(lzma_easy_buffer_encode(0, LZMA_CHECK_CRC32, nullptr,
                                    reinterpret_cast<const uint8_t*>(text.data()), text.size(),
                                    reinterpret_cast<uint8_t*>(bytes.data()), &size, bytes.size()),
            LZMA_OK);
  return bytes.substr(0, size);
}

class TraceFile {
 public:
  TraceFile(const std::string& bytes, const char* suffix)
      : path_(absl::StrFormat("%skvkeep-trace-%d%s", testing::TempDir(), getpid(), suffix)) {
    std::ofstream(path_, std::ios::binary) << bytes;
  }
  ~TraceFile() { std::remove(path_.c_str()); }
  const std::string& path() const { return path_; }

 private:
  std::string path_;
};

absl::StatusOr<ReplayResult> ReplayTrace(const std::string& bytes, const char* suffix = ".jsonl",
                                         ReplayOptions options = {100'000, 512}) {
  KVKEEP_ASSIGN_OR_RETURN(Replayer replayer, Replayer::Create(options));
  KVKEEP_RETURN_IF_ERROR(
      ReadTrace(TraceFile(bytes, suffix).path(),
                [&](const TraceRequest& request) { return replayer.ServeRequest(request); }));
  return replayer.result();
}

TEST(ReplayTest, AcceptsBomCrlfBlankLinesAndXz) {
  const std::string unix_text = absl::StrFormat("%s\n%s\n", kFirstLine, kSecondLine);
  const std::string windows_text =
      absl::StrFormat("\xEF\xBB\xBF\r\n%s\r\n \r\n%s", kFirstLine, kSecondLine);
  for (const auto& result : {ReplayTrace(unix_text), ReplayTrace(windows_text),
                             ReplayTrace(CompressXz(windows_text), ".XZ")}) {
    ASSERT_OK(result);
    EXPECT_EQ(result->requests, 2);
    EXPECT_EQ(result->input_tokens, 2130);
    EXPECT_EQ(result->hit_tokens, 512);
  }
}

TEST(ReplayTest, HitsAreWholePagesOfAnySize) {
  const std::string repeated_trace = absl::StrFormat("%s\n%s\n", kFirstLine, kFirstLine);
  const std::string diverging_trace = absl::StrFormat("%s\n%s\n", kFirstLine, kSecondLine);
  for (const int32_t page_tokens : {1, 16, 100, 550, 1024}) {
    EXPECT_EQ(ReplayTrace(repeated_trace, "", {100'000, page_tokens})->hit_tokens,
              1099 / page_tokens * page_tokens);
    EXPECT_EQ(ReplayTrace(diverging_trace, "", {100'000, page_tokens})->hit_tokens,
              512 / page_tokens * page_tokens);
  }
}

TEST(ReplayTest, RequestLargerThanThePoolIsAMiss) {
  const auto result =
      ReplayTrace(absl::StrFormat("%s\n%s\n", kFirstLine, kFirstLine), "", {1100, 512});
  EXPECT_EQ(result->oversized_requests, 2);
  EXPECT_EQ(result->hit_rate(), 0);
}

TEST(ReplayTest, ParseErrorsIncludeTheLineNumber) {
  const auto is_rejected = [](const std::string& line, const std::string& text) {
    return HasError(ReplayTrace(absl::StrFormat("%s\n\n%s\n", kFirstLine, line)),
                    Code::kInvalidArgument, "line 3: " + text);
  };
  EXPECT_TRUE(
      is_rejected("{\x1b", R"(expected one JSON object per line, in UTF-8; column 2 has: \x1b)"));
  EXPECT_TRUE(is_rejected(R"({"input_length": 5})", R"(the request has no "hash_ids")"));
  EXPECT_TRUE(is_rejected(R"({"input_length": -5, "hash_ids": []})", "input_length is -5"));
  EXPECT_TRUE(is_rejected(R"({"input_length": 513, "hash_ids": [1]})", "513 tokens are 2 blocks"));
  EXPECT_TRUE(is_rejected(R"({"input_length": 5, "hash_ids": [1.5]})", "one of hash_ids is 1.5"));
  EXPECT_TRUE(is_rejected(std::string(17 << 20, 'x'), "the line is longer than"));
  EXPECT_TRUE(HasError(ReplayTrace(CompressXz(kFirstLine).substr(0, 50), ".xz"),
                       Code::kInvalidArgument, "truncated"));
  EXPECT_TRUE(
      HasError(ReplayTrace(kFirstLine, "", {15, 16}), Code::kInvalidArgument, "0 pages of 16"));
  EXPECT_TRUE(HasError(ReadTrace("/no/such", {}), Code::kNotFound, "/no/such: cannot open"));
}

TEST(ReplayTest, CommandParsesSizeSuffixes) {
  const TraceFile file(absl::StrFormat("%s\n%s\n", kFirstLine, kFirstLine), ".jsonl");
  const auto run_command = [&](const std::string& flags) -> absl::StatusOr<std::string> {
    CLI::App app;
    absl::Status status;
    AddReplayCommand(app, status);
    testing::internal::CaptureStdout();
    app.parse("replay " + file.path() + " " + flags);
    std::string output = testing::internal::GetCapturedStdout();
    KVKEEP_RETURN_IF_ERROR(status);
    return output;
  };
  EXPECT_THAT(*run_command("--capacity-tokens 0.5M --page-tokens 0100 --policy LRU --json"),
              AllOf(HasSubstr(R"("lru", "capacity_tokens": 500000, "page_tokens": 100,)"),
                    HasSubstr(R"("hit_rate": 0.45454545})")));
  EXPECT_THAT(*run_command("--capacity-tokens 4k"), HasSubstr("hit rate       49.45%"));
  EXPECT_TRUE(
      HasError(run_command("--capacity-tokens 1,000"), Code::kInvalidArgument, "\"1,000\", not a"));
}

TEST(ReplayTest, AttributesHitsToTheFastestTier) {
  ASSERT_OK_AND_ASSIGN(Replayer replayer,
                       Replayer::Create({1024, 512, EvictionKind::kLru, {2048, 4096}}));
  // Each request fills the pool, and leaves one full page cached. The last three requests hit in
  // the pool, in the host tier and in the disk tier, respectively.
  for (const uint64_t block : {1, 2, 3, 4, 5, 6, 6, 4, 1}) {
    ASSERT_OK(replayer.ServeRequest({513, {block, block + 100}}));
  }
  EXPECT_EQ(replayer.result().hit_tokens, 3 * 512);
  EXPECT_EQ(replayer.result().loaded_tokens, (PerTierCounts{512, 512}));
}

}  // namespace
}  // namespace kvkeep
