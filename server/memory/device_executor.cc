#include "server/memory/device_executor.h"

#include <bit>
#include <utility>

#include "kernels/base/status_macros.h"
#include "kernels/ops/error_flag.h"
#include "server/base/log.h"
#include "server/keeper/status_page.h"

namespace kvkeep {

absl::StatusOr<std::unique_ptr<DeviceExecutor>> DeviceExecutor::Create(DeviceId device_id) {
  // The initial buffer sizes, which suffice for most requests. The buffers are preallocated,
  // because an engine may later use all free device memory.
  constexpr int64_t kIndexBufferBytes = 2 << 20;
  constexpr int64_t kScratchBufferBytes = 8 << 20;
  KVKEEP_ASSIGN_OR_RETURN(Device* const device, Device::Open(device_id));
  if (device->is_exclusive()) {
    return FailedPrecondition(
        "the device is in exclusive-process compute mode, so an engine cannot share it with the "
        "daemon; run `nvidia-smi --compute-mode=DEFAULT`");
  }
  std::unique_ptr<DeviceExecutor> executor(new DeviceExecutor(*device));
  KVKEEP_ASSIGN_OR_RETURN(executor->stream_, device->CreateStream());
  KVKEEP_ASSIGN_OR_RETURN(executor->error_flag_, device->AllocatePinnedMemory(sizeof(int32_t)));
  KVKEEP_ASSIGN_OR_RETURN(executor->index_buffer_, device->AllocateMemory(kIndexBufferBytes));
  KVKEEP_ASSIGN_OR_RETURN(executor->scratch_buffer_, device->AllocateMemory(kScratchBufferBytes));
  return executor;
}

absl::Status DeviceExecutor::RunAndSynchronize(
    absl::FunctionRef<absl::Status(ExecutionContext&)> enqueue_work, CancelCheck is_cancelled) {
  {
    const absl::MutexLock lock(&mutex_);
    const auto is_idle = [this] {
      mutex_.AssertReaderHeld();
      return !is_busy_;
    };
    KVKEEP_RETURN_IF_ERROR(
        WaitUntil(mutex_, is_idle, absl::UnixEpoch(), absl::InfiniteDuration(), is_cancelled));
    is_busy_ = true;
  }
  const DeviceWorkGuard device_work(device_.id());
  ExecutionContext context(*this);
  absl::Status status = enqueue_work(context);
  DieIfFailed(GetName(device_.id()), device_.SynchronizeStream(context.stream()));
  status.Update(ErrorFlagStatus(std::exchange(*error_flag_.as<int32_t>(), 0)));
  const absl::MutexLock lock(&mutex_);
  is_busy_ = false;
  return status;
}

Tensor DeviceExecutor::ExecutionContext::GetErrorFlag() const {
  return Tensor::Dense(executor_.error_flag_.data(), DType::kInt32, device().id(), {1});
}

absl::Status DeviceExecutor::ExecutionContext::ReserveBuffer(DeviceResource& buffer,
                                                             int64_t bytes) {
  if (bytes <= buffer.bytes()) return absl::OkStatus();
  KVKEEP_RETURN_IF_ERROR(device().SynchronizeStream(stream()));
  KVKEEP_ASSIGN_OR_RETURN(buffer, device().AllocateMemory(std::bit_ceil<uint64_t>(bytes)));
  return absl::OkStatus();
}

absl::StatusOr<Tensor> DeviceExecutor::ExecutionContext::UploadIndices(
    absl::Span<const int32_t> words) {
  DeviceResource& buffer = executor_.index_buffer_;
  const int64_t bytes = words.size() * sizeof(int32_t);
  KVKEEP_RETURN_IF_ERROR(ReserveBuffer(buffer, bytes));
  // A copy from pageable memory has read its source when it returns, so `words` need not persist.
  KVKEEP_RETURN_IF_ERROR(device().CopyMemory(buffer.data(), words.data(), bytes, stream()));
  return Tensor::Dense(buffer.data(), DType::kInt32, device().id(), {std::ssize(words)});
}

absl::StatusOr<Tensor> DeviceExecutor::ExecutionContext::AllocateScratch(
    DType dtype, absl::Span<const int64_t> shape) {
  DeviceResource& buffer = executor_.scratch_buffer_;
  Tensor tensor = Tensor::Dense(nullptr, dtype, device().id(), shape);
  KVKEEP_RETURN_IF_ERROR(ReserveBuffer(buffer, tensor.element_count() * GetElementBytes(dtype)));
  tensor.data = buffer.data();
  return tensor;
}

}  // namespace kvkeep
