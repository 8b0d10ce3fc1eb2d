#include "kernels/device/device.h"

#include <algorithm>

#include "kernels/base/status_macros.h"

#ifdef KVKEEP_WITH_CUDA
#include "kernels/device/cuda_device.h"
#endif

namespace kvkeep {

#ifndef KVKEEP_WITH_CUDA
namespace {

absl::StatusOr<Device*> OpenCudaDevice(int index) {
  return FailedPrecondition("cannot open cuda:%d: kvkeep was built without CUDA", index);
}

absl::StatusOr<Device*> FindCudaDevice(const std::string& unique_name) {
  return FailedPrecondition("cannot open %s: kvkeep was built without CUDA", unique_name);
}

}  // namespace
#endif

absl::StatusOr<Device*> Device::Open(DeviceId id) {
  return id.is_cuda() ? OpenCudaDevice(id.index) : &GetCpuDevice();
}

absl::StatusOr<Device*> Device::OpenByUniqueName(const std::string& unique_name) {
  return unique_name == GetCpuDevice().unique_name() ? &GetCpuDevice()
                                                     : FindCudaDevice(unique_name);
}

absl::StatusOr<DeviceResource> Device::MapChunks(absl::Span<const Fd> chunks, int64_t chunk_bytes,
                                                 int64_t bytes) {
  KVKEEP_ASSIGN_OR_RETURN(DeviceResource range, ReserveAddresses(bytes));
  for (int64_t index = 0; index < std::ssize(chunks); ++index) {
    KVKEEP_RETURN_IF_ERROR(RemapChunk(range, chunks, chunk_bytes, index));
  }
  return range;
}

absl::Status Device::RemapChunk(const DeviceResource& mapping, absl::Span<const Fd> chunks,
                                int64_t chunk_bytes, int64_t index) {
  const bool is_present = chunks[index].valid();
  const int64_t offset = index * chunk_bytes;
  return MapChunk(chunks[is_present ? index : 0],
                  {.address = mapping.as<char>() + offset,
                   .chunk_bytes = std::min(chunk_bytes, mapping.bytes() - offset),
                   .is_writable = is_present});
}

}  // namespace kvkeep
