#include "server/base/log_writer.h"

#include <fcntl.h>
#include <gtest/gtest.h>
#include <poll.h>
#include <sys/signalfd.h>
#include <unistd.h>

#include <array>
#include <csignal>
#include <string>

#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"
#include "kernels/base/fd.h"
#include "server/base/log.h"

namespace kvkeep {
namespace {

class LogWriterTest : public testing::Test {
 protected:
  LogWriterTest() {
    std::array<int, 2> ends = {};
    EXPECT_EQ(pipe2(ends.data(), O_CLOEXEC), 0);
    read_end_ = Fd(ends[0]);
    write_end_ = Fd(ends[1]);
  }

  LogWriter CreateWriter(size_t max_queued_bytes) const {
    return LogWriter({write_end_.get(), max_queued_bytes, [](int64_t line_count) {
                        return absl::StrCat("dropped ", line_count, "\n");
                      }});
  }

  // Fills the pipe's buffer, and returns the number of bytes written.
  size_t FillPipe() const {
    const std::string filler(fcntl(write_end_.get(), F_GETPIPE_SZ), '.');
    EXPECT_EQ(write(write_end_.get(), filler.data(), filler.size()), std::ssize(filler));
    return filler.size();
  }

  std::string ReadPipe(size_t max_bytes) const {
    pollfd watched = {read_end_.get(), POLLIN};
    if (poll(&watched, 1, /*timeout=*/0) <= 0) return "";
    std::string text(max_bytes, '\0');
    text.resize(read(read_end_.get(), text.data(), text.size()));
    return text;
  }

  Fd read_end_;
  Fd write_end_;
};

TEST_F(LogWriterTest, WritesLinesInOrder) {
  LogWriter writer = CreateWriter(/*max_queued_bytes=*/100);
  writer.WriteLine("first\n");
  writer.WriteLine("second\n");
  ASSERT_TRUE(writer.FlushLines(absl::Seconds(30)));
  EXPECT_EQ(ReadPipe(100), "first\nsecond\n");
}

TEST_F(LogWriterTest, FullPipeDropsLinesBeyondQueueLimitAndReportsTheirCount) {
  const size_t filler_bytes = FillPipe();
  LogWriter writer = CreateWriter(/*max_queued_bytes=*/6);
  for (int index = 0; index < 1000; ++index) writer.WriteLine(absl::StrCat(index, "\n"));
  EXPECT_FALSE(writer.FlushLines(absl::Milliseconds(10)));

  ASSERT_EQ(ReadPipe(filler_bytes).size(), filler_bytes);
  ASSERT_TRUE(writer.FlushLines(absl::Seconds(30)));
  writer.WriteLine("resumed\n");
  ASSERT_TRUE(writer.FlushLines(absl::Seconds(30)));
  EXPECT_EQ(ReadPipe(100), "0\n1\n2\ndropped 997\nresumed\n");
}

TEST_F(LogWriterTest, FullNonBlockingPipeLosesNoQueuedLine) {
  const size_t filler_bytes = FillPipe();
  ASSERT_EQ(fcntl(write_end_.get(), F_SETFL, O_NONBLOCK), 0);
  LogWriter writer = CreateWriter(/*max_queued_bytes=*/100);
  writer.WriteLine("queued\n");
  EXPECT_FALSE(writer.FlushLines(absl::Milliseconds(50)));
  ASSERT_EQ(ReadPipe(filler_bytes).size(), filler_bytes);
  ASSERT_TRUE(writer.FlushLines(absl::Seconds(30)));
  EXPECT_EQ(ReadPipe(100), "queued\n");
}

TEST(LogDeathTest, WriterThreadLeavesSignalsToSignalFd) {
  const auto receive_signal = [] {
    LogInfo("starts the writer thread while SIGTERM is unblocked");
    sigset_t signals;
    sigemptyset(&signals);
    sigaddset(&signals, SIGTERM);
    pthread_sigmask(SIG_BLOCK, &signals, nullptr);
    kill(getpid(), SIGTERM);
    signalfd_siginfo info = {};
    _exit(read(signalfd(-1, &signals, 0), &info, sizeof(info)) == sizeof(info) ? 0 : 1);
  };
  EXPECT_EXIT(receive_signal(), testing::ExitedWithCode(0), "starts the writer thread");
}

TEST(LogDeathTest, DieIfFailedLogsBeforeAborting) {
  const auto fail_device = [] {
    std::signal(SIGABRT, SIG_DFL);  // AddressSanitizer's handler would report the expected abort.
    DieIfFailed("cuda:0", absl::InternalError("sticky error"));
  };
  EXPECT_EXIT(fail_device(), testing::KilledBySignal(SIGABRT),
              "\\[kvkeepd\\] \\[warning\\] fatal error on cuda:0: sticky error");
}

}  // namespace
}  // namespace kvkeep
