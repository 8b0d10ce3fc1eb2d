// An int32 array that is written on the host and replicated on the device by incremental uploads.
// On the cpu device the two copies are the same memory. Internal; not thread-safe.
#pragma once

#include <cstdint>
#include <memory>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "kernels/device/device.h"
#include "kernels/step/step_prologue_epilogue.h"

namespace kvkeep::client {

class StagedDeviceArray {
 public:
  // Creates an array of `word_count` zeros.
  static absl::StatusOr<std::unique_ptr<StagedDeviceArray>> Create(Device& device,
                                                                   int64_t word_count);

  int32_t* host() const { return host_memory_.as<int32_t>(); }
  int32_t* device() const {
    return (device_memory_.data() ? device_memory_ : host_memory_).as<int32_t>();
  }

  // Includes `word_count` words, starting at `offset`, in the next upload.
  void MarkWordsChanged(int64_t offset, int64_t word_count);

  // Enqueues the upload of the changed words and of `lists` on `stream`. Sets `device_lists` to the
  // device copies of `lists`, which are valid until the next call. The host's words may be modified
  // as soon as this returns.
  absl::Status UploadChanges(absl::Span<const absl::Span<const int32_t>> lists,
                             absl::Span<Tensor> device_lists, Stream stream);

  // After each upload, the stream must eventually store upload_count() in
  // *completed_upload_count(), which allows the upload's staging buffer to be reused.
  int32_t upload_count() const { return upload_count_; }
  int32_t* completed_upload_count() const { return completed_upload_count_.as<int32_t>(); }

 private:
  struct PendingCopy {
    int32_t* destination;
    const int32_t* source;
    int64_t word_count;
  };
  struct StagingBuffer {
    DeviceResource memory;
    uint32_t upload_number = 0;
  };

  explicit StagedDeviceArray(Device& device) : device_(device) {}

  absl::StatusOr<char*> AcquireStagingBuffer(int64_t bytes, Stream stream);

  Device& device_;
  DeviceResource host_memory_;
  DeviceResource device_memory_;
  DeviceResource list_memory_;
  DeviceResource completed_upload_count_;
  uint32_t upload_count_ = 0;
  std::vector<PendingCopy> pending_copies_;
  std::vector<StagingBuffer> staging_buffers_;
};

}  // namespace kvkeep::client
