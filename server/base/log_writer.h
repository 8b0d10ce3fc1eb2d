// Writes lines to a descriptor that may block, without blocking the threads that produce them.
#pragma once

#include <cstdint>
#include <deque>
#include <functional>
#include <string>
#include <thread>

#include "absl/synchronization/mutex.h"
#include "absl/time/time.h"

namespace kvkeep {

// A bounded queue of lines, and a thread that writes them in order. The thread starts when the
// first line is queued, and blocks all signals so that it never consumes a signal that the process
// reads from a signalfd. Thread-safe.
class LogWriter {
 public:
  struct Options {
    int fd = -1;  // Not owned.
    size_t max_queued_bytes = 1 << 20;
    // Returns the line that is written in place of `line_count` dropped lines.
    std::function<std::string(int64_t line_count)> format_drop_notice;
  };

  explicit LogWriter(Options options) : options_(std::move(options)) {}
  // Blocks until the queue is empty, so destroy the writer only if `fd` accepts writes.
  ~LogWriter();

  // Queues `line`, or drops it if the queue is full. If `fd` is writable and not stalled, it also
  // waits until the line is written, so that a crash does not lose it. That wait has a timeout of
  // 100 ms, after which `fd` counts as stalled until the queue is empty.
  void WriteLine(std::string line) ABSL_LOCKS_EXCLUDED(mutex_);

  // Waits until the queue is empty, and returns false on timeout. `timeout` is measured from the
  // start of the current write, `write_start_time_`.
  bool FlushLines(absl::Duration timeout) ABSL_LOCKS_EXCLUDED(mutex_);

 private:
  void EnqueueLine(std::string line) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  // Removes the first line, and queues the drop notice once the queue is at most half full.
  void PopWrittenLine() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  // Starts the writer thread unless it exists. If thread creation fails, e.g. at the thread limit,
  // writes queued lines on the calling thread while `fd` is writable. Returns whether the writer
  // thread exists.
  bool StartThreadOrWriteInline() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void RunWriteLoop() ABSL_LOCKS_EXCLUDED(mutex_);

  const Options options_;

  absl::Mutex mutex_;
  // A line stays in the queue while it is being written.
  std::deque<std::string> queue_ ABSL_GUARDED_BY(mutex_);
  size_t queued_bytes_ ABSL_GUARDED_BY(mutex_) = 0;
  uint64_t written_line_count_ ABSL_GUARDED_BY(mutex_) = 0;
  // The number of lines dropped since the last drop notice.
  int64_t dropped_line_count_ ABSL_GUARDED_BY(mutex_) = 0;
  // The time at which `queue_.front()` reached the front of the queue.
  absl::Time write_start_time_ ABSL_GUARDED_BY(mutex_);
  bool is_stalled_ ABSL_GUARDED_BY(mutex_) = false;
  bool is_stopping_ ABSL_GUARDED_BY(mutex_) = false;
  std::thread thread_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace kvkeep
