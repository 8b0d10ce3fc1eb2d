// Publishes a pool's stored and removed pages to routers, in vLLM's KV event format. See
// docs/guides/routing.md.
//
// The observers only queue changes. A dedicated thread encodes and sends them, so that no
// subscriber can delay a step. Thread-safe.
#pragma once

#include <array>
#include <atomic>
#include <memory>
#include <thread>

#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"
#include "kvkeep/v1/pool.pb.h"
#include "server/events/page_feed.h"
#include "server/events/sibling_streams.h"

namespace kvkeep {

namespace events {
class BatchWriter;
class PublishedBlockIndex;
class EventStream;
}  // namespace events

class EventPublisher {
 public:
  using StorageTier = events::StorageTier;

  // Starts libzmq's threads. Must be called before other threads can exhaust descriptors or
  // threads, because libzmq aborts the process if it cannot allocate either. If initialization
  // fails, StartPublishing returns the error.
  static void InitializeLibrary();
  static absl::Status CheckSpec(const v1::EventsSpec& spec);
  // Fails if an address is unavailable, unless the pool `is_recovered` from a previous server. In
  // that case, or if a socket file is removed later, the publisher retries every second.
  static absl::StatusOr<std::unique_ptr<EventPublisher>> StartPublishing(
      const v1::EventsSpec& spec, const v1::PoolInfo& pool, const CacheOptions& options,
      bool is_recovered);
  ~EventPublisher() { StopPublishing(); }

  // Returns the observer for `tier`, which must be called with that tier's mutex held. Only the
  // pool's observer receives tokens.
  PageObserver& observer(StorageTier tier) { return feeds_[static_cast<int>(tier)]; }
  // Removes the tokens of `scope` from the replay history. REQUIRES: its pages have been dropped
  // from every tier.
  void OnScopeDropped(ScopeTag scope);
  v1::EventsStatus GetStatus() const ABSL_LOCKS_EXCLUDED(mutex_);
  // Publishes the removal of every block, and releases the addresses. The observers remain
  // callable.
  void StopPublishing();

 private:
  EventPublisher(Fd event_fd, const events::FeedFilter& filter, const v1::EventsSpec& spec);

  // `stream` is null if it could not be opened.
  void RunPublisherThread(std::unique_ptr<events::EventStream> stream, bool counts_from_zero);
  // Returns after StopPublishing, or when `stream` must be reopened.
  void ServeStream(events::EventStream& stream, bool counts_from_zero,
                   const events::BatchWriter& writer, events::PublishedBlockIndex& block_index);
  void ApplyChanges(events::PublishedBlockIndex& block_index);
  // Records why the stream is not publishing, or OK. Logs each change of `status`.
  void SetStreamStatus(const absl::Status& status) ABSL_LOCKS_EXCLUDED(mutex_);

  const v1::EventsSpec spec_;
  const events::FeedFilter filter_;
  events::PageChanges changes_;  // A buffer that the publisher's thread reuses.
  mutable absl::Mutex mutex_;
  absl::Status stream_status_ ABSL_GUARDED_BY(mutex_);
  events::PageChangeQueue change_queue_;
  std::array<events::PageFeed, 3> feeds_;
  std::atomic<bool> is_stopping_ = false;
  std::atomic<bool> is_scope_dropped_ = false;
  std::atomic<bool> has_sibling_cleared_ = false;
  events::SiblingStreams siblings_;
  std::thread thread_;
};

}  // namespace kvkeep
