#include "server/base/log_writer.h"

#include <poll.h>
#include <pthread.h>
#include <unistd.h>

#include <cerrno>
#include <csignal>
#include <string_view>
#include <utility>

#include "absl/time/clock.h"
#include "kernels/base/thread.h"

namespace kvkeep {
namespace {

constexpr absl::Duration kSynchronousWriteTimeout = absl::Milliseconds(100);

// Returns true once a write to `fd` would make progress or fail. A regular file is always writable.
bool WaitUntilWritable(int fd, int timeout_ms) {
  pollfd watched = {fd, POLLOUT};
  return poll(&watched, 1, timeout_ms) > 0;
}

// Blocks until `text` is written. An error, such as EPIPE or ENOSPC, discards the rest of `text`.
void WriteFully(int fd, std::string_view text) {
  while (!text.empty()) {
    if (const ssize_t bytes = write(fd, text.data(), text.size()); bytes > 0) {
      text.remove_prefix(bytes);
    } else if (bytes < 0 && errno == EAGAIN) {
      WaitUntilWritable(fd, /*timeout_ms=*/-1);
    } else if (bytes == 0 || errno != EINTR) {
      return;
    }
  }
}

}  // namespace

LogWriter::~LogWriter() {
  std::thread thread;
  {
    const absl::MutexLock lock(&mutex_);
    is_stopping_ = true;
    thread = std::move(thread_);
  }
  if (thread.joinable()) thread.join();
}

void LogWriter::WriteLine(std::string line) {
  const bool is_writable = WaitUntilWritable(options_.fd, /*timeout_ms=*/0);
  const absl::MutexLock lock(&mutex_);
  if (dropped_line_count_ > 0 ||
      (!queue_.empty() && queued_bytes_ + line.size() > options_.max_queued_bytes)) {
    ++dropped_line_count_;
    StartThreadOrWriteInline();
    return;
  }
  EnqueueLine(std::move(line));
  is_stalled_ |= !is_writable;
  if (!StartThreadOrWriteInline() || is_stalled_) return;
  const uint64_t line_number = written_line_count_ + queue_.size();
  const auto is_written = [&]() ABSL_SHARED_LOCKS_REQUIRED(mutex_) {
    return written_line_count_ >= line_number;
  };
  if (!mutex_.AwaitWithTimeout(absl::Condition(&is_written), kSynchronousWriteTimeout)) {
    is_stalled_ = true;
  }
}

bool LogWriter::FlushLines(absl::Duration timeout) {
  const absl::MutexLock lock(&mutex_);
  if (queue_.empty() || !StartThreadOrWriteInline()) return queue_.empty();
  const auto is_empty = [this]() ABSL_SHARED_LOCKS_REQUIRED(mutex_) { return queue_.empty(); };
  return mutex_.AwaitWithDeadline(absl::Condition(&is_empty), write_start_time_ + timeout);
}

void LogWriter::EnqueueLine(std::string line) {
  if (queue_.empty()) write_start_time_ = absl::Now();
  queued_bytes_ += line.size();
  queue_.push_back(std::move(line));
}

void LogWriter::PopWrittenLine() {
  queued_bytes_ -= queue_.front().size();
  queue_.pop_front();
  ++written_line_count_;
  write_start_time_ = absl::Now();
  if (dropped_line_count_ > 0 && queued_bytes_ <= options_.max_queued_bytes / 2) {
    EnqueueLine(options_.format_drop_notice(std::exchange(dropped_line_count_, 0)));
  }
  if (queue_.empty()) is_stalled_ = false;
}

bool LogWriter::StartThreadOrWriteInline() {
  if (thread_.joinable()) return true;
  // The new thread inherits the signal mask.
  sigset_t all_signals;
  sigset_t previous_mask;
  sigfillset(&all_signals);
  pthread_sigmask(SIG_SETMASK, &all_signals, &previous_mask);
  absl::StatusOr<std::thread> thread = StartThread([this] { RunWriteLoop(); });
  pthread_sigmask(SIG_SETMASK, &previous_mask, nullptr);
  if (thread.ok()) {
    thread_ = *std::move(thread);
    return true;
  }
  while (!queue_.empty() && WaitUntilWritable(options_.fd, /*timeout_ms=*/0)) {
    WriteFully(options_.fd, queue_.front());
    PopWrittenLine();
  }
  return false;
}

void LogWriter::RunWriteLoop() {
  pthread_setname_np(pthread_self(), "log");
  const auto has_work = [this]() ABSL_SHARED_LOCKS_REQUIRED(mutex_) {
    return is_stopping_ || !queue_.empty();
  };
  while (true) {
    std::string line;
    {
      const absl::MutexLock lock(&mutex_, absl::Condition(&has_work));
      if (queue_.empty()) return;
      line = queue_.front();
    }
    // One write for each line keeps the lines of the keeper and the server from interleaving.
    WriteFully(options_.fd, line);
    const absl::MutexLock lock(&mutex_);
    PopWrittenLine();
  }
}

}  // namespace kvkeep
