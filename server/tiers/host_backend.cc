#include "server/tiers/host_backend.h"

#include <sys/mman.h>
#include <sys/stat.h>

#include <algorithm>
#include <atomic>
#include <cstring>
#include <deque>
#include <thread>

#include "kernels/base/byte_size.h"
#include "kernels/base/status_macros.h"
#include "kernels/base/thread.h"
#include "server/base/log.h"
#include "server/tiers/host_memory.h"
#include "server/tiers/parallel_loop.h"

namespace kvkeep {
namespace {

// Batches are large enough that the per-batch overhead is negligible.
constexpr int64_t kHostWriteBatchBytes = 512 << 20;
constexpr int64_t kHostReadBatchBytes = 1 << 30;
// An engine's device-to-host copies wait while the tier occupies the copy engine, so background
// writes are split into bursts of this size.
constexpr int64_t kBurstBytes = 4 << 20;
// The burst size while a caller waits for a sync. One burst is hashed while the next is copied.
constexpr int64_t kFullSpeedBurstBytes = 32 << 20;
// A core hashes about 7 GB/s from memory, and PCIe 5.0 transfers 55 GB/s.
constexpr size_t kMaxHashThreads = 12;
constexpr size_t kMaxHashTasks = 1024;
constexpr int64_t kHashChunkBytes = 1 << 20;

// The memory contains the slot table, followed by regions of whole slots. Each region is pinned
// separately, because pinning blocks the process's other CUDA calls. The keeper holds memory in
// this layout across upgrades, so the layout must not change.
struct HostLayout {
  static constexpr int64_t kRegionBytes = 64 << 20;
  static constexpr int64_t kAlignment = 2 << 20;

  HostLayout(int64_t slot_bytes, int32_t slot_count)
      : slot_bytes(slot_bytes),
        slot_count(slot_count),
        slots_per_region(std::max<int64_t>(kRegionBytes / slot_bytes, 1)) {}

  int64_t GetSlotOffset(int64_t slot) const {
    return RoundUp(slot_count * sizeof(SlotEntry), kAlignment) +
           slot / slots_per_region * RoundUp(slots_per_region * slot_bytes, 64 << 10) +
           slot % slots_per_region * slot_bytes;
  }
  int64_t ComputeTotalBytes() const {
    return RoundUp(GetSlotOffset(slot_count - 1) + slot_bytes, 64 << 10);
  }

  int64_t slot_bytes;
  int64_t slot_count;
  int64_t slots_per_region;
};

class HostBackend final : public StorageBackend {
 public:
  HostBackend(HostLayout layout, std::unique_ptr<HostMemory> file, DeviceResource memory,
              PageCopier writer, PageCopier reader)
      : layout_(layout),
        file_(std::move(file)),
        memory_(std::move(memory)),
        writer_(std::move(writer)),
        reader_(std::move(reader)) {
    madvise(memory_.data(), memory_.bytes(), MADV_HUGEPAGE);
  }

  absl::Status StartPinning(Device& device) {
    KVKEEP_ASSIGN_OR_RETURN(pinning_thread_, StartThread([this, &device] { PinRegions(device); }));
    return absl::OkStatus();
  }

  ~HostBackend() override {
    is_stopping_ = true;
    if (pinning_thread_.joinable()) pinning_thread_.join();
  }

  absl::Span<SlotEntry> slot_table() override {
    return {memory_.as<SlotEntry>(), static_cast<size_t>(layout_.slot_count)};
  }
  int32_t batch_page_count() const override {
    return std::min(CountPagesInBytes(kHostWriteBatchBytes), 4096);
  }

  absl::Status WriteSlots(absl::Span<SlotCopy> copies,
                          const std::atomic<int>& waiter_count) override {
    std::deque<ParallelLoop> hash_loop;  // Hashes earlier bursts concurrently with later copies.
    while (!copies.empty()) {
      const auto burst = copies.subspan(
          0, CountPagesInBytes(waiter_count > 0 ? kFullSpeedBurstBytes : kBurstBytes));
      KVKEEP_RETURN_IF_ERROR(
          RecordCopyStatus(writer_.CopyPagesToHost(ListHostCopies(burst)), burst));
      hash_loop.emplace_back(hash_threads_, burst.size(), CountPagesInBytes(kHashChunkBytes),
                             [this, burst](int64_t i) { burst[i].checksum = HashSlot(burst[i]); });
      copies.remove_prefix(burst.size());
    }
    return absl::OkStatus();
  }

  absl::Status ReadSlots(absl::Span<SlotCopy> copies, CancelCheck is_cancelled) override {
    absl::Status status;
    while (!copies.empty() && !is_cancelled()) {
      const auto batch = copies.subspan(0, CountPagesInBytes(kHostReadBatchBytes));
      KVKEEP_RETURN_IF_ERROR(CopyAndVerifySlots(batch, is_cancelled));
      for (SlotCopy& copy : batch) {
        if (!copy.is_corrupt) continue;
        copy.is_copied = false;
        status = absl::DataLossError("reading a host tier slot: the page failed its checksum");
      }
      copies.remove_prefix(batch.size());
    }
    return status;
  }

  // Pinned memory cannot be returned to the kernel, so the slots are overwritten.
  absl::Status DiscardSlots(absl::Span<const int32_t> slots) override {
    const ParallelLoop zero_loop(
        hash_threads_, std::ssize(slots), CountPagesInBytes(kHashChunkBytes),
        [&](int64_t i) { std::memset(GetSlotAddress(slots[i]), 0, layout_.slot_bytes); });
    return absl::OkStatus();
  }

  void FillStatus(v1::TierStatus& status) const override {
    status.set_name("host");
    status.set_page_bytes(layout_.slot_bytes);
    status.set_pinned_bytes(pinned_bytes_);
    if (has_pinning_failed_) {
      status.set_problem(
          absl::StrFormat("only %d bytes of the host tier could be pinned; see the daemon's log",
                          pinned_bytes_.load()));
    }
  }

 private:
  int32_t CountPagesInBytes(int64_t bytes) const {
    return static_cast<int32_t>(std::max<int64_t>(bytes / layout_.slot_bytes, 1));
  }

  char* GetSlotAddress(int32_t slot) const {
    return memory_.as<char>() + layout_.GetSlotOffset(slot);
  }

  uint64_t HashSlot(const SlotCopy& copy) const {
    return ComputePageChecksum(copy, GetSlotAddress(copy.slot), layout_.slot_bytes);
  }

  // The CPU hashes the slots while the copy engine reads them.
  absl::Status CopyAndVerifySlots(absl::Span<SlotCopy> batch, CancelCheck is_cancelled) {
    const ParallelLoop hash_loop(
        hash_threads_, std::ssize(batch), CountPagesInBytes(kHashChunkBytes), [&](int64_t i) {
          batch[i].is_corrupt = batch[i].checksum != 0 && batch[i].checksum != HashSlot(batch[i]);
        });
    const absl::MutexLock lock(&reader_mutex_);
    // The load may have been cancelled while another load held `reader_mutex_`.
    if (is_cancelled()) return absl::OkStatus();
    return RecordCopyStatus(reader_.CopyPagesFromHost(ListHostCopies(batch)), batch);
  }

  std::vector<PageCopier::HostCopy> ListHostCopies(absl::Span<const SlotCopy> copies) const {
    std::vector<PageCopier::HostCopy> host_copies;
    for (const SlotCopy& copy : copies) {
      host_copies.push_back(
          {copy.page, GetSlotAddress(copy.slot), copy.slot / layout_.slots_per_region});
    }
    return host_copies;
  }

  static absl::Status RecordCopyStatus(const absl::Status& status, absl::Span<SlotCopy> copies) {
    for (SlotCopy& copy : copies) copy.is_copied = status.ok();
    return AnnotateStatus(status, "the host tier");
  }

  void PinRegions(Device& device) {
    for (int64_t slot = 0; slot < layout_.slot_count && !is_stopping_;
         slot += layout_.slots_per_region) {
      char* const region = memory_.as<char>() + layout_.GetSlotOffset(slot);
      const int64_t bytes =
          std::min(layout_.slots_per_region, layout_.slot_count - slot) * layout_.slot_bytes;
      madvise(region, bytes, MADV_POPULATE_WRITE);  // Faults the pages in outside CUDA's locks.
      absl::StatusOr<DeviceResource> pinned = device.RegisterHostMemory(region, bytes);
      if (!pinned.ok()) {
        LogWarning("a host tier is pinned only up to %s: %s", FormatSize(pinned_bytes_),
                   pinned.status().message());
        has_pinning_failed_ = true;
        return;
      }
      // The GPU has its own mapping. Keeping the CPU mapping would only slow the process's exit.
      madvise(region, bytes, MADV_DONTNEED);
      pinned_regions_.push_back(*std::move(pinned));
      pinned_bytes_ += bytes;
    }
  }

  const HostLayout layout_;
  const std::unique_ptr<HostMemory> file_;
  const DeviceResource memory_;
  std::vector<DeviceResource> pinned_regions_;
  PageCopier writer_;
  absl::Mutex reader_mutex_;
  PageCopier reader_ ABSL_GUARDED_BY(reader_mutex_);
  std::atomic<int64_t> pinned_bytes_ = 0;
  std::atomic<bool> has_pinning_failed_ = false;
  std::atomic<bool> is_stopping_ = false;
  std::thread pinning_thread_;
  TaskQueue hash_threads_{
      std::clamp<size_t>(std::thread::hardware_concurrency(), 2, kMaxHashThreads + 1) - 1,
      kMaxHashTasks};
};

}  // namespace

absl::StatusOr<std::unique_ptr<StorageBackend>> OpenHostBackend(const PoolPages& pool_pages,
                                                                int32_t slot_count,
                                                                StoreEntry entry, Store& store,
                                                                const std::string& entry_name) {
  const HostLayout layout(pool_pages.page_bytes(), slot_count);
  std::unique_ptr<HostMemory> file;
  if (struct stat file_info = {}; entry.fds.size() == 1 &&
                                  fstat(entry.fds[0].get(), &file_info) == 0 &&
                                  file_info.st_size == layout.ComputeTotalBytes()) {
    file = HostMemory::AdoptDescriptor(std::move(entry.fds[0]));
  } else {
    KVKEEP_ASSIGN_OR_RETURN(file, HostMemory::Create(layout.ComputeTotalBytes()));
    KVKEEP_RETURN_IF_ERROR(store.PutEntry(entry_name, "", {file->fd().get()}));
  }
  KVKEEP_ASSIGN_OR_RETURN(DeviceResource memory,
                          GetCpuDevice().MapChunks({&file->fd(), 1}, layout.ComputeTotalBytes(),
                                                   layout.ComputeTotalBytes()));
  KVKEEP_ASSIGN_OR_RETURN(PageCopier writer, PageCopier::Create(pool_pages));
  KVKEEP_ASSIGN_OR_RETURN(PageCopier reader, PageCopier::Create(pool_pages));
  auto backend = std::make_unique<HostBackend>(layout, std::move(file), std::move(memory),
                                               std::move(writer), std::move(reader));
  Device& device = *pool_pages.shards[0].device;
  if (device.id().is_cuda()) KVKEEP_RETURN_IF_ERROR(backend->StartPinning(device));
  return backend;
}

}  // namespace kvkeep
