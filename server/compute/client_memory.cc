#include "server/compute/client_memory.h"

#include <algorithm>

#include "absl/time/clock.h"
#include "kernels/base/status_macros.h"

namespace kvkeep {
namespace {

// The maximum number of a client's buffers and, separately, of its imports.
constexpr size_t kMaxRegions = 4096;

// Returns a tensor with the dtype, shape and strides of `shared`, and without data.
absl::StatusOr<Tensor> ParseTensorLayout(const v1::SharedTensor& shared) {
  const int rank = shared.shape_size();
  if (rank < 1 || rank > Tensor::kMaxRank ||
      (!shared.strides().empty() && shared.strides_size() != rank)) {
    return InvalidArgument(
        "a tensor must have 1 to %d dimensions and one stride for each; got %d dimensions and %d "
        "strides",
        Tensor::kMaxRank, rank, shared.strides_size());
  }
  Tensor tensor = {.rank = rank};
  KVKEEP_ASSIGN_OR_RETURN(tensor.dtype, ParseDType(shared.dtype()));
  std::copy_n(shared.shape().begin(), rank, tensor.shape.begin());
  if (shared.strides().empty()) {
    // ComputeExtentBytes rejects a shape whose product overflows.
    KVKEEP_RETURN_IF_ERROR(tensor.ComputeExtentBytes().status());
    return Tensor::Dense(nullptr, tensor.dtype, {}, shared.shape());
  }
  std::copy_n(shared.strides().begin(), rank, tensor.strides.begin());
  return tensor;
}

}  // namespace

bool ClientMemory::HasBuffer(uint64_t buffer_id) {
  const absl::MutexLock lock(&mutex_);
  return buffers_.contains(buffer_id);
}

absl::Status ClientMemory::AddBuffer(uint64_t buffer_id, DeviceResource mapping, DeviceId device) {
  const absl::MutexLock lock(&mutex_);
  if (buffers_.size() >= kMaxRegions) {
    return ResourceExhausted("the client has reached the limit of %d buffers", kMaxRegions);
  }
  buffers_[buffer_id] = {std::make_shared<DeviceResource>(std::move(mapping)), device};
  return absl::OkStatus();
}

void ClientMemory::FreeBuffer(uint64_t buffer_id) {
  const absl::MutexLock lock(&mutex_);
  buffers_.erase(buffer_id);
}

absl::StatusOr<ClientMemory::Region> ClientMemory::FindOrImportRegion(
    const v1::SharedTensor& shared, Device& device) {
  const absl::MutexLock lock(&mutex_);
  if (shared.has_buffer()) {
    const auto entry = buffers_.find(shared.buffer());
    if (entry == buffers_.end()) return NotFound("the client has no buffer %d", shared.buffer());
    return entry->second;
  }
  const std::string& handle_bytes = shared.ipc().handle();
  auto entry = imports_.find(handle_bytes);
  if (entry == imports_.end()) {
    IpcHandle handle;
    if (handle_bytes.size() != handle.size()) {
      return InvalidArgument("a CUDA IPC handle must have %d bytes; got %d", handle.size(),
                             handle_bytes.size());
    }
    std::ranges::copy(handle_bytes, handle.begin());
    if (imports_.size() >= kMaxRegions) imports_.clear();
    absl::StatusOr<DeviceResource> memory = device.ImportIpc(handle);
    if (!memory.ok() && !imports_.empty()) {
      // The driver rejects an allocation at the address of a freed allocation that is still
      // imported.
      imports_.clear();
      memory = device.ImportIpc(handle);
    }
    if (!memory.ok()) {
      return InvalidArgument("cannot open the tensor's CUDA IPC handle: %s",
                             memory.status().message());
    }
    entry =
        imports_
            .try_emplace(handle_bytes,
                         Region{std::make_shared<DeviceResource>(*std::move(memory)), device.id()})
            .first;
  }
  entry->second.last_use_time = absl::Now();
  return entry->second;
}

absl::StatusOr<Tensor> ClientMemory::ResolveTensor(const v1::SharedTensor& shared, Device& device,
                                                   MappingRefs& mapping_refs) {
  KVKEEP_ASSIGN_OR_RETURN(Tensor tensor, ParseTensorLayout(shared));
  KVKEEP_ASSIGN_OR_RETURN(const int64_t extent_bytes, tensor.ComputeExtentBytes());
  char* base = nullptr;
  int64_t bytes = 0;
  if (shared.has_host_data()) {
    base = const_cast<char*>(shared.host_data().data());
    bytes = shared.host_data().size();
  } else if (shared.memory_case() == v1::SharedTensor::MEMORY_NOT_SET) {
    tensor.device = device.id();  // Only an empty tensor passes the bounds check below.
  } else {
    KVKEEP_ASSIGN_OR_RETURN(Region region, FindOrImportRegion(shared, device));
    if (region.device != device.id()) {
      return InvalidArgument("the tensor's memory is on %s, but the launch is on %s",
                             GetName(region.device), GetName(device.id()));
    }
    base = region.memory->as<char>();
    bytes = region.memory->bytes();
    tensor.device = region.device;
    mapping_refs.push_back(std::move(region.memory));
  }
  if (shared.offset() < 0 || shared.offset() > bytes - extent_bytes) {
    return OutOfRange("%s needs %d bytes from offset %d, but its memory has %d bytes",
                      DescribeTensor(tensor), extent_bytes, shared.offset(), bytes);
  }
  if (shared.offset() % GetElementBytes(tensor.dtype) != 0) {
    return InvalidArgument("offset %d is not a multiple of the %d bytes of %s", shared.offset(),
                           GetElementBytes(tensor.dtype), GetName(tensor.dtype));
  }
  tensor.data = base + shared.offset();
  return tensor;
}

bool ClientMemory::CloseImportsUnusedSince(absl::Time time) {
  const absl::MutexLock lock(&mutex_);
  absl::erase_if(imports_, [time](const auto& entry) { return entry.second.last_use_time < time; });
  return !imports_.empty();
}

}  // namespace kvkeep
