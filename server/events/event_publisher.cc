#include "server/events/event_publisher.h"

#include <sys/eventfd.h>

#include <algorithm>

#include "absl/strings/match.h"
#include "absl/time/clock.h"
#include "kernels/base/quote.h"
#include "kernels/base/status_macros.h"
#include "kernels/base/thread.h"
#include "server/base/log.h"
#include "server/cache/base/limits.h"
#include "server/events/event_stream.h"
#include "server/events/published_block_index.h"
#include "server/events/resync_schedule.h"
#include "server/events/zmq_context.h"

namespace kvkeep {
namespace {

constexpr char kEveryScope[] = "*";
constexpr size_t kMaxNameBytes = 1024;
constexpr size_t kMaxUnreadBytes = 256 << 20;
// Steps within this period share one batch, and one system call to wake the publisher thread.
constexpr absl::Duration kBatchingDelay = absl::Milliseconds(5);
constexpr absl::Duration kPendingPollPeriod = absl::Milliseconds(50);
// The period for checking the socket files, and for retrying an unavailable address.
constexpr absl::Duration kAddressCheckPeriod = absl::Seconds(1);

events::StreamOptions BuildStreamOptions(const v1::EventsSpec& spec) {
  return {.endpoint = spec.endpoint(),
          .replay_endpoint = spec.replay_endpoint(),
          .topic = "kv@" + spec.engine() + "@" + spec.model()};
}

// Routers score whole prefixes, which only a layer group without a sliding window always retains.
events::FeedFilter BuildFeedFilter(const v1::EventsSpec& spec, const CacheOptions& options) {
  const auto full_attention_group =
      std::ranges::find(options.groups, GroupOptions::Kind::kFull, &GroupOptions::kind);
  events::FeedFilter filter = {.page_tokens = options.page_tokens};
  if (full_attention_group != options.groups.end()) {
    filter.group = full_attention_group - options.groups.begin();
  }
  if (spec.scope() != kEveryScope) filter.scope = ComputeScopeTag(spec.scope());
  return filter;
}

}  // namespace

void EventPublisher::InitializeLibrary() { events::GetZmqContext().IgnoreError(); }

absl::Status EventPublisher::CheckSpec(const v1::EventsSpec& spec) {
  for (const auto& [field, name] : {std::pair("engine", spec.engine()), {"model", spec.model()}}) {
    if (name.empty() || name.size() > kMaxNameBytes || absl::StrContains(name, '@')) {
      return InvalidArgument(
          "events.%s must be the name that the router uses, with 1 to %d bytes and no @; got "
          "%s (%d bytes)",
          field, kMaxNameBytes, Quote(name), name.size());
    }
  }
  if (spec.scope().empty() || spec.scope().size() > kMaxScopeBytes) {
    return InvalidArgument(
        "events contain prompt tokens, so events.scope is required; got %d bytes, expected 1 to %d "
        "bytes, or %s for all scopes",
        spec.scope().size(), kMaxScopeBytes, kEveryScope);
  }
  if (spec.lora_name().size() > kMaxNameBytes) {
    return InvalidArgument("lora_name has %d bytes; the limit is %d", spec.lora_name().size(),
                           kMaxNameBytes);
  }
  if (spec.data_parallel_rank() < 0) {
    return InvalidArgument("data_parallel_rank is %d; it must be at least 0",
                           spec.data_parallel_rank());
  }
  return events::EventStream::CheckOptions(BuildStreamOptions(spec));
}

EventPublisher::EventPublisher(Fd event_fd, const events::FeedFilter& filter,
                               const v1::EventsSpec& spec)
    : spec_(spec),
      filter_(filter),
      change_queue_(std::move(event_fd), kMaxUnreadBytes),
      feeds_{{{StorageTier::kPool, filter, change_queue_},
              {StorageTier::kHost, filter, change_queue_},
              {StorageTier::kDisk, filter, change_queue_}}},
      siblings_(spec.engine(), [this] {
        has_sibling_cleared_ = true;
        change_queue_.WakeReader();
      }) {}

absl::StatusOr<std::unique_ptr<EventPublisher>> EventPublisher::StartPublishing(
    const v1::EventsSpec& spec, const v1::PoolInfo& pool, const CacheOptions& options,
    bool is_recovered) {
  KVKEEP_RETURN_IF_ERROR(CheckSpec(spec));
  Fd event_fd(eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK));
  if (event_fd.get() < 0) return absl::ErrnoToStatus(errno, "eventfd");
  absl::StatusOr<std::unique_ptr<events::EventStream>> opened_stream =
      events::EventStream::Open(BuildStreamOptions(spec));
  if (!is_recovered) KVKEEP_RETURN_IF_ERROR(opened_stream.status());
  LogInfo("pool %s publishes its prompts' tokens at %s", pool.name(), EscapeText(spec.endpoint()));
  std::unique_ptr<EventPublisher> publisher(
      new EventPublisher(std::move(event_fd), BuildFeedFilter(spec, options), spec));
  publisher->SetStreamStatus(opened_stream.status());
  auto run = [self = publisher.get(), stream = std::move(opened_stream).value_or(nullptr),
              counts_from_zero = !is_recovered && !spec.replay_endpoint().empty()]() mutable {
    self->RunPublisherThread(std::move(stream), counts_from_zero);
  };
  KVKEEP_ASSIGN_OR_RETURN(publisher->thread_, StartThread(std::move(run)));
  return publisher;
}

v1::EventsStatus EventPublisher::GetStatus() const {
  v1::EventsStatus status;
  status.set_endpoint(spec_.endpoint());
  const absl::MutexLock lock(&mutex_);
  status.set_problem(std::string(stream_status_.message()));
  return status;
}

void EventPublisher::SetStreamStatus(const absl::Status& status) {
  {
    const absl::MutexLock lock(&mutex_);
    if (std::exchange(stream_status_, status) == status) return;
  }
  if (status.ok()) return LogInfo("events resume at %s", EscapeText(spec_.endpoint()));
  LogWarning("%s; the pool continues without events, and retries every second", status.message());
}

void EventPublisher::OnScopeDropped(ScopeTag scope) {
  if (spec_.replay_endpoint().empty() || !filter_.MatchesScope(scope)) return;
  is_scope_dropped_ = true;
  change_queue_.WakeReader();
}

void EventPublisher::StopPublishing() {
  if (is_stopping_.exchange(true) || !thread_.joinable()) return;
  change_queue_.WakeReader();
  thread_.join();
}

void EventPublisher::ApplyChanges(events::PublishedBlockIndex& block_index) {
  change_queue_.TakeChanges(changes_);
  if (changes_.has_overflowed)
    LogWarning("the event queue exceeded %d bytes; publishing the removal of every block",
               kMaxUnreadBytes);
  block_index.ApplyChanges(changes_);
}

void EventPublisher::RunPublisherThread(std::unique_ptr<events::EventStream> stream,
                                        bool counts_from_zero) {
  events::BatchOptions options = {.lora_name = spec_.lora_name()};
  if (spec_.has_data_parallel_rank()) options.data_parallel_rank = spec_.data_parallel_rank();
  events::BatchWriter writer(options, [&](const std::string& batch) {
    if (stream != nullptr) stream->SendBatch(batch);
  });
  events::PublishedBlockIndex block_index(filter_.page_tokens, writer);
  try {
    for (absl::Time next_attempt = absl::InfinitePast(); !is_stopping_;) {
      if (stream != nullptr) {
        ServeStream(*stream, std::exchange(counts_from_zero, false), writer, block_index);
        if (!is_stopping_) stream = nullptr;
      } else if (absl::Now() >= next_attempt) {
        auto opened_stream = events::EventStream::Open(BuildStreamOptions(spec_));
        SetStreamStatus(opened_stream.status());
        stream = std::move(opened_stream).value_or(nullptr);
        next_attempt = absl::Now() + kAddressCheckPeriod;
      } else {
        ApplyChanges(block_index);
        absl::SleepFor(kPendingPollPeriod);
      }
    }
    block_index.RemoveAllBlocks();
  } catch (const zmq::error_t& error) {
    LogWarning("stopped publishing events at %s: %s", EscapeText(spec_.endpoint()), error.what());
  }
}

void EventPublisher::ServeStream(events::EventStream& stream, bool counts_from_zero,
                                 const events::BatchWriter& writer,
                                 events::PublishedBlockIndex& block_index) {
  using Action = events::ResyncSchedule::Action;
  const auto perform_action = [&](Action action) {
    if (action == Action::kRepublish) return block_index.RepublishBlocks();
    if (action == Action::kRenumberAndPublishSnapshot) stream.ResetSequenceNumberFromClock();
    block_index.PublishSnapshot();
    siblings_.NotifyCleared();
  };
  // A router may still have the blocks that a previous stream published.
  perform_action(counts_from_zero ? Action::kPublishSnapshot : Action::kRenumberAndPublishSnapshot);

  events::ResyncSchedule schedule(counts_from_zero);
  while (!is_stopping_ && !stream.HasLostSocketFile()) {
    const bool has_missed_events = stream.ServeSubscribers(
        change_queue_.event_fd(),
        schedule.HasPendingAction() ? kPendingPollPeriod : kAddressCheckPeriod);
    const absl::Time now = absl::Now();
    if (has_missed_events) schedule.OnSubscriberMissedEvents(now);
    if (stream.has_served_replay()) schedule.OnReplayServed();
    if (const Action action = schedule.TakeReadyAction(now); action != Action::kNone) {
      perform_action(action);
      schedule.OnActionFinished(now, absl::Now());
    }
    // `is_scope_dropped_` is read before ApplyChanges, so that the applied changes include the
    // drop's removals.
    const bool is_scope_dropped = is_scope_dropped_.exchange(false);
    ApplyChanges(block_index);
    if (is_scope_dropped) {
      stream.RedactHistory(writer.EncodeEmptyBatch());
      schedule.OnHistoryRedacted();
    }
    if (has_sibling_cleared_.exchange(false)) schedule.OnSiblingCleared(absl::Now());
    absl::SleepFor(kBatchingDelay);
  }
}

}  // namespace kvkeep
