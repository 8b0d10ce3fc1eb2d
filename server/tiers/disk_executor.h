// Runs blocking file system calls on a separate thread, so that callers can time out.
#pragma once

#include <functional>
#include <memory>
#include <utility>

#include "absl/status/statusor.h"
#include "kernels/base/status_macros.h"
#include "server/base/timed_wait.h"

namespace kvkeep {

// Runs jobs one at a time, in submission order. A job can outlive its caller and the executor, so
// it must own everything that it uses. The thread starts with the first job and is never joined.
// Thread-safe.
class DiskExecutor {
 public:
  using Job = std::move_only_function<absl::Status()>;

  DiskExecutor();
  DiskExecutor(const DiskExecutor&) = delete;
  ~DiskExecutor();

  // Runs `job` and returns its status. Returns kDeadlineExceeded once the thread has made no
  // progress for `timeout`, in this job or an earlier one. A job that has not started by then never
  // runs.
  absl::Status RunJob(absl::Duration timeout, Job job, CancelCheck is_cancelled = IsNeverCancelled);

  // Like RunJob, for a `function` that returns absl::StatusOr<Value>.
  template <typename Value, typename Function>
  absl::StatusOr<Value> RunJobForValue(absl::Duration timeout, Function function,
                                       CancelCheck is_cancelled = IsNeverCancelled) {
    const auto result = std::make_shared<absl::StatusOr<Value>>();
    Job job = [result, function = std::move(function)] { return (*result = function()).status(); };
    KVKEEP_RETURN_IF_ERROR(RunJob(timeout, std::move(job), is_cancelled));
    return std::move(*result);
  }

  // Releases `object` on the executor's thread, after the queued jobs, and returns immediately. Use
  // this method for objects whose destructors can block.
  void ReleaseInBackground(std::shared_ptr<const void> object);
  // Makes current and future calls of RunJob return kCancelled.
  void InterruptWaits();
  // Restarts the timeout of the job that is running on the calling thread. Does nothing if the
  // calling thread is not an executor's thread.
  static void ReportProgress();

 private:
  struct Task;
  struct State;

  static thread_local State* current_state_;

  const std::shared_ptr<State> state_;
};

}  // namespace kvkeep
