// The cpu device. Its chunks are sealed memfds, and every operation completes before it returns.
#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/sysinfo.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cstring>

#include "kernels/base/status_macros.h"
#include "kernels/device/device.h"

namespace kvkeep {
namespace {

absl::StatusOr<DeviceResource> MapAnonymous(int64_t bytes, int protection) {
  const size_t length = std::max<int64_t>(bytes, 1);
  void* data = mmap(nullptr, length, protection, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (data == MAP_FAILED) return MakeErrnoError(absl::StrFormat("mmap of %d bytes", bytes));
  return DeviceResource(data, bytes, [length](void* address) { munmap(address, length); });
}

class CpuDevice final : public Device {
 public:
  DeviceId id() const override { return {}; }
  std::string product_name() const override { return "host memory"; }
  bool is_exclusive() const override { return false; }
  bool uses_mps() const override { return false; }
  std::string unique_name() const override { return "cpu"; }

  // The Linux kernel can drop its caches, so all memory except shared memory is reported as free.
  absl::StatusOr<MemoryUsage> GetMemoryUsage() override {
    struct sysinfo info = {};
    if (sysinfo(&info) != 0) return MakeErrnoError("sysinfo");
    return MemoryUsage{static_cast<int64_t>((info.totalram - info.sharedram) * info.mem_unit),
                       static_cast<int64_t>(info.totalram * info.mem_unit)};
  }

  absl::StatusOr<DeviceResource> AllocateMemory(int64_t bytes) override {
    return MapAnonymous(bytes, PROT_READ | PROT_WRITE);
  }
  absl::StatusOr<DeviceResource> AllocatePinnedMemory(int64_t bytes) override {
    return AllocateMemory(bytes);
  }
  absl::StatusOr<DeviceResource> RegisterHostMemory(void* host, int64_t bytes) override {
    return DeviceResource(host, bytes, [](void*) {});
  }

  int64_t chunk_granularity() const override { return sysconf(_SC_PAGESIZE); }

  // The seals prevent a client from truncating the file, which would raise SIGBUS in every process
  // that maps it.
  absl::StatusOr<Fd> CreateChunk(int64_t bytes) override {
    Fd fd(memfd_create("kvkeep", MFD_CLOEXEC | MFD_ALLOW_SEALING));
    if (!fd.valid() || ftruncate(fd.get(), bytes) != 0 ||
        fcntl(fd.get(), F_ADD_SEALS, F_SEAL_SHRINK | F_SEAL_GROW | F_SEAL_SEAL) != 0) {
      return MakeErrnoError(absl::StrFormat("creating shared memory of %d bytes", bytes));
    }
    return fd;
  }

  absl::StatusOr<DeviceResource> ReserveAddresses(int64_t bytes) override {
    return MapAnonymous(bytes, PROT_NONE);
  }

  absl::Status MapChunk(const Fd& chunk, const ChunkPlacement& placement) override {
    const int protection = PROT_READ | (placement.is_writable ? PROT_WRITE : 0);
    for (int64_t i = 0; i < placement.repeat_count; ++i) {
      if (mmap(placement.address + i * placement.chunk_bytes, placement.chunk_bytes, protection,
               MAP_SHARED | MAP_FIXED, chunk.get(), 0) == MAP_FAILED) {
        return MakeErrnoError(absl::StrFormat("mmap of %d shared bytes", placement.chunk_bytes));
      }
    }
    return absl::OkStatus();
  }

  absl::StatusOr<IpcExport> ExportIpc(const void* /*address*/) override {
    return MakeIpcUnsupportedError();
  }
  absl::StatusOr<DeviceResource> ImportIpc(const IpcHandle& /*handle*/) override {
    return MakeIpcUnsupportedError();
  }

  absl::StatusOr<DeviceResource> CreateStream() override { return DeviceResource(); }
  absl::Status CopyMemory(void* destination, const void* source, int64_t bytes,
                          Stream /*stream*/) override {
    if (bytes > 0) std::memcpy(destination, source, bytes);
    return absl::OkStatus();
  }
  absl::Status CopyRanges(absl::Span<const CopyRange> ranges, Stream /*stream*/) override {
    for (const CopyRange& range : ranges) {
      for (int64_t row = 0; row < range.rows; ++row) {
        std::memcpy(range.destination + row * range.destination_pitch,
                    range.source + row * range.source_pitch, range.bytes);
      }
    }
    return absl::OkStatus();
  }
  absl::Status ZeroMemory(void* destination, int64_t bytes, Stream /*stream*/) override {
    if (bytes > 0) std::memset(destination, 0, bytes);
    return absl::OkStatus();
  }
  absl::Status StoreWithRelease(uint64_t* destination, uint64_t value, Stream /*stream*/) override {
    std::atomic_ref(*destination).store(value, std::memory_order_release);
    return absl::OkStatus();
  }
  absl::Status SynchronizeAllStreams() override { return absl::OkStatus(); }
  absl::Status SynchronizeStream(Stream /*stream*/) override { return absl::OkStatus(); }
  absl::Status SleepUntilStreamIdle(Stream /*stream*/) override { return absl::OkStatus(); }
  absl::Status AddStreamDependency(Stream /*producer*/, Stream /*consumer*/) override {
    return absl::OkStatus();
  }
  absl::StatusOr<bool> IsCapturing(Stream /*stream*/) override { return false; }
  void EnableRelaxedCaptureMode() override {}

 private:
  static absl::Status MakeIpcUnsupportedError() {
    return absl::InvalidArgumentError("device cpu does not support CUDA IPC; use a shared buffer");
  }
};

}  // namespace

Device& GetCpuDevice() {
  static Device* const device = new CpuDevice;
  return *device;
}

}  // namespace kvkeep
