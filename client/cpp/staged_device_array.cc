#include "client/cpp/staged_device_array.h"

#include <algorithm>
#include <atomic>
#include <bit>

#include "kernels/base/status_macros.h"

namespace kvkeep::client {
namespace {

constexpr size_t kMaxStagingBufferCount = 16;
// Growing the buffers synchronizes the GPU, so their initial sizes are enough for most steps.
constexpr int64_t kInitialBufferBytes = 1 << 20;
constexpr size_t kInitialStagingBufferCount = 4;

int64_t RoundUpCapacity(int64_t bytes) {
  return std::bit_ceil<uint64_t>(std::max(bytes, kInitialBufferBytes));
}

}  // namespace

absl::StatusOr<std::unique_ptr<StagedDeviceArray>> StagedDeviceArray::Create(Device& device,
                                                                             int64_t word_count) {
  std::unique_ptr<StagedDeviceArray> array(new StagedDeviceArray(device));
  KVKEEP_ASSIGN_OR_RETURN(array->host_memory_,
                          GetCpuDevice().AllocateMemory(word_count * sizeof(int32_t)));
  KVKEEP_ASSIGN_OR_RETURN(array->completed_upload_count_,
                          device.AllocatePinnedMemory(sizeof(int32_t)));
  if (device.id().is_cuda()) {
    KVKEEP_ASSIGN_OR_RETURN(array->device_memory_,
                            device.AllocateMemory(word_count * sizeof(int32_t)));
    KVKEEP_ASSIGN_OR_RETURN(array->list_memory_, device.AllocateMemory(kInitialBufferBytes));
    array->staging_buffers_.resize(kInitialStagingBufferCount);
    for (StagingBuffer& staging : array->staging_buffers_) {
      KVKEEP_ASSIGN_OR_RETURN(staging.memory, device.AllocatePinnedMemory(kInitialBufferBytes));
    }
  }
  return array;
}

void StagedDeviceArray::MarkWordsChanged(int64_t offset, int64_t word_count) {
  if (device() != host() && word_count > 0) {
    pending_copies_.push_back({device() + offset, host() + offset, word_count});
  }
}

// An earlier upload may still be queued behind a slow kernel, so its buffer must not be reused.
absl::StatusOr<char*> StagedDeviceArray::AcquireStagingBuffer(int64_t bytes, Stream stream) {
  const uint32_t in_flight_count =
      upload_count_ - std::atomic_ref(*completed_upload_count()).load();
  auto staging = std::find_if(staging_buffers_.begin(), staging_buffers_.end(),
                              [&](const StagingBuffer& buffer) {
                                return upload_count_ - buffer.upload_number >= in_flight_count;
                              });
  if (staging == staging_buffers_.end() && staging_buffers_.size() < kMaxStagingBufferCount) {
    staging = staging_buffers_.emplace(staging);
  } else if (staging == staging_buffers_.end()) {
    KVKEEP_RETURN_IF_ERROR(device_.SynchronizeStream(stream));
    staging = staging_buffers_.begin();
  }
  if (staging->memory.bytes() < bytes) {
    KVKEEP_ASSIGN_OR_RETURN(staging->memory, device_.AllocatePinnedMemory(RoundUpCapacity(bytes)));
  }
  staging->upload_number = ++upload_count_;
  return staging->memory.as<char>();
}

absl::Status StagedDeviceArray::UploadChanges(absl::Span<const absl::Span<const int32_t>> lists,
                                              absl::Span<Tensor> device_lists, Stream stream) {
  const bool is_cuda = device_.id().is_cuda();
  int64_t list_bytes = 0;
  for (const auto& list : lists) list_bytes += list.size() * sizeof(int32_t);
  if (is_cuda && list_bytes > list_memory_.bytes()) {
    KVKEEP_RETURN_IF_ERROR(device_.SynchronizeStream(stream));
    KVKEEP_ASSIGN_OR_RETURN(list_memory_, device_.AllocateMemory(RoundUpCapacity(list_bytes)));
  }
  const size_t change_count = pending_copies_.size();
  int32_t* next_list_word = list_memory_.as<int32_t>();
  for (size_t i = 0; i < lists.size(); ++i) {
    const int64_t words = lists[i].size();
    device_lists[i] =
        Tensor::Dense(is_cuda ? next_list_word : const_cast<int32_t*>(lists[i].data()),
                      DType::kInt32, device_.id(), {words});
    if (!is_cuda) continue;
    pending_copies_.push_back({next_list_word, lists[i].data(), words});
    next_list_word += words;
  }
  if (!is_cuda) return absl::OkStatus();

  int64_t range_count = 0;
  int64_t word_count = 0;
  for (const PendingCopy& copy : pending_copies_) {
    range_count += (copy.word_count + UploadRange::kMaxWords - 1) / UploadRange::kMaxWords;
    word_count += copy.word_count;
  }
  const absl::StatusOr<char*> staging = AcquireStagingBuffer(
      range_count * sizeof(UploadRange) + word_count * sizeof(int32_t), stream);
  absl::Status status = staging.status();
  if (status.ok()) {
    auto* const ranges = reinterpret_cast<UploadRange*>(*staging);
    auto* const words = reinterpret_cast<int32_t*>(ranges + range_count);
    UploadRange* range = ranges;
    int32_t word_index = 0;
    for (const PendingCopy& copy : pending_copies_) {
      std::copy_n(copy.source, copy.word_count, words + word_index);
      for (int32_t copied_count = 0; copied_count < copy.word_count;
           copied_count += UploadRange::kMaxWords) {
        *range++ = {copy.destination + copied_count, word_index + copied_count,
                    std::min<int32_t>(UploadRange::kMaxWords, copy.word_count - copied_count)};
      }
      word_index += copy.word_count;
    }
    status = LaunchStepPrologue(ranges, range_count, words, device_.id(), stream);
  }
  // After an error, the changes remain pending.
  pending_copies_.resize(status.ok() ? 0 : change_count);
  return status;
}

}  // namespace kvkeep::client
