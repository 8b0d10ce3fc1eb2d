// A leader/follower thread pool for one completion queue. Only one thread polls at a time, and it
// runs each task inline, so a short task costs no context switch. Before a task that is known to be
// slow, the poller hands polling off to another thread. If a task blocks unexpectedly, a monitor
// replaces the poller within 10 ms. Thread-safe.
#pragma once

#include <atomic>
#include <cstdint>
#include <functional>

#include "absl/status/status.h"
#include "absl/synchronization/mutex.h"

namespace kvkeep {

class PollingThreadPool {
 public:
  // Runs the monitor on the calling thread. `poll` is called on each thread that becomes the
  // poller, and returns once that thread has been replaced.
  [[noreturn]] void RunMonitor(std::function<void()> poll);

  // Makes another thread the poller. If no thread is available, it fails and changes nothing.
  // REQUIRES: the calling thread is the poller.
  absl::Status HandOffPolling() ABSL_LOCKS_EXCLUDED(mutex_);

  // Starts a task during which the monitor may replace the poller. Returns the value to pass to
  // EndMonitoredTask. REQUIRES: the calling thread is the poller.
  uint32_t BeginMonitoredTask();
  // Returns whether the calling thread is still the poller.
  bool EndMonitoredTask(uint32_t task_epoch);

  // Returns whether a task that the monitor detected as blocked is still running. Other tasks may
  // then block on the same lock, so the poller should call HandOffPolling before running a task.
  bool HasBlockedTask() const { return blocked_count_ > 0; }

 private:
  absl::Status StartIdleThread() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void WakeIdleThread() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void RunPollingThread() ABSL_LOCKS_EXCLUDED(mutex_);
  // Replaces the poller if it is still in the task that `task_epoch` identifies.
  void ReplaceBlockedPoller(uint32_t task_epoch) ABSL_LOCKS_EXCLUDED(mutex_);

  std::function<void()> poll_;  // Set before the first thread starts.
  // A counter that is incremented when a monitored task begins, and again when the task ends or its
  // poller is replaced, so the value is odd during a task.
  std::atomic<uint32_t> task_epoch_ = 0;
  std::atomic<int> blocked_count_ = 0;

  absl::Mutex mutex_;
  absl::CondVar poller_needed_signal_;
  bool is_poller_needed_ ABSL_GUARDED_BY(mutex_) = false;
  int idle_count_ ABSL_GUARDED_BY(mutex_) = 0;
};

}  // namespace kvkeep
