#include "server/tiers/disk_queue.h"

#include <libaio.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <cstdlib>
#include <ranges>
#include <utility>
#include <vector>

#include "kernels/base/status_macros.h"

namespace kvkeep {
namespace {

constexpr int64_t kIoBatchBytes = 8 << 20;
constexpr int64_t kMaxIoBatchSlots = 64;
constexpr int64_t kMaxBatchCount = 8;
// The staging memory is pinned. It exceeds kMaxStagingBytes only if one slot does.
constexpr int64_t kMaxStagingBytes = 256 << 20;
constexpr int32_t kSkippedSlot = -1;

// libaio returns a negated errno value as its `result`.
absl::Status MakeAioError(const char* operation, int64_t result) {
  return absl::ErrnoToStatus(static_cast<int>(-result), operation);
}

}  // namespace

// Owns all memory that in-flight requests use. Only executor jobs call it, except that DiskQueue
// may access a batch's buffer and results after WaitForBatch has returned.
class DiskQueue::AioContext {
 public:
  AioContext(std::shared_ptr<const DiskFiles> files, DeviceResource staging, int32_t batch_count)
      : files_(std::move(files)), staging_(std::move(staging)), batches_(batch_count) {}
  ~AioContext() {
    if (context_ != nullptr) io_destroy(context_);
  }

  const DiskFiles& files() const { return *files_; }
  char* GetBatchBuffer(int batch_index) const {
    return staging_.as<char>() + batch_index * (staging_.bytes() / std::ssize(batches_));
  }
  bool IsTransferred(int batch_index, size_t index) const {
    return batches_[batch_index].transferred_bytes[index] == files_->slot_bytes();
  }

  absl::Status InitializeContext(int32_t slot_count) {
    const int result = io_setup(static_cast<int>(slot_count * requests_per_slot_), &context_);
    return result == 0 ? absl::OkStatus() : MakeAioError("io_setup", result);
  }

  absl::Status SubmitRequests(int batch_index, const std::vector<int32_t>& slots, bool is_write) {
    IoBatch& batch = batches_[batch_index];
    batch.requests.resize(slots.size() * requests_per_slot_);
    batch.transferred_bytes = {};
    batch.status = absl::OkStatus();
    const int64_t slot_bytes = files_->slot_bytes();
    std::vector<iocb*> requests;
    for (const auto [index, request] : std::views::enumerate(batch.requests)) {
      const int64_t slot_index = index / requests_per_slot_;
      if (slots[slot_index] == kSkippedSlot) continue;
      const int64_t offset = index % requests_per_slot_ * kIoBatchBytes;
      (is_write ? io_prep_pwrite : io_prep_pread)(
          &request, files_->pages_file().get(),
          GetBatchBuffer(batch_index) + slot_index * slot_bytes + offset,
          std::min(kIoBatchBytes, slot_bytes - offset), slots[slot_index] * slot_bytes + offset);
      request.data = &batch;
      requests.push_back(&request);
    }
    // io_submit blocks while the disk's queue is full, so the requests of a large slot are
    // submitted one at a time, and each reports progress.
    while (batch.pending_count < std::ssize(requests)) {
      const int64_t request_count =
          requests_per_slot_ > 1 ? 1 : std::ssize(requests) - batch.pending_count;
      const int submitted_count =
          io_submit(context_, request_count, &requests[batch.pending_count]);
      if (submitted_count < 0) {
        return MakeAioError(is_write ? "submitting writes" : "submitting reads", submitted_count);
      }
      batch.pending_count += submitted_count;
      DiskExecutor::ReportProgress();
    }
    return absl::OkStatus();
  }

  absl::Status WaitForBatch(int batch_index) {
    std::array<io_event, kMaxIoBatchSlots> events = {};
    while (batches_[batch_index].pending_count > 0) {
      const int event_count = io_getevents(context_, 1, events.size(), events.data(), nullptr);
      if (event_count == -EINTR) continue;
      // io_getevents fails only for an invalid argument, and requests may still write to the
      // buffer.
      if (event_count < 0) std::abort();
      DiskExecutor::ReportProgress();
      for (const io_event& event : absl::MakeSpan(events.data(), event_count)) RecordResult(event);
    }
    return batches_[batch_index].status;
  }

 private:
  struct IoBatch {
    std::vector<iocb> requests;  // `requests_per_slot_` consecutive requests for each slot.
    std::array<int64_t, kMaxIoBatchSlots> transferred_bytes = {};  // One count for each slot.
    int pending_count = 0;
    absl::Status status;
  };

  void RecordResult(const io_event& event) const {
    IoBatch& batch = *static_cast<IoBatch*>(event.data);
    --batch.pending_count;
    const auto result = static_cast<int64_t>(event.res);
    if (result < 0) {
      batch.status.Update(MakeAioError("slot I/O", result));
    } else if (std::cmp_not_equal(result, event.obj->u.c.nbytes)) {
      batch.status.Update(
          DataLoss("a slot's I/O transferred %d of %d bytes", result, event.obj->u.c.nbytes));
    } else {
      batch.transferred_bytes[(event.obj - batch.requests.data()) / requests_per_slot_] += result;
    }
  }

  const std::shared_ptr<const DiskFiles> files_;
  // A large slot is split, because Linux transfers less than 2 GiB in one request, and only a
  // completed request shows that the disk makes progress.
  const int64_t requests_per_slot_ = (files_->slot_bytes() + kIoBatchBytes - 1) / kIoBatchBytes;
  const DeviceResource staging_;
  io_context_t context_ = nullptr;
  std::vector<IoBatch> batches_;
};

DiskQueue::DiskQueue(int64_t slot_bytes, absl::Duration timeout)
    : batch_count_(static_cast<int32_t>(
          std::clamp<int64_t>(kMaxStagingBytes / slot_bytes, 1, kMaxBatchCount))),
      batch_slot_count_(static_cast<int32_t>(
          std::clamp<int64_t>(kIoBatchBytes / slot_bytes, 1, kMaxIoBatchSlots))),
      timeout_(timeout) {}

absl::StatusOr<std::unique_ptr<DiskQueue>> DiskQueue::Create(const PoolPages& pool_pages,
                                                             std::shared_ptr<const DiskFiles> files,
                                                             absl::Duration timeout) {
  const int64_t slot_bytes = files->slot_bytes();
  std::unique_ptr<DiskQueue> queue(new DiskQueue(slot_bytes, timeout));
  KVKEEP_ASSIGN_OR_RETURN(DeviceResource staging,
                          pool_pages.AllocateStaging(queue->depth() * slot_bytes));
  queue->context_ =
      std::make_shared<AioContext>(std::move(files), std::move(staging), queue->batch_count_);
  KVKEEP_RETURN_IF_ERROR(
      queue->executor_.RunJob(timeout, [context = queue->context_, depth = queue->depth()] {
        return context->InitializeContext(depth);
      }));
  return queue;
}

DiskQueue::~DiskQueue() { executor_.ReleaseInBackground(std::move(context_)); }

absl::Status DiskQueue::WriteSlots(absl::Span<SlotCopy> copies, StageFunction fill_batch) {
  return TransferSlots(copies, /*is_write=*/true, fill_batch, IsNeverCancelled);
}

absl::Status DiskQueue::ReadSlots(absl::Span<SlotCopy> copies, StageFunction consume_batch,
                                  CancelCheck is_cancelled) {
  return TransferSlots(copies, /*is_write=*/false, consume_batch, is_cancelled);
}

absl::Status DiskQueue::RunFileJob(FileJob job, CancelCheck is_cancelled) {
  return executor_.RunJob(
      timeout_,
      [context = context_, batch_count = batch_count_, job = std::move(job)] mutable {
        for (int batch_index = 0; batch_index < batch_count; ++batch_index) {
          context->WaitForBatch(batch_index).IgnoreError();
        }
        return job(context->files());
      },
      is_cancelled);
}

absl::Status DiskQueue::TransferSlots(absl::Span<SlotCopy> copies, bool is_write,
                                      StageFunction stage, CancelCheck is_cancelled) {
  // The staging memory cannot be reused until abandoned requests have completed.
  KVKEEP_RETURN_IF_ERROR(
      RunFileJob([](const DiskFiles&) { return absl::OkStatus(); }, is_cancelled));
  const auto get_batch_copies = [&](int64_t batch_number) {
    return copies.subspan(batch_number * batch_slot_count_, batch_slot_count_);
  };
  absl::Status status;
  const int64_t total_batch_count =
      (std::ssize(copies) + batch_slot_count_ - 1) / batch_slot_count_;
  // Each iteration completes the previous batch in a staging buffer, and submits the next one.
  for (int64_t batch_number = 0; batch_number < total_batch_count + batch_count_; ++batch_number) {
    const int batch_index = static_cast<int>(batch_number % batch_count_);
    if (batch_number >= batch_count_) {
      const absl::Span<SlotCopy> completed_copies = get_batch_copies(batch_number - batch_count_);
      const absl::Status io_status = CompleteBatch(batch_index, completed_copies, is_cancelled);
      if (IsInterrupted(io_status)) return io_status;
      status.Update(io_status);
      if (!is_write) status.Update(stage(completed_copies, context_->GetBatchBuffer(batch_index)));
    }
    if (batch_number >= total_batch_count) continue;
    if (is_write) {
      status.Update(stage(get_batch_copies(batch_number), context_->GetBatchBuffer(batch_index)));
    }
    const absl::Status submit_status =
        SubmitBatch(batch_index, get_batch_copies(batch_number), is_write, is_cancelled);
    if (IsInterrupted(submit_status)) return submit_status;
    status.Update(submit_status);
  }
  return status;
}

absl::Status DiskQueue::SubmitBatch(int batch_index, absl::Span<SlotCopy> copies, bool is_write,
                                    CancelCheck is_cancelled) {
  std::vector<int32_t> slots;
  for (SlotCopy& copy : copies) {
    slots.push_back(std::exchange(copy.is_copied, false) || !is_write ? copy.slot : kSkippedSlot);
  }
  return executor_.RunJob(
      timeout_,
      [context = context_, batch_index, slots = std::move(slots), is_write] {
        return context->SubmitRequests(batch_index, slots, is_write);
      },
      is_cancelled);
}

absl::Status DiskQueue::CompleteBatch(int batch_index, absl::Span<SlotCopy> copies,
                                      CancelCheck is_cancelled) {
  absl::Status status = executor_.RunJob(
      timeout_, [context = context_, batch_index] { return context->WaitForBatch(batch_index); },
      is_cancelled);
  if (IsInterrupted(status)) return status;
  for (size_t i = 0; i < copies.size(); ++i) {
    copies[i].is_copied = context_->IsTransferred(batch_index, i);
  }
  return status;
}

}  // namespace kvkeep
