#include "server/tiers/write_request_queue.h"

#include <algorithm>
#include <utility>

namespace kvkeep {

WriteRequestQueue::WriteRequestQueue(int32_t pool_page_count, std::function<void()> on_nonempty)
    : max_request_count_(std::max<size_t>(size_t{4} * pool_page_count, 1 << 16)),
      on_nonempty_(std::move(on_nonempty)),
      generations_(pool_page_count) {}

void WriteRequestQueue::FlushChanges() {
  is_run_open_ = false;
  if (unflushed_.empty()) return;
  bool was_empty = false;
  {
    const absl::MutexLock lock(&mutex_);
    was_empty = requests_.empty();
    if (was_empty) {
      requests_.swap(unflushed_);
    } else if (requests_.size() < max_request_count_) {
      requests_.append_range(unflushed_);
    } else {
      for (const WriteRequest& request : unflushed_) overflow_[request.page.page] = request;
    }
  }
  unflushed_.clear();
  if (was_empty) on_nonempty_();
}

std::vector<WriteRequest> WriteRequestQueue::TakeRequests() {
  std::vector<WriteRequest> requests;
  absl::flat_hash_map<PageId, WriteRequest> overflow;
  {
    const absl::MutexLock lock(&mutex_);
    requests.swap(requests_);
    overflow.swap(overflow_);
  }
  for (const auto& [page, request] : overflow) requests.push_back(request);
  std::ranges::sort(requests.end() - std::ssize(overflow), requests.end(), {},
                    &WriteRequest::serial_number);
  return requests;
}

int64_t WriteRequestQueue::size() const {
  const absl::MutexLock lock(&mutex_);
  return std::ssize(requests_) + std::ssize(overflow_);
}

}  // namespace kvkeep
