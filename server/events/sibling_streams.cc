#include "server/events/sibling_streams.h"

#include <set>

#include "absl/synchronization/mutex.h"

namespace kvkeep::events {
namespace {

struct StreamRegistry {
  absl::Mutex mutex;
  std::set<const SiblingStreams*> streams ABSL_GUARDED_BY(mutex);
};

StreamRegistry& GetStreamRegistry() {
  static auto* const registry = new StreamRegistry;
  return *registry;
}

}  // namespace

SiblingStreams::SiblingStreams(std::string engine, std::function<void()> on_cleared)
    : engine_(std::move(engine)), on_cleared_(std::move(on_cleared)) {
  StreamRegistry& registry = GetStreamRegistry();
  const absl::MutexLock lock(&registry.mutex);
  registry.streams.insert(this);
}

SiblingStreams::~SiblingStreams() {
  StreamRegistry& registry = GetStreamRegistry();
  const absl::MutexLock lock(&registry.mutex);
  registry.streams.erase(this);
}

void SiblingStreams::NotifyCleared() const {
  StreamRegistry& registry = GetStreamRegistry();
  const absl::MutexLock lock(&registry.mutex);
  for (const SiblingStreams* stream : registry.streams) {
    if (stream != this && stream->engine_ == engine_) stream->on_cleared_();
  }
}

}  // namespace kvkeep::events
