#include "server/pool/event_publisher_set.h"

#include <string>
#include <utility>

#include "server/base/log.h"

namespace kvkeep {

absl::StatusOr<std::unique_ptr<EventPublisherSet>> EventPublisherSet::StartPublishers(
    const PoolConfig& config, bool is_recovered) {
  std::unique_ptr<EventPublisherSet> set(new EventPublisherSet);
  for (const v1::EventsSpec& spec : config.descriptor.events()) {
    auto publisher =
        EventPublisher::StartPublishing(spec, config.info(), config.cache_options, is_recovered);
    if (publisher.ok()) {
      set->publishers_.push_back(*std::move(publisher));
      continue;
    }
    if (!is_recovered) return publisher.status();
    LogWarning("pool %s continues without events: %s", config.info().name(),
               publisher.status().message());
    v1::EventsStatus& status = set->failed_streams_.emplace_back();
    status.set_endpoint(spec.endpoint());
    status.set_problem(std::string(publisher.status().message()));
  }
  return set;
}

std::vector<PageObserver*> EventPublisherSet::ListObservers(
    EventPublisher::StorageTier tier) const {
  std::vector<PageObserver*> observers;
  observers.reserve(publishers_.size());
  for (const auto& publisher : publishers_) observers.push_back(&publisher->observer(tier));
  return observers;
}

void EventPublisherSet::OnScopeDropped(ScopeTag scope) const {
  for (const auto& publisher : publishers_) publisher->OnScopeDropped(scope);
}

void EventPublisherSet::FillStatus(v1::PoolStatus& status) const {
  for (const auto& publisher : publishers_) *status.add_events() = publisher->GetStatus();
  status.mutable_events()->Add(failed_streams_.begin(), failed_streams_.end());
}

void EventPublisherSet::StopPublishers() const {
  for (const auto& publisher : publishers_) publisher->StopPublishing();
}

}  // namespace kvkeep
