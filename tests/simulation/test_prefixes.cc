#include "tests/simulation/test_prefixes.h"

#include <google/protobuf/text_format.h>

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "server/state/operations.h"
#include "tests/support/status_testing.h"

namespace kvkeep {
namespace {

constexpr int32_t kPrefixTokens = 2 * SimulatedDaemon::kPageTokens;

template <typename Message>
Message ParseTextProto(const std::string& text) {
  Message message;
  EXPECT_TRUE(google::protobuf::TextFormat::ParseFromString(text, &message));
  return message;
}

v1::Order MakeAdmitOperation(int prefix_number) {
  return ParseTextProto<v1::Order>(
      absl::StrCat("admit { sequence: 1 resident_only: true ", FormatPrompt(prefix_number), " }"));
}

void WritePrefixPages(Pool& pool, int prefix_number) {
  v1::Result admitted;
  ASSERT_OK(
      pool.operations().ExecuteOperation(kClient, MakeAdmitOperation(prefix_number), admitted));
  const int32_t missing_token_count = kPrefixTokens - admitted.sequence().length();
  if (missing_token_count == 0) return;
  DaemonOperations::SequenceWrite write =
      pool.daemon_operations().BeginWrite(kClient, 1, missing_token_count).value();
  const int64_t page_bytes = pool.pages().geometry.page_bytes();
  for (const PoolPages::Shard& shard : pool.pages().shards) {
    for (const int32_t slot : write.plan().groups(0).slots()) {
      std::fill_n(shard.base + slot / SimulatedDaemon::kPageTokens * page_bytes, page_bytes,
                  prefix_number);
    }
  }
  EXPECT_OK(write.CommitRows());
}

int AcquireAndVerifyPrefix(Pool& pool, int prefix_number) {
  const Prompt prompt =
      *HashPrompt(MakeAdmitOperation(prefix_number), pool.cache_options()).value();
  const ReferencedPrefix prefix = pool.loader().AcquirePrefix(prompt, kPrefixTokens).value();
  const int64_t page_bytes = pool.pages().geometry.page_bytes();
  for (const PoolPages::Shard& shard : pool.pages().shards) {
    for (const KeyedPage& page : prefix.pages) {
      EXPECT_EQ(std::string(shard.base + ToPageNumber(page.page) * page_bytes, page_bytes),
                std::string(page_bytes, prefix_number));
    }
  }
  return static_cast<int>(prefix.pages.size());
}

}  // namespace

std::string SendTextRequest(SimulatedDaemon& daemon, uint64_t request_number,
                            const std::string& orders) {
  auto request = ParseTextProto<v1::ScheduleRequest>(orders);
  request.set_client(static_cast<uint64_t>(kClient));
  request.set_number(request_number);
  return daemon.SendRequest(request).ShortDebugString();
}

std::string FormatPrompt(int prefix_number) {
  return absl::StrFormat("prompt { scope: 's%d' tokens: [1, 2, 3, 4, 5, 6, 7, 8, 9] }",
                         prefix_number);
}

void StorePrefix(SimulatedDaemon& daemon, int prefix_number) {
  for (bool is_written = false; !is_written;) {
    is_written = daemon.TryCall([&] { WritePrefixPages(daemon.GetPool(), prefix_number); });
    SendTextRequest(daemon, 0, "orders { clear { keep_index: true } }");
  }
  EXPECT_THAT(SendTextRequest(daemon, 0, "orders { sync {} }"),
              testing::Not(testing::HasSubstr("refusal")));
}

int LoadPrefix(SimulatedDaemon& daemon, int prefix_number) {
  int page_count = 0;
  daemon.RetryCall([&] { page_count = AcquireAndVerifyPrefix(daemon.GetPool(), prefix_number); });
  return page_count;
}

}  // namespace kvkeep
