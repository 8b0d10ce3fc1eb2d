#include "server/tiers/tier.h"

#include <algorithm>
#include <utility>
#include <vector>

#include "absl/cleanup/cleanup.h"
#include "kernels/base/status_macros.h"
#include "kernels/base/thread.h"

namespace kvkeep {
namespace {

// Bounds the wait for a hung GPU copy. The disk timeouts are shorter.
constexpr absl::Duration kWriterTimeout = absl::Seconds(45);

}  // namespace

Tier::Tier(std::unique_ptr<StorageBackend> backend, const std::string& identity,
           int32_t pool_page_count, EvictionKind eviction)
    : backend_(std::move(backend)),
      index_(backend_->slot_table(), identity, eviction),
      write_requests_(pool_page_count,
                      [this] {
                        const absl::MutexLock lock(&mutex_);
                        has_write_requests_ = true;
                      }),
      writer_(*backend_, index_, write_requests_, pool_page_count) {}

absl::Status Tier::StartWriter() {
  const absl::MutexLock lock(&mutex_);
  KVKEEP_ASSIGN_OR_RETURN(thread_, StartThread([this] { RunWriter(); }));
  return absl::OkStatus();
}

void Tier::StopWriter() {
  std::thread thread;
  {
    const absl::MutexLock lock(&mutex_);
    is_stopping_ = true;
    thread.swap(thread_);
  }
  backend_->InterruptWaits();
  if (thread.joinable()) thread.join();
}

void Tier::WriteRequestedPages() {
  writer_.TakeRequests();
  WriteBacklog().IgnoreError();
}

v1::TierStatus Tier::GetStatus() const {
  v1::TierStatus status;
  // Requests move from `write_requests_` to the writer's backlog, so `write_requests_` is read
  // first to avoid undercounting.
  const int64_t request_count = write_requests_.size();
  status.set_backlog(request_count + writer_.backlog_size());
  index_.FillStatus(status);
  status.set_capacity(std::ssize(backend_->slot_table()));
  backend_->FillStatus(status);
  return status;
}

void Tier::LoadPages(absl::Span<PageLoad> pages, CancelCheck is_cancelled) {
  std::vector<PageLoad*> loads;
  std::vector<SlotCopy> copies = index_.BeginRead(pages, loads);
  if (copies.empty()) return;
  const absl::Status status = backend_->ReadSlots(absl::MakeSpan(copies), is_cancelled);
  // A drop cancels the loads of its scope and then zeroes slots that they may still be reading, so
  // the errors of a cancelled load are not reported.
  if (!status.ok() && !is_cancelled()) index_.ReportStatus(status);
  for (size_t i = 0; i < copies.size(); ++i) loads[i]->is_loaded = copies[i].is_copied;
  index_.EndRead(copies);
}

absl::Status Tier::SyncPages(CancelCheck is_cancelled) {
  ++sync_waiter_count_;
  const absl::Cleanup end_wait = [this] { --sync_waiter_count_; };
  return SubmitRequestAndWait(kSyncRequest, is_cancelled);
}

int64_t Tier::DropPages(std::optional<ScopeTag> scope, uint64_t epoch) {
  const int64_t page_count = index_.DropPages(scope);
  const absl::MutexLock lock(&mutex_);
  drop_epoch_ = std::max(drop_epoch_, epoch);
  SubmitRequest(kDiscardRequest);
  return page_count;
}

absl::Status Tier::WaitForDrops(CancelCheck is_cancelled) {
  return SubmitRequestAndWait(kDiscardRequest, is_cancelled);
}

uint64_t Tier::SubmitRequest(RequestKind kind) {
  RequestCounter& requests = requests_[kind];
  if (!requests.is_pending()) progress_time_ = absl::Now();  // The timeout excludes idle time.
  return ++requests.submitted_count;
}

absl::Status Tier::SubmitRequestAndWait(RequestKind kind, CancelCheck is_cancelled) {
  const absl::MutexLock lock(&mutex_);
  const uint64_t request_number = SubmitRequest(kind);
  const auto is_completed = [&] {
    mutex_.AssertReaderHeld();
    return requests_[kind].completed_count >= request_number;
  };
  const auto should_stop = [&] {
    mutex_.AssertReaderHeld();
    return is_stopping_ || is_cancelled();
  };
  const absl::Status wait_status =
      WaitUntil(mutex_, is_completed, progress_time_, kWriterTimeout, should_stop);
  KVKEEP_RETURN_IF_ERROR(AnnotateStatus(wait_status, "waiting for a tier's writer"));
  return requests_[kind].status;
}

void Tier::RunWriter() {
  const auto has_work = [this] {
    mutex_.AssertReaderHeld();
    return is_stopping_ || has_write_requests_ ||
           std::ranges::any_of(requests_, &RequestCounter::is_pending);
  };
  while (true) {
    {
      const absl::MutexLock lock(&mutex_);
      if (writer_.backlog_size() == 0) mutex_.Await(absl::Condition(&has_work));
      if (is_stopping_) return;
      has_write_requests_ = false;
      progress_time_ = absl::Now();
    }
    ServeRequests(kDiscardRequest);
    ServeRequests(kSyncRequest);
    writer_.TakeRequests();
    writer_.WriteBatch(sync_waiter_count_).IgnoreError();
  }
}

void Tier::ServeRequests(RequestKind kind) {
  uint64_t submitted_count = 0;
  {
    const absl::MutexLock lock(&mutex_);
    if (!requests_[kind].is_pending()) return;
    submitted_count = requests_[kind].submitted_count;
  }
  absl::Status status = kind == kSyncRequest ? WriteAllPagesAndSync() : DiscardStaleSlotsAndSync();
  index_.ReportStatus(status);
  const absl::MutexLock lock(&mutex_);
  requests_[kind].completed_count = submitted_count;
  requests_[kind].status = std::move(status);
  progress_time_ = absl::Now();
}

absl::Status Tier::DiscardStaleSlotsAndSync() {
  uint64_t epoch = 0;
  {
    const absl::MutexLock lock(&mutex_);
    epoch = drop_epoch_;
  }
  absl::Status status = writer_.DiscardStaleSlots([this] { RecordProgress(); });
  status.Update(backend_->SyncStorage(status.ok() ? epoch : 0));
  return status;
}

absl::Status Tier::WriteAllPagesAndSync() {
  writer_.ResetRetryDelay();
  writer_.TakeRequests();
  absl::Status status = WriteBacklog();
  // DiscardStaleSlots also records the corrupt slots' pages that are still in the pool, so that
  // they are rewritten.
  if (status.ok()) status = writer_.DiscardStaleSlots([this] { RecordProgress(); });
  if (status.ok()) {
    writer_.BeginRewrite();
    status = WriteBacklog();
    writer_.EndRewrite();
  }
  status.Update(DiscardStaleSlotsAndSync());
  status.Update(backend_->CheckFilesLinked());
  return status;
}

absl::Status Tier::WriteBacklog() {
  absl::Status status;
  while (writer_.backlog_size() > 0) {
    {
      const absl::MutexLock lock(&mutex_);
      if (is_stopping_) {
        return absl::CancelledError(absl::StrFormat(
            "the tier was stopped with %d pages in its write backlog", writer_.backlog_size()));
      }
      progress_time_ = absl::Now();
    }
    ServeRequests(kDiscardRequest);  // A drop does not wait for the backlog.
    status.Update(writer_.WriteBatch(sync_waiter_count_));
  }
  return status;
}

void Tier::RecordProgress() {
  const absl::MutexLock lock(&mutex_);
  progress_time_ = absl::Now();
}

}  // namespace kvkeep
