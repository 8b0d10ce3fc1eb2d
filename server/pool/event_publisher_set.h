// The KV event streams of one pool.
#pragma once

#include <memory>
#include <vector>

#include "absl/status/statusor.h"
#include "server/events/event_publisher.h"
#include "server/pool/pool_config.h"

namespace kvkeep {

// Thread-safe.
class EventPublisherSet {
 public:
  // Starts one publisher for each stream in the pool's descriptor. A stream that cannot start is an
  // error for a new pool. A recovered pool runs without it, and reports it in FillStatus.
  static absl::StatusOr<std::unique_ptr<EventPublisherSet>> StartPublishers(
      const PoolConfig& config, bool is_recovered);

  // Returns each publisher's observer for the index of `tier`.
  std::vector<PageObserver*> ListObservers(EventPublisher::StorageTier tier) const;
  // See EventPublisher::OnScopeDropped.
  void OnScopeDropped(ScopeTag scope) const;
  // Adds one entry for each stream to `status.events`.
  void FillStatus(v1::PoolStatus& status) const;
  void StopPublishers() const;

 private:
  EventPublisherSet() = default;

  // `publishers_` and `failed_streams_` are constant once StartPublishers has returned.
  std::vector<std::unique_ptr<EventPublisher>> publishers_;
  std::vector<v1::EventsStatus> failed_streams_;
};

}  // namespace kvkeep
