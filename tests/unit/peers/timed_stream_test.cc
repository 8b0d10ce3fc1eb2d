#include "server/peers/timed_stream.h"

#include <gtest/gtest.h>

#include <atomic>

#include "absl/synchronization/notification.h"
#include "kvkeep/v1/peer.pb.h"
#include "tests/support/status_testing.h"
#include "tests/unit/peers/in_memory_call.h"

namespace kvkeep {
namespace {

constexpr absl::Duration kLongTimeout = absl::Minutes(1);
constexpr absl::Duration kShortTimeout = absl::Milliseconds(20);

TEST(TimedStreamTest, DeliversMessagesInOrder) {
  const InMemoryCall call;
  v1::OpenLaneRequest message;
  for (const uint64_t lane_id : {1, 2, 3}) {
    message.set_lane_id(lane_id);
    ASSERT_OK(call.client()->WriteMessage(message, kLongTimeout));
  }
  for (const uint64_t lane_id : {1, 2, 3}) {
    ASSERT_OK(call.server()->ReadMessage(message, kLongTimeout));
    EXPECT_EQ(message.lane_id(), lane_id);
  }
}

TEST(TimedStreamTest, TimeoutClosesStreamAndFailsLaterOperations) {
  const InMemoryCall call;
  v1::OpenLaneRequest message;
  EXPECT_TRUE(absl::IsDeadlineExceeded(call.client()->ReadMessage(message, kShortTimeout)));
  EXPECT_TRUE(call.client()->IsClosed());
  EXPECT_TRUE(absl::IsDeadlineExceeded(call.client()->WriteMessage(message, kLongTimeout)));
}

TEST(TimedStreamTest, CancellationInterruptsBlockedRead) {
  const InMemoryCall call;
  v1::OpenLaneRequest message;
  int poll_count = 0;
  const auto is_cancelled = [&] { return ++poll_count > 2; };
  EXPECT_TRUE(absl::IsCancelled(call.client()->ReadMessage(message, kLongTimeout, is_cancelled)));
  EXPECT_TRUE(call.client()->IsClosed());
}

TEST(TimedStreamTest, IdleStreamSendsEmptyHeartbeats) {
  const InMemoryCall call;
  call.server()->SetIdleAction(TimedStream::IdleAction::kSendHeartbeat, kShortTimeout);
  for (int i = 0; i < 2; ++i) {
    v1::OpenLaneRequest message;
    message.set_lane_id(1);
    ASSERT_OK(call.client()->ReadMessage(message, kLongTimeout));
    EXPECT_EQ(message.ByteSizeLong(), 0);
  }
}

TEST(TimedStreamTest, IdleTimeoutClosesStream) {
  TimedStream stream;
  stream.SetIdleAction(TimedStream::IdleAction::kClose, kShortTimeout);
  stream.RunOperations({});
  EXPECT_TRUE(stream.IsClosed());
}

TEST(TimedStreamTest, WriteThatIgnoresCancellationDoesNotBlockCaller) {
  absl::Notification write_started;
  absl::Notification caller_returned;
  std::atomic<bool> is_call_cancelled = false;
  const auto write = [&](const grpc::ByteBuffer& /*message*/) {
    write_started.Notify();
    caller_returned.WaitForNotification();
    return absl::OkStatus();
  };
  const absl::Status status = RunWithTimedStream(
      {.write = write, .cancel = [&] { is_call_cancelled = true; }}, [&](TimedStream& stream) {
        absl::Status write_status = stream.WriteMessage(
            v1::OpenLaneRequest(), kLongTimeout, [&] { return write_started.HasBeenNotified(); });
        caller_returned.Notify();
        return write_status;
      });
  EXPECT_TRUE(absl::IsCancelled(status));
  EXPECT_TRUE(is_call_cancelled);
}

}  // namespace
}  // namespace kvkeep
