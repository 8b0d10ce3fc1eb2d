#include "server/tiers/disk_executor.h"

#include <deque>
#include <optional>

#include "kernels/base/thread.h"

namespace kvkeep {

struct DiskExecutor::Task {
  Job job;
  std::optional<absl::Status> result;  // Guarded by State::mutex.
};

struct DiskExecutor::State : std::enable_shared_from_this<State> {
  absl::Status EnqueueTask(std::shared_ptr<Task> task) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex) {
    if (!has_thread) {
      KVKEEP_ASSIGN_OR_RETURN(std::thread thread,
                              StartThread([self = shared_from_this()] { self->RunTasks(); }));
      thread.detach();
      has_thread = true;
    }
    if (tasks.empty() && !is_running) progress_time = absl::Now();
    tasks.push_back(std::move(task));
    return absl::OkStatus();
  }

  void RunTasks() {
    current_state_ = this;
    const auto has_work = [this] {
      mutex.AssertReaderHeld();
      return is_orphaned || !tasks.empty();
    };
    mutex.LockWhen(absl::Condition(&has_work));
    while (!tasks.empty()) {
      const std::shared_ptr<Task> task = std::move(tasks.front());
      tasks.pop_front();
      is_running = true;
      mutex.Unlock();
      absl::Status status = task->job();
      task->job = nullptr;  // Destroying the captures may close files, which can block.
      mutex.Lock();
      task->result = std::move(status);
      is_running = false;
      progress_time = absl::Now();
      mutex.Await(absl::Condition(&has_work));
    }
    mutex.Unlock();
  }

  absl::Mutex mutex;
  std::deque<std::shared_ptr<Task>> tasks ABSL_GUARDED_BY(mutex);
  absl::Time progress_time ABSL_GUARDED_BY(mutex);
  bool has_thread ABSL_GUARDED_BY(mutex) = false;
  bool is_running ABSL_GUARDED_BY(mutex) = false;
  bool is_interrupted ABSL_GUARDED_BY(mutex) = false;
  bool is_orphaned ABSL_GUARDED_BY(mutex) = false;  // True once the executor is destroyed.
};

thread_local DiskExecutor::State* DiskExecutor::current_state_ = nullptr;

DiskExecutor::DiskExecutor() : state_(std::make_shared<State>()) {}

DiskExecutor::~DiskExecutor() {
  const absl::MutexLock lock(&state_->mutex);
  state_->is_orphaned = true;
}

absl::Status DiskExecutor::RunJob(absl::Duration timeout, Job job, CancelCheck is_cancelled) {
  const auto task = std::make_shared<Task>(std::move(job));
  const absl::MutexLock lock(&state_->mutex);
  KVKEEP_RETURN_IF_ERROR(state_->EnqueueTask(task));
  const auto should_stop = [&] {
    state_->mutex.AssertReaderHeld();
    return state_->is_interrupted || is_cancelled();
  };
  const absl::Status wait_status = WaitUntil(
      state_->mutex, [&] { return task->result.has_value(); }, state_->progress_time, timeout,
      should_stop);
  if (wait_status.ok()) return *task->result;
  std::erase(state_->tasks, task);
  return wait_status;
}

void DiskExecutor::ReleaseInBackground(std::shared_ptr<const void> object) {
  if (object == nullptr) return;
  auto task = std::make_shared<Task>([object = std::move(object)] { return absl::OkStatus(); });
  const absl::MutexLock lock(&state_->mutex);
  state_->EnqueueTask(std::move(task)).IgnoreError();  // On failure, `object` is released here.
}

void DiskExecutor::InterruptWaits() {
  const absl::MutexLock lock(&state_->mutex);
  state_->is_interrupted = true;
}

void DiskExecutor::ReportProgress() {
  if (current_state_ == nullptr) return;
  const absl::MutexLock lock(&current_state_->mutex);
  current_state_->progress_time = absl::Now();
}

}  // namespace kvkeep
