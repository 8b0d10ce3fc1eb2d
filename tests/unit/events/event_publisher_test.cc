#include "server/events/event_publisher.h"

#include <endian.h>

#include <filesystem>
#include <map>
#include <msgpack.hpp>
#include <ranges>
#include <set>
#include <sstream>
#include <zmq_addon.hpp>

#include "absl/time/clock.h"
#include "server/cache/index/prompt_content.h"
#include "server/cache/index/token_history.h"
#include "tests/support/status_testing.h"

namespace kvkeep {
namespace {

const CacheOptions kPoolOptions = {.capacity_pages = 8, .page_tokens = 8, .max_tokens = 64};

// Models a router's index for one engine. As in llm-d, AllBlocksCleared applies to all streams, and
// stores are counted. As in Dynamo, a batch is discarded unless its sequence number is above that
// of the previous batch.
class EngineIndex {
 public:
  void SubscribeToEndpoint(const std::string& endpoint) {
    zmq::socket_t& socket =
        streams_.emplace_back(zmq::socket_t(context_, zmq::socket_type::sub)).socket;
    socket.set(zmq::sockopt::linger, 0);
    socket.set(zmq::sockopt::subscribe, "kv@");
    socket.connect(endpoint);
  }

  // Applies batches until the pages' first tokens are `expected`, each stored once.
  testing::AssertionResult WaitForPages(const std::multiset<uint32_t>& expected) {
    const absl::Time deadline = absl::Now() + absl::Seconds(60);
    while (GetFirstTokens() != expected) {
      if (absl::Now() > deadline) {
        return testing::AssertionFailure() << testing::PrintToString(GetFirstTokens());
      }
      ReadBatches();
    }
    return testing::AssertionSuccess();
  }

  void ReadBatches() {
    absl::SleepFor(absl::Milliseconds(2));
    for (Subscription& stream : streams_) {
      for (zmq::multipart_t frames; frames.recv(stream.socket, ZMQ_DONTWAIT);) {
        const uint64_t number = be64toh(*frames[1].data<uint64_t>());
        if (stream.last_number && number <= *stream.last_number) continue;
        stream.last_number = number;
        ApplyBatch(frames[2]);
      }
    }
  }

  void ApplyBatch(const zmq::message_t& batch) {
    using Event = std::map<std::string, msgpack::object>;
    const msgpack::object_handle decoded = msgpack::unpack(batch.data<char>(), batch.size());
    for (Event& event : decoded->via.array.ptr[1].as<std::vector<Event>>()) {
      const auto type = event["type"].as<std::string>();
      if (type == "AllBlocksCleared") {
        first_tokens_.clear();
        ++clear_count;
        continue;
      }
      for (const uint64_t hash : event["block_hashes"].as<std::vector<uint64_t>>()) {
        if (type == "BlockStored") {
          first_tokens_.emplace(hash, event["token_ids"].via.array.ptr[0].as<uint32_t>());
          if (event.contains("extra_keys")) {
            last_extra_keys = (std::ostringstream() << event["extra_keys"]).str();
          }
        } else if (const auto page = first_tokens_.find(hash); page != first_tokens_.end()) {
          first_tokens_.erase(page);
        }
      }
    }
  }

  std::multiset<uint32_t> GetFirstTokens() const {
    return {std::from_range, std::views::values(first_tokens_)};
  }

  int clear_count = 0;
  std::string last_extra_keys;

 private:
  struct Subscription {
    zmq::socket_t socket;
    std::optional<uint64_t> last_number;
  };

  zmq::context_t context_;
  std::vector<Subscription> streams_;
  std::multimap<uint64_t, uint32_t> first_tokens_;  // Maps a block's hash to its first token.
};

class EventPublisherTest : public testing::Test {
 protected:
  void SetUp() override { ASSERT_NE(mkdtemp(directory_.data()), nullptr); }
  void TearDown() override { std::filesystem::remove_all(directory_); }

  std::string GetEndpoint(const std::string& name) const {
    return "ipc://" + directory_ + "/" + name;
  }

  std::unique_ptr<EventPublisher> StartPublisher(const std::string& name, bool has_replay,
                                                 bool is_recovered = false) const {
    v1::EventsSpec spec;
    spec.set_endpoint(GetEndpoint(name));
    if (has_replay) spec.set_replay_endpoint(GetEndpoint(name + "-replay"));
    spec.set_engine("pod");
    spec.set_model("model");
    spec.set_scope("s");
    return EventPublisher::StartPublishing(spec, {}, kPoolOptions, is_recovered).value();
  }

  // Indexes or unindexes the page whose tokens are all `token`.
  static void SetPagePresence(EventPublisher& publisher, uint32_t token, bool is_present,
                              std::vector<MediaSpan> media = {}) {
    const std::vector<uint32_t> tokens(kPoolOptions.page_tokens, token);
    const Prompt prompt =
        Prompt::Create(kPoolOptions, {.scope = "s", .tokens = tokens, .media = std::move(media)})
            .value();
    const KeyedPage page = {PageId{1}, prompt.content().keys[0].DeriveGroupKey(0),
                            ComputeScopeTag("s")};
    PageObserver& observer = publisher.observer(EventPublisher::StorageTier::kPool);
    observer.OnPageTokens(TokenHistory(prompt, kPoolOptions.page_tokens), 0, 1);
    is_present ? observer.OnPageIndexed(page) : observer.OnPageUnindexed(page);
    observer.FlushChanges();
  }

  // Requests all batches from sequence number 0, and checks that their numbers are consecutive.
  std::vector<zmq::message_t> RequestReplay(const std::string& name) {
    zmq::socket_t dealer(context_, zmq::socket_type::dealer);
    dealer.set(zmq::sockopt::rcvtimeo, 60'000);
    dealer.connect(GetEndpoint(name + "-replay"));
    dealer.send(zmq::const_buffer(), zmq::send_flags::sndmore);
    dealer.send(zmq::buffer(std::string(sizeof(uint64_t), '\0')));
    std::vector<zmq::message_t> batches;
    for (zmq::multipart_t frames; frames.recv(dealer) && !frames[3].empty();) {
      EXPECT_EQ(be64toh(*frames[2].data<uint64_t>()), batches.size());
      batches.push_back(std::move(frames[3]));
    }
    return batches;
  }

  std::string directory_ = "/tmp/kvkeep-XXXXXX";
  zmq::context_t context_;
  EngineIndex index_;
};

TEST_F(EventPublisherTest, NumbersIncreaseAcrossServersAndNewPools) {
  index_.SubscribeToEndpoint(GetEndpoint("live"));
  uint32_t token = 0;
  for (const bool is_recovered : {false, true}) {
    for (const bool has_replay : {false, true}) {
      const auto publisher = StartPublisher("live", has_replay, is_recovered);
      SetPagePresence(*publisher, ++token, true);
      ASSERT_TRUE(index_.WaitForPages({token})) << is_recovered << has_replay;
    }
  }
}

TEST_F(EventPublisherTest, LateSubscriberWithoutReplayReceivesEveryPage) {
  const auto publisher = StartPublisher("live", /*has_replay=*/true);
  SetPagePresence(*publisher, 1, true);
  while (RequestReplay("live").size() < 2) absl::SleepFor(absl::Milliseconds(2));
  index_.SubscribeToEndpoint(GetEndpoint("live"));
  EXPECT_TRUE(index_.WaitForPages({1}));
}

TEST_F(EventPublisherTest, SnapshotOfOneStreamPreservesSiblingStreamsBlocks) {
  const auto base = StartPublisher("base", /*has_replay=*/false);
  SetPagePresence(*base, 1, true);
  index_.SubscribeToEndpoint(GetEndpoint("base"));
  ASSERT_TRUE(index_.WaitForPages({1}));

  const auto adapter = StartPublisher("adapter", /*has_replay=*/false);
  SetPagePresence(*adapter, 2, true);
  index_.SubscribeToEndpoint(GetEndpoint("adapter"));
  while (index_.clear_count < 2) index_.ReadBatches();
  ASSERT_TRUE(index_.WaitForPages({1, 2}));

  const int clear_count = index_.clear_count;
  SetPagePresence(*adapter, 2, false);
  ASSERT_TRUE(index_.WaitForPages({1}));
  SetPagePresence(*adapter, 3, true);
  ASSERT_TRUE(index_.WaitForPages({1, 3}));
  adapter->StopPublishing();
  EXPECT_TRUE(index_.WaitForPages({1}));
  EXPECT_EQ(index_.clear_count, clear_count);
}

TEST_F(EventPublisherTest, ReplayOmitsTokensOfDroppedScope) {
  const auto publisher = StartPublisher("live", /*has_replay=*/true);
  const auto wait_until_replay_has_tokens = [&](bool expected) {
    const auto has_tokens = [](const zmq::message_t& batch) {
      return batch.to_string_view().contains("token_ids");
    };
    const absl::Time deadline = absl::Now() + absl::Seconds(60);
    while (std::ranges::any_of(RequestReplay("live"), has_tokens) != expected) {
      ASSERT_LT(absl::Now(), deadline);
    }
  };
  SetPagePresence(*publisher, 1, true);
  wait_until_replay_has_tokens(true);
  SetPagePresence(*publisher, 1, false);
  publisher->OnScopeDropped(ComputeScopeTag("s"));
  wait_until_replay_has_tokens(false);
  for (const zmq::message_t& batch : RequestReplay("live")) index_.ApplyBatch(batch);
  EXPECT_TRUE(index_.GetFirstTokens().empty());
}

TEST_F(EventPublisherTest, RecoveredStreamWaitsForItsAddress) {
  auto previous_publisher = StartPublisher("live", /*has_replay=*/false);
  const auto publisher = StartPublisher("live", /*has_replay=*/false, /*is_recovered=*/true);
  EXPECT_TRUE(publisher->GetStatus().problem().contains("in use"));
  SetPagePresence(*publisher, 1, true);
  previous_publisher = nullptr;
  index_.SubscribeToEndpoint(GetEndpoint("live"));
  EXPECT_TRUE(index_.WaitForPages({1}));
  EXPECT_EQ(publisher->GetStatus().problem(), "");
}

TEST_F(EventPublisherTest, RemovedSocketFileIsBoundAgain) {
  const auto publisher = StartPublisher("live", /*has_replay=*/false);
  SetPagePresence(*publisher, 1, true);
  ASSERT_TRUE(std::filesystem::remove(directory_ + "/live"));
  index_.SubscribeToEndpoint(GetEndpoint("live"));
  EXPECT_TRUE(index_.WaitForPages({1}));
}

TEST_F(EventPublisherTest, MediaIsIdentifiedByTheFirstLineOfItsDigest) {
  const auto publisher = StartPublisher("live", /*has_replay=*/false);
  index_.SubscribeToEndpoint(GetEndpoint("live"));
  SetPagePresence(*publisher, 1, true, {{2, 4, "uuid:cat\ncontent-hash"}});
  ASSERT_TRUE(index_.WaitForPages({1}));
  EXPECT_EQ(index_.last_extra_keys, R"([[["uuid:cat",2]]])");
}

}  // namespace
}  // namespace kvkeep
