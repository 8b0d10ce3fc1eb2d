#include "server/tiers/tier_writer.h"

#include <algorithm>
#include <ranges>
#include <utility>

#include "absl/time/clock.h"
#include "kernels/base/status_macros.h"

namespace kvkeep {
namespace {

constexpr absl::Duration kRetryDelay = absl::Seconds(1);
constexpr int kWriteBatchesPerDiscard = 4;

}  // namespace

TierWriter::TierWriter(StorageBackend& backend, TierIndex& index, WriteRequestQueue& requests,
                       int32_t pool_page_count)
    : backend_(backend),
      index_(index),
      requests_(requests),
      slot_table_(backend.slot_table()),
      pool_page_count_(pool_page_count),
      pool_pages_(pool_page_count),
      source_pages_(slot_table_.size()) {}

void TierWriter::AddToBacklog(PageId page) {
  if (!std::exchange(pool_pages_[page].is_in_backlog, true)) backlog_.push_back(page);
}

const WriteRequest* TierWriter::FindSourceRequest(int32_t slot) const {
  if (source_pages_[slot] == kNoPage) return nullptr;
  const WriteRequest& request = pool_pages_[source_pages_[slot]].request;
  return requests_.IsCurrent(request) && request.page.key == slot_table_[slot].key ? &request
                                                                                   : nullptr;
}

void TierWriter::RecordLostCopy(int32_t slot) {
  if (const WriteRequest* request = FindSourceRequest(slot)) {
    missing_pages_.insert(request->page.page);
  }
  source_pages_[slot] = kNoPage;
}

// A sequence releases its last pages first, so the tier also evicts a prefix from its end.
void TierWriter::TakeRequests() {
  backlog_size_ += requests_.size();  // Keeps the dequeued requests counted in Tier::GetStatus.
  int64_t missed_count = 0;
  for (const WriteRequest& request : requests_.TakeRequests()) {
    PoolPage& page = pool_pages_[request.page.page];
    missed_count += page.is_in_backlog && page.request.page.key != request.page.key;
    page.request = request;
    if (const std::optional<int32_t> slot = index_.TouchPage(request)) {
      source_pages_[*slot] = request.page.page;
      backend_.MarkEntryChanged(*slot);
    } else {
      AddToBacklog(request.page.page);
    }
  }
  if (missed_count > 0) index_.RecordUnwrittenPages(missed_count, /*failed_count=*/0);
  backlog_size_ = std::ssize(backlog_);
}

std::vector<WriteRequest> TierWriter::SelectBatch(absl::Status& status) {
  const bool is_failing = absl::Now() < retry_time_;
  const int64_t reclaimable_slot_count = index_.CountReclaimableSlots();
  const int64_t max_pages = std::min<int64_t>(backend_.batch_page_count(), std::ssize(slot_table_));
  int64_t missed_count = 0;
  int64_t failed_count = 0;
  std::vector<WriteRequest> batch;
  for (int32_t examined_count = 0; !backlog_.empty() && std::ssize(batch) < max_pages &&
                                   examined_count < backend_.batch_page_count();
       ++examined_count) {
    PoolPage& page = pool_pages_[backlog_.front()];
    backlog_.pop_front();
    page.is_in_backlog = false;
    const WriteRequest& request = page.request;
    if (index_.ContainsKey(request.page.key)) continue;
    if (!requests_.IsCurrent(request)) {
      ++missed_count;
    } else if (is_failing) {
      ++failed_count;
      missing_pages_.insert(request.page.page);
      status = write_error_;
    } else if (!TierIndex::IsObsolete(request.label) ||
               std::ssize(batch) < reclaimable_slot_count) {
      batch.push_back(request);
    }
  }
  index_.RecordUnwrittenPages(missed_count, failed_count);
  return batch;
}

absl::Status TierWriter::WriteBatch(const std::atomic<int>& waiter_count) {
  absl::Status status;
  std::vector<WriteRequest> batch = SelectBatch(status);
  std::vector<int32_t> slots;
  if (!batch.empty()) {
    slots = index_.ReserveSlots(std::ssize(batch), [this](int32_t slot) {
      return is_rewriting_ ? FindSourceRequest(slot) : nullptr;
    });
  }
  for (; batch.size() > slots.size(); batch.pop_back()) {  // Loads reference the other slots.
    pool_pages_[batch.back().page.page].is_in_backlog = true;
    backlog_.push_front(batch.back().page.page);
  }
  backlog_size_ = std::ssize(backlog_) + std::ssize(batch);
  if (batch.empty()) return status;

  std::vector<SlotCopy> copies;
  for (const auto& [slot, request] : std::views::zip(slots, batch)) {
    RecordLostCopy(slot);
    source_pages_[slot] = request.page.page;
    copies.push_back(index_.BeginWrite(slot, request.page));
    backend_.MarkEntryChanged(slot);
  }
  status = backend_.WriteSlots(absl::MakeSpan(copies), waiter_count);
  index_.EndWrite(copies, batch, requests_);
  for (const SlotCopy& copy : copies) {
    if (!copy.is_copied) missing_pages_.insert(copy.page);
    backend_.MarkEntryChanged(copy.slot);
  }
  status.Update(backend_.WriteChangedEntries());
  if (!status.ok()) {
    retry_time_ = absl::Now() + kRetryDelay;
    write_error_ = status;
  }
  index_.ReportStatus(status);
  backlog_size_ = std::ssize(backlog_);
  return status;
}

void TierWriter::BeginRewrite() {
  is_rewriting_ = true;
  std::vector<const WriteRequest*> requests;
  for (const PageId page : std::exchange(missing_pages_, {})) {
    const WriteRequest& request = pool_pages_[page].request;
    if (requests_.IsCurrent(request) && !index_.ContainsKey(request.page.key)) {
      requests.push_back(&request);
    }
  }
  int64_t available_slot_count = std::ssize(slot_table_);
  if (!requests.empty() && available_slot_count < pool_page_count_) {
    for (int32_t slot = 0; slot < std::ssize(slot_table_); ++slot) {
      available_slot_count -= FindSourceRequest(slot) != nullptr;
    }
  }
  // Sorts in-use pages first, then cached pages by descending `serial_number`. In both groups, the
  // first pages of a prefix come first.
  std::ranges::sort(requests, {}, [](const WriteRequest* request) {
    return std::pair(request->label.has_value(),
                     request->label ? ~request->serial_number : request->serial_number);
  });
  for (const WriteRequest* request : requests) {
    if (std::ssize(backlog_) < available_slot_count) {
      AddToBacklog(request->page.page);
    } else {
      missing_pages_.insert(request->page.page);
    }
  }
  backlog_size_ = std::ssize(backlog_);
}

void TierWriter::EndRewrite() {
  is_rewriting_ = false;
  index_.ReleaseProtectedSlots();
}

absl::Status TierWriter::DiscardStaleSlots(absl::FunctionRef<void()> on_progress) {
  const std::vector<int32_t> stale_slots = index_.ListStaleSlots();
  // The entries are invalidated first: an entry without a page checksum must never refer to a
  // zeroed slot.
  for (const int32_t slot : stale_slots) {
    RecordLostCopy(slot);
    slot_table_[slot].entry_checksum = 0;
    backend_.MarkEntryChanged(slot);
  }
  for (absl::Span<const int32_t> remaining_slots = stale_slots; !remaining_slots.empty();) {
    const auto slots =
        remaining_slots.subspan(0, kWriteBatchesPerDiscard * backend_.batch_page_count());
    KVKEEP_RETURN_IF_ERROR(backend_.DiscardSlots(slots));
    index_.MarkDiscarded(slots);
    remaining_slots.remove_prefix(slots.size());
    on_progress();
  }
  return absl::OkStatus();
}

}  // namespace kvkeep
