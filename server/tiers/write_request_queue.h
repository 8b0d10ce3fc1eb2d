// Queues the pages that a pool indexes or releases, as write requests for a tier's writer thread.
#pragma once

#include <atomic>
#include <cstdint>
#include <functional>
#include <optional>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/synchronization/mutex.h"
#include "server/cache/base/page_array.h"
#include "server/cache/pages/page_observer.h"

namespace kvkeep {

struct WriteRequest {
  KeyedPage page;
  uint32_t generation = 0;       // The number of times that the page had been unindexed.
  std::optional<int32_t> label;  // The eviction label; std::nullopt while the page is in use.
  uint32_t run_id = 0;           // Equal for consecutive pages of one sequence.
  uint64_t serial_number = 0;    // Increases with each request.
};

// The PageObserver methods require the pool's `state_mutex`; the others are thread-safe. If the
// queue overflows, only the latest request for each page is kept, which bounds memory.
class WriteRequestQueue final : public PageObserver {
 public:
  // `on_nonempty` is called, with the pool's `state_mutex` held, when the queue becomes non-empty.
  WriteRequestQueue(int32_t pool_page_count, std::function<void()> on_nonempty);

  // Removes all requests, and returns them oldest first.
  std::vector<WriteRequest> TakeRequests() ABSL_LOCKS_EXCLUDED(mutex_);
  int64_t size() const ABSL_LOCKS_EXCLUDED(mutex_);
  // Returns whether the page has stayed indexed since `request` was queued, and so is unchanged.
  bool IsCurrent(const WriteRequest& request) const {
    return generations_[request.page.page] == request.generation;
  }

  void OnPageTokens(const TokenHistory& /*history*/, int32_t /*begin*/, int32_t /*end*/) override {
    StartRun();
  }
  // Leased pages have no token history, so those that are indexed together form one run.
  void OnPageIndexed(const KeyedPage& page) override {
    if (!is_run_open_) StartRun();
    AddRequest(page, std::nullopt);
  }
  void OnPageEvictable(const KeyedPage& page, int32_t label) override { AddRequest(page, label); }
  void OnPageUnindexed(const KeyedPage& page) override { ++generations_[page.page]; }
  void FlushChanges() override ABSL_LOCKS_EXCLUDED(mutex_);

 private:
  void StartRun() {
    ++run_count_;
    is_run_open_ = true;
  }
  void AddRequest(const KeyedPage& page, std::optional<int32_t> label) {
    unflushed_.push_back({page, generations_[page.page], label, run_count_, ++request_count_});
  }

  const size_t max_request_count_;
  const std::function<void()> on_nonempty_;

  // Changes to `generations_`, `unflushed_`, `run_count_`, `is_run_open_` and `request_count_`
  // require the pool's `state_mutex`.
  PageArray<std::atomic<uint32_t>> generations_;
  std::vector<WriteRequest> unflushed_;
  uint32_t run_count_ = 0;
  bool is_run_open_ = false;  // True from StartRun until FlushChanges.
  uint64_t request_count_ = 0;

  mutable absl::Mutex mutex_;
  std::vector<WriteRequest> requests_ ABSL_GUARDED_BY(mutex_);
  absl::flat_hash_map<PageId, WriteRequest> overflow_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace kvkeep
