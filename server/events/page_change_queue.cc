#include "server/events/page_change_queue.h"

#include <sys/eventfd.h>

#include <iterator>
#include <utility>

namespace kvkeep::events {
namespace {

template <typename T>
void AppendByMove(std::vector<T>& from, std::vector<T>& to) {
  to.insert(to.end(), std::make_move_iterator(from.begin()), std::make_move_iterator(from.end()));
}

}  // namespace

size_t PageChanges::CountBytes() const {
  return updates.size() * sizeof(PresenceUpdate) + runs.size() * sizeof(Run) +
         hashes.size() * sizeof(BlockHash) + tokens.size() * sizeof(uint32_t) + media_bytes;
}

void PageChanges::ClearChanges() {
  has_overflowed = false;
  updates.clear();
  runs.clear();
  hashes.clear();
  tokens.clear();
  media_bytes = 0;
}

void PageChangeQueue::WakeReader() const { eventfd_write(event_fd_.get(), 1); }

void PageChangeQueue::PushChanges(PageChanges& changes) {
  bool was_empty = false;
  {
    const absl::MutexLock lock(&mutex_);
    was_empty = unread_changes_.empty();
    if (was_empty) {
      std::swap(unread_changes_, changes);
    } else {
      if (unread_changes_.CountBytes() > max_bytes_) unread_changes_ = {.has_overflowed = true};
      AppendByMove(changes.updates, unread_changes_.updates);
      AppendByMove(changes.runs, unread_changes_.runs);
      AppendByMove(changes.hashes, unread_changes_.hashes);
      AppendByMove(changes.tokens, unread_changes_.tokens);
      unread_changes_.media_bytes += changes.media_bytes;
    }
  }
  changes.ClearChanges();
  if (was_empty) WakeReader();
}

void PageChangeQueue::TakeChanges(PageChanges& changes) {
  eventfd_t wake_count = 0;
  eventfd_read(event_fd_.get(), &wake_count);
  changes.ClearChanges();
  const absl::MutexLock lock(&mutex_);
  std::swap(unread_changes_, changes);
}

}  // namespace kvkeep::events
