// Passes page changes from a pool and its tiers to the event publisher's thread.
#pragma once

#include <cstdint>
#include <vector>

#include "absl/synchronization/mutex.h"
#include "kernels/base/fd.h"
#include "server/cache/index/prompt.h"

namespace kvkeep::events {

enum class StorageTier : uint8_t { kPool, kHost, kDisk };

// Identifies a page to routers: 64 bits of its key. It is never 0, which denotes the parent of a
// sequence's first page.
using BlockHash = uint64_t;

struct PageChanges {
  struct PresenceUpdate {
    BlockHash hash = 0;
    StorageTier tier = {};
    bool is_present = false;
  };
  // Consecutive pages of one sequence. Each run consumes the next elements of `hashes` and
  // `tokens`.
  struct Run {
    BlockHash parent = 0;
    int32_t page_count = 0;
    std::vector<MediaSpan> media;  // Offsets are relative to the run's first token.
  };

  bool empty() const { return updates.empty() && runs.empty() && !has_overflowed; }
  size_t CountBytes() const;
  void ClearChanges();

  bool has_overflowed = false;  // True if earlier changes were discarded.
  std::vector<PresenceUpdate> updates;
  std::vector<Run> runs;
  std::vector<BlockHash> hashes;
  std::vector<uint32_t> tokens;
  size_t media_bytes = 0;  // The memory that the media spans of `runs` occupy.
};

// A writer never waits for the single reader: unread changes are discarded when their size exceeds
// `max_bytes`. Thread-safe.
class PageChangeQueue {
 public:
  // `event_fd` must be a non-blocking eventfd.
  PageChangeQueue(Fd event_fd, size_t max_bytes)
      : event_fd_(std::move(event_fd)), max_bytes_(max_bytes) {}

  // The descriptor is readable from the first PushChanges or WakeReader until the next TakeChanges.
  int event_fd() const { return event_fd_.get(); }
  void WakeReader() const;
  // Moves the contents of `changes` to the queue.
  void PushChanges(PageChanges& changes) ABSL_LOCKS_EXCLUDED(mutex_);
  // Replaces `changes` with all unread changes.
  void TakeChanges(PageChanges& changes) ABSL_LOCKS_EXCLUDED(mutex_);

 private:
  const Fd event_fd_;
  const size_t max_bytes_;
  absl::Mutex mutex_;
  PageChanges unread_changes_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace kvkeep::events
