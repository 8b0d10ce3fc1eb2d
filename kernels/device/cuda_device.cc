#include "kernels/device/cuda_device.h"

#include <cuda.h>
#include <fcntl.h>

#include <algorithm>
#include <cstdio>
#include <cstring>
#include <map>
#include <utility>
#include <vector>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/escaping.h"
#include "absl/synchronization/mutex.h"
#include "kernels/device/cuda_call.h"
#include "kernels/device/cuda_driver.h"

namespace kvkeep {
namespace {

CUdeviceptr ToDevicePointer(const void* pointer) { return reinterpret_cast<CUdeviceptr>(pointer); }
cudaStream_t ToCudaStream(Stream stream) { return static_cast<cudaStream_t>(stream.handle); }

std::string FormatUniqueName(const cudaDeviceProp& properties) {
  return "GPU-" + absl::BytesToHexString({properties.uuid.bytes, sizeof(properties.uuid.bytes)});
}

class CudaDevice final : public Device {
 public:
  static absl::StatusOr<std::unique_ptr<CudaDevice>> Create(int index) {
    auto device = std::make_unique<CudaDevice>();
    device->index_ = index;
    KVKEEP_RETURN_IF_ERROR(KVKEEP_CUDA_CALL(cudaGetDeviceProperties, &device->properties_, index));
    ScopedCudaDevice current(index);
    int compute_mode = 0;
    int uses_mps = 0;
    KVKEEP_RETURN_IF_ERROR(
        KVKEEP_CUDA_CALL(cudaDeviceGetAttribute, &compute_mode, cudaDevAttrComputeMode, index));
    KVKEEP_RETURN_IF_ERROR(
        KVKEEP_CUDA_CALL(cudaDeviceGetAttribute, &uses_mps, cudaDevAttrMpsEnabled, index));
    device->uses_mps_ = uses_mps != 0;
    device->is_exclusive_ = compute_mode == cudaComputeModeExclusiveProcess && uses_mps == 0;
    if (const absl::Status status = KVKEEP_CUDA_CALL(cudaSetDevice, index); !status.ok()) {
      return device->is_exclusive_
                 ? AnnotateStatus(status, "the GPU is in exclusive-process compute mode")
                 : status;
    }
    int supports_rdma = 0;
    KVKEEP_RETURN_IF_ERROR(
        KVKEEP_DRIVER_CALL(cuDeviceGetAttribute, &supports_rdma,
                           CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED, index));
    device->chunk_properties_.allocFlags.gpuDirectRDMACapable = supports_rdma != 0;
    device->chunk_properties_.type = CU_MEM_ALLOCATION_TYPE_PINNED;
    device->chunk_properties_.requestedHandleTypes = CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR;
    device->chunk_properties_.location.type = CU_MEM_LOCATION_TYPE_DEVICE;
    device->chunk_properties_.location.id = index;
    KVKEEP_RETURN_IF_ERROR(KVKEEP_DRIVER_CALL(cuMemGetAllocationGranularity, &device->granularity_,
                                              &device->chunk_properties_,
                                              CU_MEM_ALLOC_GRANULARITY_RECOMMENDED));
    return device;
  }

  DeviceId id() const override { return {DeviceKind::kCuda, index_}; }
  std::string product_name() const override { return properties_.name; }
  std::string unique_name() const override { return FormatUniqueName(properties_); }

  bool uses_mps() const override { return uses_mps_; }
  bool is_exclusive() const override { return is_exclusive_; }

  absl::StatusOr<MemoryUsage> GetMemoryUsage() override {
    const ScopedContext context(index_);
    size_t free_bytes = 0;
    size_t total_bytes = 0;
    KVKEEP_RETURN_IF_ERROR(KVKEEP_CUDA_CALL(cudaMemGetInfo, &free_bytes, &total_bytes));
    return MemoryUsage{static_cast<int64_t>(free_bytes), static_cast<int64_t>(total_bytes)};
  }

  absl::StatusOr<DeviceResource> AllocateMemory(int64_t bytes) override {
    const ScopedContext context(index_);
    void* data = nullptr;
    KVKEEP_RETURN_IF_ERROR(KVKEEP_CUDA_CALL(cudaMalloc, &data, std::max<int64_t>(bytes, 1)));
    DeviceResource memory =
        MakeResource(data, bytes, [](void* p) { return KVKEEP_CUDA_CALL(cudaFree, p); });
    KVKEEP_RETURN_IF_ERROR(ZeroMemory(data, bytes, Stream{cudaStreamPerThread}));
    KVKEEP_RETURN_IF_ERROR(SynchronizeStream(Stream{cudaStreamPerThread}));
    return memory;
  }

  absl::StatusOr<DeviceResource> AllocatePinnedMemory(int64_t bytes) override {
    const ScopedContext context(index_);
    void* data = nullptr;
    // Only relaxed mode permits an allocation while a graph is being captured.
    cudaStreamCaptureMode mode = cudaStreamCaptureModeRelaxed;
    cudaThreadExchangeStreamCaptureMode(&mode);
    const absl::Cleanup restore_mode = [&mode] { cudaThreadExchangeStreamCaptureMode(&mode); };
    KVKEEP_RETURN_IF_ERROR(KVKEEP_CUDA_CALL(cudaHostAlloc, &data, std::max<int64_t>(bytes, 1),
                                            cudaHostAllocMapped | cudaHostAllocPortable));
    std::memset(data, 0, bytes);
    return MakeResource(data, bytes, [](void* p) { return KVKEEP_CUDA_CALL(cudaFreeHost, p); });
  }

  absl::StatusOr<DeviceResource> RegisterHostMemory(void* host, int64_t bytes) override {
    const ScopedContext context(index_);
    KVKEEP_RETURN_IF_ERROR(KVKEEP_CUDA_CALL(cudaHostRegister, host, bytes,
                                            cudaHostRegisterMapped | cudaHostRegisterPortable));
    void* data = nullptr;
    const absl::Status status = KVKEEP_CUDA_CALL(cudaHostGetDevicePointer, &data, host, 0);
    DeviceResource pinned = MakeResource(status.ok() ? data : host, bytes, [host](void*) {
      return KVKEEP_CUDA_CALL(cudaHostUnregister, host);
    });
    KVKEEP_RETURN_IF_ERROR(status);
    return pinned;
  }

  int64_t chunk_granularity() const override { return granularity_; }

  absl::StatusOr<Fd> CreateChunk(int64_t bytes) override {
    const ScopedContext context(index_);
    CUmemGenericAllocationHandle handle = 0;
    KVKEEP_RETURN_IF_ERROR(KVKEEP_DRIVER_CALL(cuMemCreate, &handle, bytes, &chunk_properties_, 0));
    const absl::Cleanup release = [handle] {
      KVKEEP_DRIVER_CALL(cuMemRelease, handle).IgnoreError();
    };
    int fd = -1;
    KVKEEP_RETURN_IF_ERROR(KVKEEP_DRIVER_CALL(cuMemExportToShareableHandle, &fd, handle,
                                              CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR, 0));
    fcntl(fd, F_SETFD, FD_CLOEXEC);
    return Fd(fd);
  }

  absl::StatusOr<DeviceResource> ReserveAddresses(int64_t bytes) override {
    const ScopedContext context(index_);
    CUdeviceptr base = 0;
    KVKEEP_RETURN_IF_ERROR(KVKEEP_DRIVER_CALL(cuMemAddressReserve, &base, bytes, 0, 0, 0));
    return MakeResource(reinterpret_cast<void*>(base), bytes, [this, base, bytes](void*) {
      // Unlike cudaFree, cuMemUnmap does not wait for the kernels that use the memory.
      absl::Status status = SynchronizeAllStreams();
      status.Update(UnmapOverlappingChunks(base, bytes));
      status.Update(KVKEEP_DRIVER_CALL(cuMemAddressFree, base, bytes));
      return status;
    });
  }

  absl::Status MapChunk(const Fd& chunk, const ChunkPlacement& placement) override {
    const ScopedContext context(index_);
    CUmemGenericAllocationHandle handle = 0;
    KVKEEP_RETURN_IF_ERROR(KVKEEP_DRIVER_CALL(cuMemImportFromShareableHandle, &handle,
                                              reinterpret_cast<void*>(intptr_t{chunk.get()}),
                                              CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR));
    const absl::Cleanup release = [handle] {
      KVKEEP_DRIVER_CALL(cuMemRelease, handle).IgnoreError();
    };
    const CUdeviceptr begin = ToDevicePointer(placement.address);
    const size_t bytes = placement.repeat_count * placement.chunk_bytes;
    KVKEEP_RETURN_IF_ERROR(UnmapOverlappingChunks(begin, bytes));
    for (CUdeviceptr address = begin; address < begin + bytes; address += placement.chunk_bytes) {
      KVKEEP_RETURN_IF_ERROR(
          KVKEEP_DRIVER_CALL(cuMemMap, address, placement.chunk_bytes, 0, handle, 0));
      const absl::MutexLock lock(&mutex_);
      mapping_begins_[address + placement.chunk_bytes] = address;
    }
    const CUmemAccessDesc access = {
        chunk_properties_.location,
        placement.is_writable ? CU_MEM_ACCESS_FLAGS_PROT_READWRITE : CU_MEM_ACCESS_FLAGS_PROT_READ};
    return KVKEEP_DRIVER_CALL(cuMemSetAccess, begin, bytes, &access, 1);
  }

  absl::StatusOr<IpcExport> ExportIpc(const void* address) override {
    const ScopedContext context(index_);
    int is_ipc_capable = 0;
    KVKEEP_RETURN_IF_ERROR(KVKEEP_DRIVER_CALL(cuPointerGetAttribute, &is_ipc_capable,
                                              CU_POINTER_ATTRIBUTE_IS_LEGACY_CUDA_IPC_CAPABLE,
                                              ToDevicePointer(address)));
    if (is_ipc_capable == 0) {
      return InvalidArgument("cannot export address %p: CUDA IPC shares only cudaMalloc memory",
                             address);
    }
    CUdeviceptr base = 0;
    size_t bytes = 0;
    KVKEEP_RETURN_IF_ERROR(
        KVKEEP_DRIVER_CALL(cuMemGetAddressRange, &base, &bytes, ToDevicePointer(address)));
    IpcExport exported{{}, reinterpret_cast<char*>(base), static_cast<int64_t>(bytes)};
    cudaIpcMemHandle_t handle;
    KVKEEP_RETURN_IF_ERROR(KVKEEP_CUDA_CALL(cudaIpcGetMemHandle, &handle, exported.base));
    std::memcpy(exported.handle.data(), &handle, sizeof(handle));
    return exported;
  }

  absl::StatusOr<DeviceResource> ImportIpc(const IpcHandle& handle) override {
    const ScopedContext context(index_);
    cudaIpcMemHandle_t cuda_handle;
    static_assert(sizeof(cuda_handle) == sizeof(handle));
    std::memcpy(&cuda_handle, handle.data(), sizeof(cuda_handle));
    void* data = nullptr;
    KVKEEP_RETURN_IF_ERROR(
        KVKEEP_CUDA_CALL(cudaIpcOpenMemHandle, &data, cuda_handle, cudaIpcMemLazyEnablePeerAccess));
    CUdeviceptr base = 0;
    size_t bytes = 0;
    const absl::Status status =
        KVKEEP_DRIVER_CALL(cuMemGetAddressRange, &base, &bytes, ToDevicePointer(data));
    DeviceResource memory = MakeResource(data, base + bytes - ToDevicePointer(data), [](void* p) {
      return KVKEEP_CUDA_CALL(cudaIpcCloseMemHandle, p);
    });
    KVKEEP_RETURN_IF_ERROR(status);
    return memory;
  }

  absl::StatusOr<DeviceResource> CreateStream() override {
    const ScopedContext context(index_);
    cudaStream_t stream = nullptr;
    KVKEEP_RETURN_IF_ERROR(
        KVKEEP_CUDA_CALL(cudaStreamCreateWithFlags, &stream, cudaStreamNonBlocking));
    return MakeResource(
        stream, 0, [](void* p) { return KVKEEP_CUDA_CALL(cudaStreamDestroy, ToCudaStream({p})); });
  }

  absl::Status CopyMemory(void* destination, const void* source, int64_t bytes,
                          Stream stream) override {
    const ScopedCudaDevice current(index_);
    return KVKEEP_CUDA_CALL(cudaMemcpyAsync, destination, source, bytes, cudaMemcpyDefault,
                            ToCudaStream(stream));
  }

  absl::Status CopyRanges(absl::Span<const CopyRange> ranges, Stream stream) override {
    if (ranges.empty()) return absl::OkStatus();
    const ScopedContext context(index_);
    std::vector<void*> destinations;
    std::vector<const void*> sources;
    std::vector<size_t> sizes;
    for (const CopyRange& range : ranges) {
      if (range.rows > 1 &&
          std::cmp_less_equal(std::max(range.destination_pitch, range.source_pitch),
                              properties_.memPitch)) {
        KVKEEP_RETURN_IF_ERROR(KVKEEP_CUDA_CALL(
            cudaMemcpy2DAsync, range.destination, range.destination_pitch, range.source,
            range.source_pitch, range.bytes, range.rows, cudaMemcpyDefault, ToCudaStream(stream)));
        continue;
      }
      for (int64_t row = 0; row < range.rows; ++row) {
        destinations.push_back(range.destination + row * range.destination_pitch);
        sources.push_back(range.source + row * range.source_pitch);
        sizes.push_back(range.bytes);
      }
    }
    cudaMemcpyAttributes attributes = {.srcAccessOrder = cudaMemcpySrcAccessOrderStream,
                                       .flags = cudaMemcpyFlagPreferOverlapWithCompute};
    // The driver starts a batch only after it has processed every entry, which for small ranges
    // takes as long as the copies. Submitting several batches overlaps that processing with the
    // copies.
    size_t first_attribute_index = 0;
    for (size_t begin = 0, batch_size = 32; begin < sizes.size();
         begin += batch_size, batch_size = 256) {
      KVKEEP_RETURN_IF_ERROR(
          KVKEEP_CUDA_CALL(cudaMemcpyBatchAsync, &destinations[begin], &sources[begin],
                           &sizes[begin], std::min(batch_size, sizes.size() - begin), &attributes,
                           &first_attribute_index, size_t{1}, ToCudaStream(stream)));
    }
    return absl::OkStatus();
  }

  absl::Status ZeroMemory(void* destination, int64_t bytes, Stream stream) override {
    const ScopedCudaDevice current(index_);
    return KVKEEP_CUDA_CALL(cudaMemsetAsync, destination, 0, bytes, ToCudaStream(stream));
  }

  // With the default flags, the driver issues a system-wide memory fence before the store.
  absl::Status StoreWithRelease(uint64_t* destination, uint64_t value, Stream stream) override {
    const ScopedContext context(index_);
    return KVKEEP_DRIVER_CALL(cuStreamWriteValue64, ToCudaStream(stream),
                              ToDevicePointer(destination), value, CU_STREAM_WRITE_VALUE_DEFAULT);
  }

  absl::Status SynchronizeAllStreams() override {
    const ScopedContext context(index_);
    return ConvertCudaResult(cudaDeviceSynchronize(), "cudaDeviceSynchronize");
  }

  absl::Status SynchronizeStream(Stream stream) override {
    const ScopedCudaDevice current(index_);
    return KVKEEP_CUDA_CALL(cudaStreamSynchronize, ToCudaStream(stream));
  }

  absl::Status SleepUntilStreamIdle(Stream stream) override {
    const ScopedContext context(index_);
    return RecordEventAndWait(stream, cudaEventBlockingSync, [](cudaEvent_t event) {
      return KVKEEP_CUDA_CALL(cudaEventSynchronize, event);
    });
  }

  absl::Status AddStreamDependency(Stream producer, Stream consumer) override {
    if (producer == consumer) return absl::OkStatus();
    const ScopedCudaDevice current(index_);
    return RecordEventAndWait(producer, 0, [&](cudaEvent_t event) {
      return KVKEEP_CUDA_CALL(cudaStreamWaitEvent, ToCudaStream(consumer), event);
    });
  }

  absl::StatusOr<bool> IsCapturing(Stream stream) override {
    const ScopedCudaDevice current(index_);
    cudaStreamCaptureStatus capture = cudaStreamCaptureStatusNone;
    KVKEEP_RETURN_IF_ERROR(KVKEEP_CUDA_CALL(cudaStreamIsCapturing, ToCudaStream(stream), &capture));
    return capture != cudaStreamCaptureStatusNone;
  }

  void EnableRelaxedCaptureMode() override {
    cudaStreamCaptureMode mode = cudaStreamCaptureModeRelaxed;
    cudaThreadExchangeStreamCaptureMode(&mode);
  }

 private:
  // Records an event after the work now queued on `stream`, and calls `wait` with that event.
  template <typename Wait>
  static absl::Status RecordEventAndWait(Stream stream, unsigned flags, Wait wait) {
    cudaEvent_t event = nullptr;
    KVKEEP_RETURN_IF_ERROR(
        KVKEEP_CUDA_CALL(cudaEventCreateWithFlags, &event, flags | cudaEventDisableTiming));
    const absl::Cleanup destroy = [event] { cudaEventDestroy(event); };
    KVKEEP_RETURN_IF_ERROR(KVKEEP_CUDA_CALL(cudaEventRecord, event, ToCudaStream(stream)));
    return wait(event);
  }

  // Unmaps each mapping that overlaps the range, because cuMemMap requires unmapped addresses and
  // cuMemUnmap cannot unmap part of a mapping.
  absl::Status UnmapOverlappingChunks(CUdeviceptr begin, size_t bytes) ABSL_LOCKS_EXCLUDED(mutex_) {
    std::vector<std::pair<CUdeviceptr, CUdeviceptr>> mappings;
    {
      const absl::MutexLock lock(&mutex_);
      auto entry = mapping_begins_.upper_bound(begin);
      while (entry != mapping_begins_.end() && entry->second < begin + bytes) {
        mappings.emplace_back(entry->second, entry->first);
        entry = mapping_begins_.erase(entry);
      }
    }
    absl::Status status;
    for (const auto& [address, end] : mappings) {
      status.Update(KVKEEP_DRIVER_CALL(cuMemUnmap, address, end - address));
    }
    return status;
  }

  // Makes a GPU current and binds its primary context. Driver API calls need a bound context, which
  // a thread that has never used CUDA does not have.
  struct ScopedContext : ScopedCudaDevice {
    explicit ScopedContext(int index) : ScopedCudaDevice(index) { cudaSetDevice(index); }
  };

  // Returns a resource that calls `release` with this GPU current, and logs a failure.
  template <typename Release>
  DeviceResource MakeResource(void* data, int64_t bytes, const Release& release) const {
    return DeviceResource(data, bytes, [index = index_, release](void* p) {
      const ScopedContext context(index);
      int unused = 0;
      if (cudaGetDevice(&unused) == cudaErrorCudartUnloading) return;  // The process is exiting.
      if (const absl::Status status = release(p); !status.ok()) {
        std::fprintf(stderr, "kvkeep: %s\n", status.ToString().c_str());
      }
    });
  }

  int index_ = 0;
  bool uses_mps_ = false;
  bool is_exclusive_ = false;
  cudaDeviceProp properties_ = {};
  CUmemAllocationProp chunk_properties_ = {};
  size_t granularity_ = 0;

  absl::Mutex mutex_;
  // The first address of each mapping that MapChunk created, keyed by its end address.
  std::map<CUdeviceptr, CUdeviceptr> mapping_begins_ ABSL_GUARDED_BY(mutex_);
};

absl::StatusOr<int> CountGpus() {
  int driver_version = 0;
  cudaDriverGetVersion(&driver_version);
  if (driver_version == 0) return absl::FailedPreconditionError("no NVIDIA driver is installed");
  int count = 0;
  KVKEEP_RETURN_IF_ERROR(KVKEEP_CUDA_CALL(cudaGetDeviceCount, &count));
  return count;
}

constinit absl::Mutex open_devices_mutex(absl::kConstInit);

// Returns the opened GPUs by index. They are never destroyed.
std::map<int, std::unique_ptr<CudaDevice>>& GetOpenDevices()
    ABSL_EXCLUSIVE_LOCKS_REQUIRED(open_devices_mutex) {
  static auto& devices = *new std::map<int, std::unique_ptr<CudaDevice>>;
  return devices;
}

}  // namespace

absl::StatusOr<Device*> OpenCudaDevice(int index) {
  const absl::MutexLock lock(&open_devices_mutex);
  auto& devices = GetOpenDevices();
  if (!devices.contains(index)) {
    KVKEEP_ASSIGN_OR_RETURN(const int count, CountGpus());
    if (index >= count) return NotFound("cannot open cuda:%d: %d GPUs are visible", index, count);
    KVKEEP_ASSIGN_OR_RETURN(std::unique_ptr<CudaDevice> device, CudaDevice::Create(index));
    devices[index] = std::move(device);
  }
  return devices[index].get();
}

absl::StatusOr<Device*> FindCudaDevice(const std::string& unique_name) {
  KVKEEP_ASSIGN_OR_RETURN(const int count, CountGpus());
  for (int index = 0; index < count; ++index) {
    cudaDeviceProp properties;
    KVKEEP_RETURN_IF_ERROR(KVKEEP_CUDA_CALL(cudaGetDeviceProperties, &properties, index));
    if (FormatUniqueName(properties) == unique_name) return OpenCudaDevice(index);
  }
  return NotFound("%s is not among the %d GPUs visible to this process", unique_name, count);
}

}  // namespace kvkeep
