// The interface to one device's memory, copies and streams. Memory is shared between processes by
// file descriptor if the daemon allocated it, and by CUDA IPC if a client did.
#pragma once

#include <array>
#include <cstdint>
#include <functional>
#include <memory>
#include <string>

#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "kernels/base/fd.h"
#include "kernels/base/tensor.h"

namespace kvkeep {

// The move-only owner of an allocation, a mapping, a host registration or a stream.
class DeviceResource {
 public:
  DeviceResource() = default;
  DeviceResource(void* data, int64_t bytes, std::function<void(void*)> release)
      : data_(data, std::move(release)), bytes_(bytes) {}

  void* data() const { return data_.get(); }
  int64_t bytes() const { return bytes_; }

  template <typename T>
  T* as() const {
    return static_cast<T*>(data());
  }

 private:
  std::unique_ptr<void, std::function<void(void*)>> data_;
  int64_t bytes_ = 0;
};

using IpcHandle = std::array<char, 64>;

// Describes the whole allocation that contains an exported address.
struct IpcExport {
  IpcHandle handle = {};
  char* base = nullptr;
  int64_t bytes = 0;
};

// All methods are thread-safe, and none changes the calling thread's current CUDA device.
class Device {
 public:
  // Returns the device `id`, which lives until the process exits, or the reason why it is unusable.
  static absl::StatusOr<Device*> Open(DeviceId id);
  // Opens the device for which unique_name() returned `unique_name`, possibly in another process
  // that numbers its GPUs differently.
  static absl::StatusOr<Device*> OpenByUniqueName(const std::string& unique_name);

  virtual ~Device() = default;

  virtual DeviceId id() const = 0;
  virtual std::string product_name() const = 0;
  virtual std::string unique_name() const = 0;

  // Returns whether this process is an MPS client, whose queued GPU work can outlive it.
  virtual bool uses_mps() const = 0;
  // Returns whether other processes are unable to use the device while this process has it open.
  virtual bool is_exclusive() const = 0;

  struct MemoryUsage {
    int64_t free_bytes = 0;
    int64_t total_bytes = 0;
  };
  virtual absl::StatusOr<MemoryUsage> GetMemoryUsage() = 0;

  // Allocates zeroed device memory.
  virtual absl::StatusOr<DeviceResource> AllocateMemory(int64_t bytes) = 0;
  // Allocates zeroed host memory that every GPU can address.
  virtual absl::StatusOr<DeviceResource> AllocatePinnedMemory(int64_t bytes) = 0;
  // Registers existing host memory, which kernels can then access at the result's data().
  virtual absl::StatusOr<DeviceResource> RegisterHostMemory(void* host, int64_t bytes) = 0;

  // Returns the granularity in bytes. The size of a shareable chunk must be a multiple of it.
  virtual int64_t chunk_granularity() const = 0;
  // Allocates a chunk with undefined contents. It is freed when its last descriptor is closed and
  // its last mapping is released.
  virtual absl::StatusOr<Fd> CreateChunk(int64_t bytes) = 0;
  // Reserves an address range without memory. Releasing the range waits for the work that this
  // process has queued on the device, and then unmaps its chunks.
  virtual absl::StatusOr<DeviceResource> ReserveAddresses(int64_t bytes) = 0;
  struct ChunkPlacement {
    char* address = nullptr;  // A reserved address.
    int64_t chunk_bytes = 0;
    int64_t repeat_count = 1;  // The number of consecutive mappings, which alias one another.
    bool is_writable = true;
  };
  // Maps `chunk` at `placement`, and replaces the mappings that overlap it. The rest of a partly
  // overlapped mapping may become inaccessible, and so may all of `placement` after an error.
  // REQUIRES: no kernel or copy is accessing those mappings.
  virtual absl::Status MapChunk(const Fd& chunk, const ChunkPlacement& placement) = 0;
  // Reserves a contiguous range of `bytes`, and maps `chunks` into it. Every chunk but the last has
  // `chunk_bytes`. An invalid descriptor is replaced by a read-only mapping of chunk 0, so that
  // reading its addresses does not fault.
  absl::StatusOr<DeviceResource> MapChunks(absl::Span<const Fd> chunks, int64_t chunk_bytes,
                                           int64_t bytes);
  // Replaces chunk `index` of `mapping` with the current value of `chunks[index]`.
  // REQUIRES: no kernel or copy is accessing that chunk's addresses.
  absl::Status RemapChunk(const DeviceResource& mapping, absl::Span<const Fd> chunks,
                          int64_t chunk_bytes, int64_t index);

  // Exports the allocation that contains `address`. Fails for memory that legacy CUDA IPC cannot
  // share, which includes all memory of the cpu device.
  virtual absl::StatusOr<IpcExport> ExportIpc(const void* address) = 0;
  // Maps the whole exported allocation. The result has the size that the driver reports.
  virtual absl::StatusOr<DeviceResource> ImportIpc(const IpcHandle& handle) = 0;

  // Creates a stream, `Stream{result.data()}`, that does not synchronize with the default stream.
  virtual absl::StatusOr<DeviceResource> CreateStream() = 0;
  // Enqueues a copy on `stream`. Each pointer may be to device or host memory.
  virtual absl::Status CopyMemory(void* destination, const void* source, int64_t bytes,
                                  Stream stream) = 0;
  // A 2-D copy: `rows` rows of `bytes` each, whose start addresses differ by the pitches.
  struct CopyRange {
    char* destination = nullptr;
    const char* source = nullptr;
    int64_t bytes = 0;
    int64_t rows = 1;
    int64_t destination_pitch = 0;
    int64_t source_pitch = 0;
  };
  // Enqueues `ranges` on the copy engines, in no particular order.
  // REQUIRES: `stream` is not the null stream.
  virtual absl::Status CopyRanges(absl::Span<const CopyRange> ranges, Stream stream) = 0;
  virtual absl::Status ZeroMemory(void* destination, int64_t bytes, Stream stream) = 0;
  // Enqueues a store of `value` to `destination`, an address from RegisterHostMemory. Any process
  // that reads the value also observes all earlier writes of `stream`.
  virtual absl::Status StoreWithRelease(uint64_t* destination, uint64_t value, Stream stream) = 0;
  // Blocks until all work that this process has queued on the device has completed. Fails while a
  // graph is being captured.
  virtual absl::Status SynchronizeAllStreams() = 0;
  // Blocks, possibly by spinning, until all work queued on `stream` has completed.
  virtual absl::Status SynchronizeStream(Stream stream) = 0;
  // Blocks like SynchronizeStream, but sleeps instead of spinning.
  virtual absl::Status SleepUntilStreamIdle(Stream stream) = 0;
  // Makes later work on `consumer` wait for all work that is now queued on `producer`.
  virtual absl::Status AddStreamDependency(Stream producer, Stream consumer) = 0;
  virtual absl::StatusOr<bool> IsCapturing(Stream stream) = 0;
  // Puts the calling thread in relaxed capture mode, so that its CUDA calls do not invalidate a
  // graph that another thread is capturing.
  virtual void EnableRelaxedCaptureMode() = 0;
};

// Returns the cpu device, which is always available.
Device& GetCpuDevice();

constexpr int64_t RoundUp(int64_t value, int64_t multiple) {
  return (value + multiple - 1) / multiple * multiple;
}

}  // namespace kvkeep
