#include "server/tiers/disk_backend.h"

#include <algorithm>
#include <list>
#include <ranges>

#include "absl/cleanup/cleanup.h"
#include "kernels/base/byte_size.h"
#include "kernels/base/status_macros.h"
#include "server/tiers/disk_queue.h"

namespace kvkeep {
namespace {

// Limits one WriteSlots call, because a waiter for the tier's writer sees no progress during it.
constexpr int64_t kMaxDiskWriteBytes = 1 << 30;

// The disk queue and the page copier for one direction: reads or writes.
struct IoChannel {
  static absl::StatusOr<IoChannel> Create(const PoolPages& pool_pages,
                                          std::shared_ptr<const DiskFiles> files,
                                          absl::Duration timeout) {
    KVKEEP_ASSIGN_OR_RETURN(auto queue, DiskQueue::Create(pool_pages, std::move(files), timeout));
    KVKEEP_ASSIGN_OR_RETURN(PageCopier copier, PageCopier::Create(pool_pages));
    return IoChannel{std::move(queue), std::move(copier)};
  }

  std::unique_ptr<DiskQueue> queue;
  PageCopier copier;
};

constexpr auto kSplitIntoRuns =
    std::views::chunk_by([](int32_t slot, int32_t next) { return next == slot + 1; });

class DiskBackend final : public StorageBackend {
 public:
  DiskBackend(DiskTierLocation location, int64_t page_bytes, int32_t requested_slot_count,
              DiskFiles::OpenResult open_result, IoChannel writer, IoChannel reader)
      : location_(std::move(location)),
        page_bytes_(page_bytes),
        slot_bytes_(DiskFiles::ComputeSlotBytes(page_bytes)),
        requested_slot_count_(requested_slot_count),
        slot_table_(std::move(open_result.slot_table)),
        is_entry_changed_(slot_table_.size()),
        drop_epoch_(open_result.drop_epoch),
        writer_(std::move(writer)),
        reader_(std::move(reader)) {}

  absl::Span<SlotEntry> slot_table() override { return absl::MakeSpan(slot_table_); }
  int32_t batch_page_count() const override {
    return static_cast<int32_t>(
        std::clamp<int64_t>(kMaxDiskWriteBytes / slot_bytes_, 1, 4 * writer_.queue->depth()));
  }

  absl::Status WriteSlots(absl::Span<SlotCopy> copies,
                          const std::atomic<int>& /*waiter_count*/) override {
    // The invalidated entries are written first, so that after a crash they identify the slots that
    // contain stale bytes.
    KVKEEP_RETURN_IF_ERROR(WriteChangedEntries());
    return AnnotateError(
        writer_.queue->WriteSlots(copies, [&](absl::Span<SlotCopy> batch, char* bytes) {
          for (SlotCopy& copy : batch) copy.is_copied = true;
          absl::Status status = writer_.copier.CopyPagesToHost(ListHostCopies(batch, bytes));
          for (size_t i = 0; i < batch.size(); ++i) {
            batch[i].is_copied = status.ok();
            batch[i].checksum = ComputePageChecksum(batch[i], bytes + i * slot_bytes_, page_bytes_);
          }
          return status;
        }));
  }

  absl::Status ReadSlots(absl::Span<SlotCopy> copies, CancelCheck is_cancelled) override {
    // Reading at most `part_slot_count` slots at a time lets a short load complete before a long
    // load.
    const size_t part_slot_count = size_t{16} * reader_.queue->depth();
    absl::Status status;
    for (size_t begin = 0; begin < copies.size(); begin += part_slot_count) {
      const absl::Status part_status =
          ReadSlotRange(copies.subspan(begin, part_slot_count), is_cancelled);
      status.Update(part_status);
      if (IsInterrupted(part_status)) break;
    }
    return AnnotateError(status);
  }

  absl::Status DiscardSlots(absl::Span<const int32_t> slots) override {
    return AnnotateError(writer_.queue->RunFileJob(
        [slots = std::vector(slots.begin(), slots.end())](const DiskFiles& files) {
          for (const auto run : slots | kSplitIntoRuns) {
            KVKEEP_RETURN_IF_ERROR(files.DiscardSlots(run.front(), std::ssize(run)));
          }
          return absl::OkStatus();
        }));
  }

  void MarkEntryChanged(int32_t slot) override {
    if (!is_entry_changed_[slot]) changed_slots_.push_back(slot);
    is_entry_changed_[slot] = true;
  }

  absl::Status WriteChangedEntries() override {
    if (changed_slots_.empty()) return absl::OkStatus();
    std::ranges::sort(changed_slots_);
    std::vector<DiskFiles::EntryRun> runs;
    for (const auto run : changed_slots_ | kSplitIntoRuns) {
      const auto first_entry = slot_table_.begin() + run.front();
      runs.push_back({run.front(), {first_entry, first_entry + std::ssize(run)}});
    }
    KVKEEP_RETURN_IF_ERROR(
        AnnotateError(writer_.queue->RunFileJob([runs = std::move(runs)](const DiskFiles& files) {
          for (const DiskFiles::EntryRun& run : runs) {
            KVKEEP_RETURN_IF_ERROR(files.WriteEntries(run));
          }
          return absl::OkStatus();
        })));
    for (const int32_t slot : std::exchange(changed_slots_, {})) is_entry_changed_[slot] = false;
    return absl::OkStatus();
  }

  absl::Status SyncStorage(uint64_t drop_epoch) override {
    KVKEEP_RETURN_IF_ERROR(WriteChangedEntries());
    KVKEEP_RETURN_IF_ERROR(AnnotateError(writer_.queue->RunFileJob(&DiskFiles::SyncFiles)));
    if (drop_epoch <= drop_epoch_) return absl::OkStatus();
    // If a power failure loses the header write, the drop is applied again, which is harmless.
    KVKEEP_RETURN_IF_ERROR(AnnotateError(writer_.queue->RunFileJob(
        [drop_epoch](const DiskFiles& files) { return files.WriteHeader(drop_epoch); })));
    drop_epoch_ = drop_epoch;
    return absl::OkStatus();
  }

  absl::Status CheckFilesLinked() override {
    return AnnotateError(writer_.queue->RunFileJob(&DiskFiles::CheckFilesLinked));
  }

  void InterruptWaits() override { writer_.queue->InterruptWaits(); }

  void FillStatus(v1::TierStatus& status) const override {
    status.set_name("disk");
    status.set_page_bytes(page_bytes_);
    status.set_folder(location_.directory);
    if (status.problem().empty() && status.capacity() < requested_slot_count_) {
      status.set_problem(absl::StrFormat("the disk had free space for only %s of the requested %s",
                                         FormatSize(status.capacity() * slot_bytes_),
                                         FormatSize(requested_slot_count_ * slot_bytes_)));
    }
  }

 private:
  absl::Status AnnotateError(const absl::Status& status) const {
    return status.ok() ? status : AnnotateStatus(status, location_.GetDisplayName());
  }

  // Returns a copy between the pool and `bytes` for each slot of `batch` that has `is_copied` set.
  std::vector<PageCopier::HostCopy> ListHostCopies(absl::Span<const SlotCopy> batch,
                                                   char* bytes) const {
    std::vector<PageCopier::HostCopy> host_copies;
    for (size_t i = 0; i < batch.size(); ++i) {
      if (batch[i].is_copied) host_copies.push_back({batch[i].page, bytes + i * slot_bytes_});
    }
    return host_copies;
  }

  // Loads acquire `reader_` one at a time, in arrival order. No lock is held during the I/O.
  absl::Status ReadSlotRange(absl::Span<SlotCopy> copies, CancelCheck is_cancelled) {
    const absl::Cleanup dequeue_reader = [&] {
      const absl::MutexLock lock(&read_queue_mutex_);
      waiting_readers_.remove(copies.data());
    };
    {
      const absl::MutexLock lock(&read_queue_mutex_);
      if (waiting_readers_.empty()) read_progress_time_ = absl::Now();
      waiting_readers_.push_back(copies.data());
      const auto is_first = [&] {
        read_queue_mutex_.AssertReaderHeld();
        return waiting_readers_.front() == copies.data();
      };
      KVKEEP_RETURN_IF_ERROR(WaitUntil(read_queue_mutex_, is_first, read_progress_time_,
                                       kDiskReadTimeout, is_cancelled));
    }
    return reader_.queue->ReadSlots(
        copies, [&](auto batch, char* bytes) { return VerifyAndCopyBatch(batch, bytes); },
        is_cancelled);
  }

  absl::Status VerifyAndCopyBatch(absl::Span<SlotCopy> batch, char* bytes) {
    absl::Status checksum_status;
    for (size_t i = 0; i < batch.size(); ++i) {
      SlotCopy& copy = batch[i];
      if (copy.is_copied &&
          ComputePageChecksum(copy, bytes + i * slot_bytes_, page_bytes_) != copy.checksum) {
        copy.is_copied = false;
        checksum_status =
            absl::DataLossError("a page read from the pages file failed its checksum");
      }
      copy.is_corrupt = !copy.is_copied;
    }
    const absl::Status copy_status = reader_.copier.CopyPagesFromHost(ListHostCopies(batch, bytes));
    for (SlotCopy& copy : batch) copy.is_copied &= copy_status.ok();
    const absl::MutexLock lock(&read_queue_mutex_);
    read_progress_time_ = absl::Now();
    return copy_status.ok() ? checksum_status : copy_status;
  }

  const DiskTierLocation location_;
  const int64_t page_bytes_;
  const int64_t slot_bytes_;
  const int32_t requested_slot_count_;
  std::vector<SlotEntry> slot_table_;
  std::vector<bool> is_entry_changed_;
  std::vector<int32_t> changed_slots_;
  uint64_t drop_epoch_;
  IoChannel writer_;
  IoChannel reader_;

  absl::Mutex read_queue_mutex_;
  std::list<const SlotCopy*> waiting_readers_ ABSL_GUARDED_BY(read_queue_mutex_);
  absl::Time read_progress_time_ ABSL_GUARDED_BY(read_queue_mutex_);
};

}  // namespace

absl::StatusOr<std::unique_ptr<StorageBackend>> CreateDiskBackend(const PoolPages& pool_pages,
                                                                  const DiskTierLocation& location,
                                                                  DiskFiles::OpenResult open_result,
                                                                  int32_t requested_slot_count) {
  KVKEEP_ASSIGN_OR_RETURN(IoChannel writer,
                          IoChannel::Create(pool_pages, open_result.files, kDiskWriteTimeout));
  KVKEEP_ASSIGN_OR_RETURN(
      IoChannel reader,
      IoChannel::Create(pool_pages, std::move(open_result.files), kDiskReadTimeout));
  return std::make_unique<DiskBackend>(location, pool_pages.page_bytes(), requested_slot_count,
                                       std::move(open_result), std::move(writer),
                                       std::move(reader));
}

}  // namespace kvkeep
