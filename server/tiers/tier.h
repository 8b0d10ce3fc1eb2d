// A secondary cache of a pool's indexed pages, in host memory or on disk. It uses the pool's
// eviction policy, with statistics of its own. tier_set.h describes the stages and locks of a load.
#pragma once

#include <array>
#include <atomic>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <thread>

#include "absl/synchronization/mutex.h"
#include "server/tiers/tier_writer.h"

namespace kvkeep {

// Only the tier's writer thread writes to the backend. Callers submit requests to that thread, so
// their waits can time out or be cancelled. A Tier never calls the pool. Thread-safe.
class Tier {
 public:
  // Indexes the valid entries of the backend's slot table that belong to a pool with this
  // `identity`.
  Tier(std::unique_ptr<StorageBackend> backend, const std::string& identity,
       int32_t pool_page_count, EvictionKind eviction);
  ~Tier() { StopWriter(); }

  // StartWriter launches the writer thread, and StopWriter joins it.
  absl::Status StartWriter() ABSL_LOCKS_EXCLUDED(mutex_);
  void StopWriter() ABSL_LOCKS_EXCLUDED(mutex_);
  // Writes the queued pages on the calling thread. REQUIRES: Start has not been called.
  void WriteRequestedPages();

  // Returns the observer that must be added to the pool's cache to trigger writes.
  PageObserver& pool_observer() { return write_requests_; }
  // Adds an observer of the tier's own index, in which page ids denote slots.
  void AddObserver(PageObserver& observer) { index_.AddObserver(observer); }
  v1::TierStatus GetStatus() const;

  // Contains and LoadPages have the contracts of the PageSource methods of the same names. After a
  // cancellation or a timeout, `is_loaded` is still set for the pages that were copied.
  bool ContainsKey(const PageKey& key) const { return index_.ContainsKey(key); }
  void LoadPages(absl::Span<PageLoad> pages, CancelCheck is_cancelled);

  // Blocks until the tier has durably stored the pool's indexed pages, up to its capacity.
  absl::Status SyncPages(CancelCheck is_cancelled);
  // Unindexes the pages of `scope`, or all pages, and returns their number. The writer thread
  // zeroes them asynchronously. `epoch` is the drop's epoch in the DropLog. REQUIRES: the pool has
  // already dropped the pages.
  int64_t DropPages(std::optional<ScopeTag> scope, uint64_t epoch) ABSL_LOCKS_EXCLUDED(mutex_);
  // Blocks until all previous drops are durable and their pages have been zeroed.
  absl::Status WaitForDrops(CancelCheck is_cancelled);

 private:
  enum RequestKind : uint8_t { kSyncRequest, kDiscardRequest, kRequestKindCount };

  // Counts requests of one kind. One pass of the writer thread completes all requests that were
  // submitted before the pass began.
  struct RequestCounter {
    bool is_pending() const { return completed_count < submitted_count; }

    uint64_t submitted_count = 0;
    uint64_t completed_count = 0;
    absl::Status status;  // The result of the last pass.
  };

  // Returns the serial number of the new request.
  uint64_t SubmitRequest(RequestKind kind) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  absl::Status SubmitRequestAndWait(RequestKind kind, CancelCheck is_cancelled)
      ABSL_LOCKS_EXCLUDED(mutex_);

  // The following methods run on the writer thread.
  void RunWriter() ABSL_LOCKS_EXCLUDED(mutex_);
  void ServeRequests(RequestKind kind) ABSL_LOCKS_EXCLUDED(mutex_);
  absl::Status DiscardStaleSlotsAndSync() ABSL_LOCKS_EXCLUDED(mutex_);
  absl::Status WriteAllPagesAndSync();
  absl::Status WriteBacklog() ABSL_LOCKS_EXCLUDED(mutex_);
  void RecordProgress() ABSL_LOCKS_EXCLUDED(mutex_);

  const std::unique_ptr<StorageBackend> backend_;
  TierIndex index_;
  WriteRequestQueue write_requests_;
  TierWriter writer_;
  std::atomic<int> sync_waiter_count_ = 0;

  // `mutex_` is acquired after the pool's `state_mutex`, and is never held during I/O or together
  // with TierIndex::mutex_.
  absl::Mutex mutex_;
  std::array<RequestCounter, kRequestKindCount> requests_ ABSL_GUARDED_BY(mutex_);
  uint64_t drop_epoch_ ABSL_GUARDED_BY(mutex_) = 0;
  absl::Time progress_time_ ABSL_GUARDED_BY(mutex_);
  bool has_write_requests_ ABSL_GUARDED_BY(mutex_) = false;
  bool is_stopping_ ABSL_GUARDED_BY(mutex_) = false;
  std::thread thread_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace kvkeep
