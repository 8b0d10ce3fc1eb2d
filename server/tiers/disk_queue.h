// Reads or writes slots of the pages file with asynchronous I/O, in pipelined batches. The disk
// accesses only the queue's staging memory, so a caller can abandon blocked requests.
#pragma once

#include <memory>

#include "absl/functional/function_ref.h"
#include "server/memory/page_copier.h"
#include "server/tiers/disk_executor.h"
#include "server/tiers/disk_files.h"

namespace kvkeep {

// Not thread-safe, except for InterruptWaits.
class DiskQueue {
 public:
  // Processes one batch, whose slots are contiguous in the staging memory at `bytes`.
  using StageFunction = absl::FunctionRef<absl::Status(absl::Span<SlotCopy>, char* bytes)>;
  using FileJob = std::move_only_function<absl::Status(const DiskFiles&)>;

  // Calls on the queue return kDeadlineExceeded once the disk has made no progress for `timeout`.
  static absl::StatusOr<std::unique_ptr<DiskQueue>> Create(const PoolPages& pool_pages,
                                                           std::shared_ptr<const DiskFiles> files,
                                                           absl::Duration timeout);
  ~DiskQueue();

  // Returns the number of slots that fit in the staging memory.
  int32_t depth() const { return batch_count_ * batch_slot_count_; }

  // Calls `fill_batch` to stage each batch, and writes the slots for which it sets `is_copied`.
  // Clears `is_copied` for each write that fails.
  absl::Status WriteSlots(absl::Span<SlotCopy> copies, StageFunction fill_batch);
  // Reads each batch, sets `is_copied` for the reads that succeeded, and calls `consume_batch`.
  absl::Status ReadSlots(absl::Span<SlotCopy> copies, StageFunction consume_batch,
                         CancelCheck is_cancelled);
  // Runs `job`, which must own its captures, once every abandoned request has completed.
  absl::Status RunFileJob(FileJob job, CancelCheck is_cancelled = IsNeverCancelled);
  void InterruptWaits() { executor_.InterruptWaits(); }

 private:
  class AioContext;

  DiskQueue(int64_t slot_bytes, absl::Duration timeout);

  absl::Status TransferSlots(absl::Span<SlotCopy> copies, bool is_write, StageFunction stage,
                             CancelCheck is_cancelled);
  absl::Status SubmitBatch(int batch_index, absl::Span<SlotCopy> copies, bool is_write,
                           CancelCheck is_cancelled);
  absl::Status CompleteBatch(int batch_index, absl::Span<SlotCopy> copies,
                             CancelCheck is_cancelled);

  const int32_t batch_count_;
  const int32_t batch_slot_count_;
  const absl::Duration timeout_;
  DiskExecutor executor_;
  std::shared_ptr<AioContext> context_;
};

}  // namespace kvkeep
