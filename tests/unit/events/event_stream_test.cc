#include "server/events/event_stream.h"

#include <endian.h>
#include <gmock/gmock.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <sys/un.h>

#include <filesystem>
#include <fstream>
#include <zmq_addon.hpp>

#include "absl/time/clock.h"
#include "kernels/base/fd.h"
#include "server/events/zmq_context.h"
#include "tests/support/status_testing.h"

namespace kvkeep::events {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;

class EventStreamTest : public testing::Test {
 protected:
  void SetUp() override { ASSERT_NE(mkdtemp(directory_.data()), nullptr); }
  void TearDown() override { std::filesystem::remove_all(directory_); }

  std::string GetEndpoint(const char* name) const { return "ipc://" + directory_ + "/" + name; }

  zmq::socket_t ConnectSocket(zmq::socket_type type, const char* name) {
    zmq::socket_t socket(context_, type);
    socket.set(zmq::sockopt::linger, 0);
    socket.set(zmq::sockopt::rcvhwm, 1);
    socket.connect(GetEndpoint(name));
    return socket;
  }

  // Returns the batches from `start`, followed by "incomplete" if some were missing, or else
  // "complete".
  std::vector<std::string> RequestReplay(EventStream& stream, uint64_t start) {
    zmq::socket_t dealer = ConnectSocket(zmq::socket_type::dealer, "replay");
    start = htobe64(start);
    dealer.send(zmq::str_buffer("not a request"));
    dealer.send(zmq::const_buffer(), zmq::send_flags::sndmore);
    dealer.send(zmq::buffer(&start, sizeof(start)));
    std::vector<std::string> batches;
    for (bool has_missed_batches = false;;) {
      has_missed_batches |= stream.ServeSubscribers(-1, absl::Milliseconds(1));
      zmq::multipart_t frames;
      if (!frames.recv(dealer, ZMQ_DONTWAIT)) continue;
      batches.push_back(frames.at(3).to_string());
      if (!batches.back().empty()) continue;
      batches.back() = has_missed_batches ? "incomplete" : "complete";
      return batches;
    }
  }

  std::string directory_ = "/tmp/kvkeep-XXXXXX";
  zmq::context_t context_;
};

TEST_F(EventStreamTest, ReplaysBatchesWithinHistoryLimits) {
  ASSERT_OK_AND_ASSIGN(const auto stream,
                       EventStream::Open({GetEndpoint("live"), GetEndpoint("replay"), "topic",
                                          /*history_batches=*/3,
                                          /*history_bytes=*/6}));
  for (const char* batch : {"a", "b", "c"}) stream->SendBatch(batch);
  EXPECT_THAT(RequestReplay(*stream, 0), ElementsAre("a", "b", "c", "complete"));
  stream->SendBatch("d");
  EXPECT_THAT(RequestReplay(*stream, 0), ElementsAre("b", "c", "d", "incomplete"));
  EXPECT_THAT(RequestReplay(*stream, 3), ElementsAre("d", "complete"));
  EXPECT_THAT(RequestReplay(*stream, UINT64_MAX), ElementsAre("complete"));
  stream->SendBatch("eeeee");
  EXPECT_THAT(RequestReplay(*stream, 2), ElementsAre("d", "eeeee", "incomplete"));
}

TEST_F(EventStreamTest, StalledSubscriberDoesNotBlockSending) {
  ASSERT_OK_AND_ASSIGN(
      auto stream, EventStream::Open({GetEndpoint("live"), "", "topic", /*history_batches=*/4}));
  zmq::socket_t subscriber = ConnectSocket(zmq::socket_type::sub, "live");
  subscriber.set(zmq::sockopt::subscribe, "");
  while (!stream->ServeSubscribers(-1, absl::Seconds(1))) {
  }
  const std::string batch(64 << 10, 'x');
  for (int i = 0; i < 1000; ++i) stream->SendBatch(batch);
  stream = nullptr;
  EXPECT_EQ(zmq::multipart_t(subscriber).popstr(), "topic");
}

TEST_F(EventStreamTest, ReplacesOnlyStaleSocketFiles) {
  std::ofstream(directory_ + "/file") << "mine";
  EXPECT_THAT(EventStream::Open({GetEndpoint("file")}).status().ToString(),
              HasSubstr("is not a socket"));
  EXPECT_EQ(std::filesystem::file_size(directory_ + "/file"), 4);
  {
    const auto first = EventStream::Open({GetEndpoint("live")});
    ASSERT_OK(first.status());
    EXPECT_THAT(EventStream::Open({GetEndpoint("live")}).status().ToString(), HasSubstr("in use"));
  }
  EXPECT_OK(EventStream::Open({GetEndpoint("live")}).status());
}

// Lowers RLIMIT_NOFILE for the object's lifetime, so that `free_count` descriptors remain free.
class ScopedDescriptorLimit {
 public:
  explicit ScopedDescriptorLimit(int free_count) {
    getrlimit(RLIMIT_NOFILE, &original_);
    const rlimit lowered = {256, original_.rlim_max};
    setrlimit(RLIMIT_NOFILE, &lowered);
    while (fillers_.emplace_back(dup(STDERR_FILENO)).valid()) {
    }
    fillers_.resize(fillers_.size() - 1 - free_count);
  }
  ~ScopedDescriptorLimit() { setrlimit(RLIMIT_NOFILE, &original_); }

 private:
  rlimit original_ = {};
  std::vector<Fd> fillers_;
};

TEST_F(EventStreamTest, OpenSucceedsOrFailsCleanlyWithAnyNumberOfFreeDescriptors) {
  ASSERT_OK(GetZmqContext().status());
  for (int free_count = 0; free_count <= 12; ++free_count) {
    const ScopedDescriptorLimit limit(free_count);
    const absl::Status status =
        EventStream::Open({GetEndpoint("live"), GetEndpoint("replay")}).status();
    if (free_count == 0) {
      EXPECT_TRUE(absl::IsResourceExhausted(status)) << status;
    }
    if (free_count == 12) {
      EXPECT_OK(status);
    }
  }
}

TEST_F(EventStreamTest, SubscriberIsRejectedAtTheDescriptorLimit) {
  ASSERT_OK_AND_ASSIGN(const auto stream, EventStream::Open({GetEndpoint("live")}));
  sockaddr_un address = {.sun_family = AF_UNIX};
  (directory_ + "/live").copy(address.sun_path, sizeof(address.sun_path) - 1);
  const auto connect_subscriber = [&](const Fd& subscriber) {
    return connect(subscriber.get(), reinterpret_cast<sockaddr*>(&address), sizeof(address));
  };
  char byte = 0;
  for (const int free_count : {0, 4}) {
    const Fd subscriber(socket(AF_UNIX, SOCK_STREAM, 0));
    const ScopedDescriptorLimit limit(free_count);
    ASSERT_EQ(connect_subscriber(subscriber), 0);
    if (free_count > 0) {
      EXPECT_EQ(read(subscriber.get(), &byte, 1), 0);
    } else {
      absl::SleepFor(absl::Milliseconds(100));  // accept fails with EMFILE during the sleep.
    }
  }
  const Fd subscriber(socket(AF_UNIX, SOCK_STREAM, 0));
  ASSERT_EQ(connect_subscriber(subscriber), 0);
  EXPECT_EQ(read(subscriber.get(), &byte, 1), 1);  // The first byte of the ZMTP greeting.
}

}  // namespace
}  // namespace kvkeep::events
