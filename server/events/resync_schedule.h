// Decides when a stream publishes all of its blocks again. The caller supplies the current time.
#pragma once

#include "absl/time/time.h"

namespace kvkeep::events {

class ResyncSchedule {
 public:
  enum class Action { kNone, kRepublish, kPublishSnapshot, kRenumberAndPublishSnapshot };

  // Dynamo discards a batch whose sequence number is not above the last number received from the
  // same address. Only the replay clients of a new pool expect numbers to start at 0, so if
  // `counts_from_zero` is true, the stream is renumbered once a subscriber sends no replay request.
  explicit ResyncSchedule(bool counts_from_zero) : may_renumber_(counts_from_zero) {}

  void OnSubscriberMissedEvents(absl::Time now);
  void OnReplayServed();
  void OnHistoryRedacted() { is_snapshot_pending_ = true; }
  void OnSiblingCleared(absl::Time now);

  bool HasPendingAction() const;
  // The caller must perform the returned action, and then call OnActionFinished unless it is kNone.
  Action TakeReadyAction(absl::Time now);
  void OnActionFinished(absl::Time start, absl::Time end);

 private:
  bool may_renumber_;
  bool is_snapshot_pending_ = false;
  absl::Time renumber_time_ = absl::InfiniteFuture();
  absl::Time republish_time_ = absl::InfiniteFuture();
  absl::Time pause_end_ = absl::InfinitePast();
};

}  // namespace kvkeep::events
