#include "server/base/task_queue.h"

#include <utility>

#include "kernels/base/thread.h"

namespace kvkeep {

bool TaskQueue::SubmitTask(std::function<void()> task) {
  const absl::MutexLock lock(&mutex_);
  if (is_stopping_ || queue_.size() >= max_queued_tasks_) return false;
  if (queue_.size() + running_count_ >= threads_.size() && threads_.size() < max_threads_) {
    absl::StatusOr<std::thread> thread = StartThread([this] { RunWorkerLoop(); });
    if (thread.ok()) threads_.push_back(*std::move(thread));
  }
  if (threads_.empty()) return false;
  queue_.push_back(std::move(task));
  return true;
}

bool TaskQueue::has_thread() {
  const absl::MutexLock lock(&mutex_);
  return !threads_.empty();
}

bool TaskQueue::SleepUnlessStopped(absl::Duration duration) {
  const absl::MutexLock lock(&mutex_);
  return !mutex_.AwaitWithTimeout(absl::Condition(&is_stopping_), duration);
}

void TaskQueue::StopThreads() {
  std::vector<std::thread> threads;
  {
    const absl::MutexLock lock(&mutex_);
    is_stopping_ = true;
    threads.swap(threads_);
  }
  for (std::thread& thread : threads) thread.join();
}

void TaskQueue::RunWorkerLoop() {
  const auto has_work = [this]() ABSL_SHARED_LOCKS_REQUIRED(mutex_) {
    return is_stopping_ || !queue_.empty();
  };
  const absl::MutexLock lock(&mutex_);
  while (true) {
    mutex_.Await(absl::Condition(&has_work));
    if (is_stopping_) return;
    std::function<void()> task = std::move(queue_.front());
    queue_.pop_front();
    ++running_count_;
    mutex_.Unlock();
    task();
    task = nullptr;  // The destructors of the task's captures may take other locks.
    mutex_.Lock();
    --running_count_;
  }
}

}  // namespace kvkeep
