// A bounded queue of background tasks. Its threads start when they are first needed. Thread-safe.
#pragma once

#include <deque>
#include <functional>
#include <thread>
#include <vector>

#include "absl/synchronization/mutex.h"
#include "absl/time/time.h"

namespace kvkeep {

class TaskQueue {
 public:
  TaskQueue(size_t max_threads, size_t max_queued_tasks)
      : max_threads_(max_threads), max_queued_tasks_(max_queued_tasks) {}
  ~TaskQueue() { StopThreads(); }

  size_t max_threads() const { return max_threads_; }

  // Queues `task`. Returns false if the queue is full or stopped, or if it has no thread and cannot
  // start one.
  bool SubmitTask(std::function<void()> task) ABSL_LOCKS_EXCLUDED(mutex_);

  bool has_thread() ABSL_LOCKS_EXCLUDED(mutex_);

  // Blocks the calling task for `duration`. Returns false as soon as StopThreads is called, in
  // which case the task should return.
  bool SleepUnlessStopped(absl::Duration duration) ABSL_LOCKS_EXCLUDED(mutex_);

  // Waits for the running tasks. Tasks that have not started never run.
  void StopThreads() ABSL_LOCKS_EXCLUDED(mutex_);

 private:
  void RunWorkerLoop() ABSL_LOCKS_EXCLUDED(mutex_);

  const size_t max_threads_;
  const size_t max_queued_tasks_;

  absl::Mutex mutex_;
  std::deque<std::function<void()>> queue_ ABSL_GUARDED_BY(mutex_);
  std::vector<std::thread> threads_ ABSL_GUARDED_BY(mutex_);
  size_t running_count_ ABSL_GUARDED_BY(mutex_) = 0;
  bool is_stopping_ ABSL_GUARDED_BY(mutex_) = false;
};

}  // namespace kvkeep
