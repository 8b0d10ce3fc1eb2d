// Runs the daemon's own kernels on one device: daemon launches, and row reads and writes.
#pragma once

#include <cstdint>
#include <memory>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"
#include "absl/types/span.h"
#include "kernels/device/device.h"
#include "server/base/timed_wait.h"

namespace kvkeep {

// Owns one stream and its buffers, which one caller uses at a time. Thread-safe.
class DeviceExecutor {
 public:
  // Exclusive access to the stream and the buffers, for the duration of RunAndSynchronize.
  class ExecutionContext {
   public:
    Device& device() const { return executor_.device_; }
    Stream stream() const { return {executor_.stream_.data()}; }
    // Returns the word in which kernels report invalid indices.
    Tensor GetErrorFlag() const;

    // Copies `words` to the device. The result is valid until the next call of this function.
    absl::StatusOr<Tensor> UploadIndices(absl::Span<const int32_t> words);
    // Returns uninitialized device memory, which is valid until the next call of this function.
    absl::StatusOr<Tensor> AllocateScratch(DType dtype, absl::Span<const int64_t> shape);

   private:
    friend class DeviceExecutor;
    explicit ExecutionContext(DeviceExecutor& executor) : executor_(executor) {}

    // Reallocates `buffer` if it is smaller than `bytes`, and then does not keep its contents.
    absl::Status ReserveBuffer(DeviceResource& buffer, int64_t bytes);

    DeviceExecutor& executor_;
  };

  static absl::StatusOr<std::unique_ptr<DeviceExecutor>> Create(DeviceId device_id);

  Device& device() const { return device_; }

  // Calls `enqueue_work` and blocks until the stream is idle. Returns the error of `enqueue_work`,
  // or else the error that a kernel reported. Aborts the process if the GPU context has failed.
  //
  // Returns kCancelled, without calling `enqueue_work`, if `is_cancelled` returns true while
  // another caller is using the stream. Enqueued work cannot be cancelled. REQUIRES: no pool's
  // `state_mutex` is held.
  absl::Status RunAndSynchronize(absl::FunctionRef<absl::Status(ExecutionContext&)> enqueue_work,
                                 CancelCheck is_cancelled = IsNeverCancelled)
      ABSL_LOCKS_EXCLUDED(mutex_);

 private:
  explicit DeviceExecutor(Device& device) : device_(device) {}

  Device& device_;
  // Callers wait on `is_busy_` instead of on a mutex, because a mutex wait cannot be cancelled.
  absl::Mutex mutex_;
  bool is_busy_ ABSL_GUARDED_BY(mutex_) = false;
  // Only the caller that has set `is_busy_` uses the stream, the error flag and the buffers.
  DeviceResource stream_;
  DeviceResource error_flag_;
  DeviceResource index_buffer_;
  DeviceResource scratch_buffer_;
};

}  // namespace kvkeep
