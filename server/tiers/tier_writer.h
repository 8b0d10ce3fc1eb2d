// Copies requested pool pages to a tier's backend, and zeroes stale slots.
//
// The writer references no pool page, so it never delays a step or affects the pool's eviction. An
// indexed page is immutable, so a copy is valid if its request is still current after the copy.
#pragma once

#include <atomic>
#include <cstdint>
#include <deque>
#include <vector>

#include "absl/container/flat_hash_set.h"
#include "absl/time/time.h"
#include "server/tiers/storage_backend.h"
#include "server/tiers/tier_index.h"
#include "server/tiers/write_request_queue.h"

namespace kvkeep {

// Not thread-safe, except for backlog_size.
class TierWriter {
 public:
  TierWriter(StorageBackend& backend, TierIndex& index, WriteRequestQueue& requests,
             int32_t pool_page_count);

  int64_t backlog_size() const { return backlog_size_; }

  // Drains the request queue, and adds the pages that the tier does not have to the backlog.
  void TakeRequests();
  // Writes the oldest pages of the backlog. For one second after a failure, pages are skipped with
  // the same error, to avoid evicting slots for writes that would fail. `waiter_count` is passed to
  // StorageBackend::WriteSlots.
  absl::Status WriteBatch(const std::atomic<int>& waiter_count);
  void ResetRetryDelay() { retry_time_ = absl::InfinitePast(); }

  // BeginRewrite adds to the backlog the pool's pages that the tier has evicted, lost or failed to
  // write. Until EndRewrite, writes evict no page that is also in the pool. REQUIRES: the backlog
  // is initially empty, and TakeRequests is not called before EndRewrite.
  void BeginRewrite();
  void EndRewrite();

  // Zeroes the entries and bytes of all stale slots. Calls `on_progress` after each batch.
  absl::Status DiscardStaleSlots(absl::FunctionRef<void()> on_progress);

 private:
  struct PoolPage {
    WriteRequest request;  // The latest request for the page.
    bool is_in_backlog = false;
  };

  void AddToBacklog(PageId page);
  // Removes the next pages that need a slot from the backlog, and returns their requests. Sets
  // `status` if it skips pages because of a recent failure.
  std::vector<WriteRequest> SelectBatch(absl::Status& status);
  // Returns the current request for the pool page of which `slot` is a copy, or null.
  const WriteRequest* FindSourceRequest(int32_t slot) const;
  // Records that the page in `slot` may need rewriting. Must be called before the slot's entry is
  // overwritten.
  void RecordLostCopy(int32_t slot);

  StorageBackend& backend_;
  TierIndex& index_;
  WriteRequestQueue& requests_;
  const absl::Span<SlotEntry> slot_table_;
  const int32_t pool_page_count_;

  PageArray<PoolPage> pool_pages_;
  std::vector<PageId> source_pages_;  // For each slot, the pool's page that last had its key.
  std::deque<PageId> backlog_;
  std::atomic<int64_t> backlog_size_ = 0;  // Includes the batch being written.
  // Pages that may be in the pool but neither in the tier nor in the backlog.
  absl::flat_hash_set<PageId> missing_pages_;
  bool is_rewriting_ = false;
  absl::Status write_error_;
  absl::Time retry_time_ = absl::InfinitePast();
};

}  // namespace kvkeep
