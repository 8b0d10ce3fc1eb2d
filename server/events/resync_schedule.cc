#include "server/events/resync_schedule.h"

#include <algorithm>
#include <utility>

namespace kvkeep::events {
namespace {

// Limits resyncs to 1/kPauseFactor of a core, regardless of how often subscribers connect.
constexpr int kPauseFactor = 20;
constexpr absl::Duration kMinPause = absl::Seconds(1);
// The time for a router to apply a sibling's AllBlocksCleared, which arrives on another socket.
constexpr absl::Duration kRepublishDelay = absl::Milliseconds(250);
// A subscriber that uses replay sends its request within this time.
constexpr absl::Duration kReplayRequestTimeout = absl::Seconds(2);

}  // namespace

void ResyncSchedule::OnSubscriberMissedEvents(absl::Time now) {
  is_snapshot_pending_ = true;
  if (may_renumber_) renumber_time_ = std::min(renumber_time_, now + kReplayRequestTimeout);
}

void ResyncSchedule::OnReplayServed() {
  may_renumber_ = false;
  renumber_time_ = absl::InfiniteFuture();
}

void ResyncSchedule::OnSiblingCleared(absl::Time now) { republish_time_ = now + kRepublishDelay; }

bool ResyncSchedule::HasPendingAction() const {
  return is_snapshot_pending_ ||
         std::min(renumber_time_, republish_time_) != absl::InfiniteFuture();
}

ResyncSchedule::Action ResyncSchedule::TakeReadyAction(absl::Time now) {
  if (now < pause_end_) return Action::kNone;
  // A snapshot replaces a republication only once the republication's delay has passed. Otherwise
  // the sibling's AllBlocksCleared could still arrive after the snapshot.
  const bool is_republish_ready = now >= republish_time_;
  if (is_republish_ready) republish_time_ = absl::InfiniteFuture();
  const bool is_snapshot_pending = std::exchange(is_snapshot_pending_, false);
  if (now >= renumber_time_) {
    may_renumber_ = false;
    renumber_time_ = absl::InfiniteFuture();
    return Action::kRenumberAndPublishSnapshot;
  }
  if (is_snapshot_pending) return Action::kPublishSnapshot;
  return is_republish_ready ? Action::kRepublish : Action::kNone;
}

void ResyncSchedule::OnActionFinished(absl::Time start, absl::Time end) {
  pause_end_ = start + std::max(kMinPause, kPauseFactor * (end - start));
}

}  // namespace kvkeep::events
