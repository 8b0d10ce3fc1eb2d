#include "server/pool/prefix_loader.h"

#include <algorithm>
#include <utility>

#include "kernels/base/byte_size.h"
#include "server/cache/index/prompt_content.h"
#include "server/state/operations.h"

namespace kvkeep {
namespace {

// Limits the host memory of the prompts in one pool's queued prefetches.
constexpr int64_t kMaxPrefetchBytes = 128 << 20;
// Idle sequences need no pages, so a load leaves at most 1/8 of the pool's capacity for steps.
constexpr int64_t kStepReserveDivisor = 8;
// The maximum of --peer-timeout, which bounds each wait within a load from a peer.
constexpr absl::Duration kPeerLoadTimeout = absl::Minutes(10);

}  // namespace

PrefixLoader::Request PrefixLoader::MakeRequest(const v1::Order& order, const Prompt& prompt) {
  return {.prompt = prompt,
          .token_count = order.has_pin() ? prompt.length() : prompt.max_hit_tokens(),
          .load = tracker_.RegisterLoad(prompt.content().scope, order.has_prefetch()),
          .peer_name = GetPeerName(order),
          .peer_prompt = GetPeerName(order).empty() ? v1::Prompt() : *FindPrompt(order)};
}

ReferencedPrefix PrefixLoader::LoadForOperation(ClientId client, const v1::Order& order,
                                                const Prompt& prompt, CancelCheck is_cancelled) {
  Request request = MakeRequest(order, prompt);
  if (order.has_admit() || order.has_acquire_pages()) request.client = client;
  if (!request.peer_name.empty()) return LoadInBackground(std::move(request), is_cancelled);
  return LoadPrefix(request, is_cancelled).value_or(ReferencedPrefix());
}

absl::Status PrefixLoader::SchedulePrefetch(const v1::Order& order, const Prompt& prompt) {
  const bool uses_peer = !GetPeerName(order).empty();
  const int64_t bytes = prompt.CountBytes() + (uses_peer ? order.ByteSizeLong() : 0);
  const int64_t queued_bytes = queued_prefetch_bytes_.fetch_add(bytes);
  TaskQueue& queue = uses_peer ? peer_prefetches_ : tier_prefetches_;
  if ((queued_bytes == 0 || queued_bytes + bytes <= kMaxPrefetchBytes) &&
      queue.SubmitTask([this, bytes, request = MakeRequest(order, prompt)] {
        LoadPrefix(request, IsNeverCancelled).IgnoreError();
        queued_prefetch_bytes_ -= bytes;
      })) {
    return absl::OkStatus();
  }
  queued_prefetch_bytes_ -= bytes;
  return ResourceExhausted(
      "pool %s cannot queue the prefetch: it has reached the limit of %d prefetches waiting or of "
      "%s of their prompts, or cannot start a thread",
      config_.info().name(), kMaxQueuedLoads, FormatSize(kMaxPrefetchBytes));
}

absl::StatusOr<ReferencedPrefix> PrefixLoader::AcquirePrefix(const Prompt& prompt,
                                                             int32_t token_count,
                                                             CancelCheck is_cancelled) {
  return LoadPrefix({.prompt = prompt,
                     .token_count = token_count,
                     .load = tracker_.RegisterLoad(prompt.content().scope, /*is_prefetch=*/false),
                     .references_resident_prefix = true},
                    is_cancelled);
}

int32_t PrefixLoader::MatchPrefixWithTiers(const Cache& cache, const Prompt& prompt) const {
  const auto is_in_tier = [&](const PageKey& key) { return tiers_.ContainsKey(key); };
  return cache.MatchPrefixWithSources(prompt, prompt.max_hit_tokens(), is_in_tier).token_count;
}

ReferencedPrefix PrefixLoader::LoadInBackground(Request request, CancelCheck is_cancelled) {
  struct SharedResult {
    absl::Mutex mutex;
    std::optional<ReferencedPrefix> prefix ABSL_GUARDED_BY(mutex);
  };
  const auto result = std::make_shared<SharedResult>();
  const std::shared_ptr<LoadTracker::LoadHandle> load = request.load;
  const bool is_queued = peer_admissions_.SubmitTask([this, result, request = std::move(request)] {
    ReferencedPrefix prefix = LoadPrefix(request, IsNeverCancelled).value_or(ReferencedPrefix());
    const absl::MutexLock lock(&result->mutex);
    result->prefix = std::move(prefix);
  });
  if (is_queued) {
    const auto is_done = [&] {
      result->mutex.AssertReaderHeld();
      return result->prefix.has_value();
    };
    const absl::MutexLock lock(&result->mutex);
    if (WaitUntil(result->mutex, is_done, absl::Now(), kPeerLoadTimeout, is_cancelled).ok()) {
      return *std::move(result->prefix);
    }
  }
  tracker_.CancelLoad(*load);
  return {};
}

absl::StatusOr<ReferencedPrefix> PrefixLoader::LoadPrefix(const Request& request,
                                                          CancelCheck is_cancelled) {
  const auto should_stop = [&] { return request.load->is_cancelled() || is_cancelled(); };
  if (should_stop()) return ReferencedPrefix();
  const std::unique_ptr<PageSource> peer = RequestPrefixFromPeer(request);

  KVKEEP_ASSIGN_OR_RETURN(std::optional<Reservation> reservation,
                          ReservePages(request, peer.get(), should_stop));
  if (!reservation) return ReferencedPrefix();
  PrefixLoad& prefix_load = reservation->prefix_load;
  if (!prefix_load.page_loads().empty()) {
    FillPages(request, peer.get(), prefix_load.page_loads(), should_stop);
    if (!IndexPages(request, *reservation)) return ReferencedPrefix();
  }
  const int32_t token_count = prefix_load.prefix().token_count;
  return ReferencedPrefix{token_count, std::move(prefix_load).TakePages(),
                          std::move(reservation->page_refs)};
}

std::unique_ptr<PageSource> PrefixLoader::RequestPrefixFromPeer(const Request& request) {
  if (request.peer_name.empty()) return nullptr;
  int32_t local_token_count = 0;
  state_.InspectState([&](const PoolState& state) {
    local_token_count = MatchPrefixWithTiers(state.cache(), request.prompt);
  });
  if (request.token_count - local_token_count < config_.info().page_tokens()) return nullptr;
  // The peer may have other keys of a key list than this pool, even if it has fewer.
  if (request.prompt.is_key_list()) local_token_count = 0;
  return config_.dependencies.peers->RequestPrefix(
      pool_, request.peer_name, request.peer_prompt, request.prompt, local_token_count,
      request.token_count, [&] { return request.load->is_cancelled(); });
}

absl::StatusOr<std::optional<PrefixLoader::Reservation>> PrefixLoader::ReservePages(
    const Request& request, PageSource* peer, CancelCheck is_cancelled) {
  const auto is_in_external_source = [&](const PageKey& key) {
    return tiers_.ContainsKey(key) || (peer != nullptr && peer->ContainsKey(key));
  };
  const int64_t group_count = request.prompt.is_key_list() ? 1 : config_.info().groups();
  int32_t token_count = request.token_count;
  int64_t min_trimmed_pages = 0;
  while (!is_cancelled()) {
    std::optional<PageKey> first_missing_key;
    {
      const JournaledState::PollingGuard guard(state_);
      KVKEEP_RETURN_IF_ERROR(state_.CheckOpen());
      // Each iteration tries a shorter prefix.
      while (true) {
        PrefixLoad prefix_load(state_.pool_state().cache().MatchPrefixWithSources(
            request.prompt, token_count, is_in_external_source));
        const Cache::TieredPrefix& prefix = prefix_load.prefix();
        if (prefix.pages.empty() ||
            (prefix.missing_page_count == 0 && !request.references_resident_prefix)) {
          return std::nullopt;
        }
        first_missing_key = prefix_load.GetFirstMissingKey();
        const int64_t page_count = prefix.missing_page_count + prefix.evictable_page_count;
        if (!tracker_.TryReservePages(*request.load, first_missing_key, page_count)) break;
        const int64_t excess_page_count = CountExcessPages(request, page_count);
        if (excess_page_count == 0) return LogReservation(request, std::move(prefix_load));

        tracker_.CancelReservation(*request.load);
        if (is_cancelled()) return std::nullopt;
        // With sliding windows a shorter prefix may need equally many pages, so `min_trimmed_pages`
        // grows exponentially.
        const int64_t trimmed_pages =
            std::max((excess_page_count + group_count - 1) / group_count, min_trimmed_pages);
        min_trimmed_pages = 2 * min_trimmed_pages + 1;
        token_count = static_cast<int32_t>(std::max<int64_t>(
            prefix.token_count - trimmed_pages * config_.info().page_tokens(), 0));
      }
    }
    KVKEEP_RETURN_IF_ERROR(tracker_.WaitUntilReservable(first_missing_key, is_cancelled));
  }
  return std::nullopt;
}

absl::StatusOr<PrefixLoader::Reservation> PrefixLoader::LogReservation(const Request& request,
                                                                       PrefixLoad prefix_load) {
  v1::Record record;
  for (const PageId page : prefix_load.ListPagesToAcquire()) {
    record.mutable_acquire_pages()->add_pages(ToPageNumber(page));
  }
  // PoolState applies this record with Cache::AcquirePages.
  const absl::StatusOr<Cache::PageRefSet> page_refs = state_.ApplyAndLog<Cache::PageRefSet>(record);
  if (!page_refs.ok()) {
    tracker_.CancelReservation(*request.load);
    return page_refs.status();
  }
  prefix_load.AssignPages(page_refs->pages);
  return Reservation{std::move(prefix_load), PageRefGuard(state_, page_refs->id, request.load)};
}

int64_t PrefixLoader::CountExcessPages(const Request& request, int64_t page_count) const {
  const Cache& cache = state_.pool_state().cache();
  const CacheStats stats = cache.GetStats();
  const int64_t group_count = config_.info().groups();
  // A prefetch makes its pages evictable again, so it does not reduce other clients' minimums.
  const int64_t available_page_count = request.client && request.prompt.is_key_list()
                                           ? cache.leases().CountAvailablePages(*request.client)
                                           : stats.pages.free + stats.pages.cached;
  const auto count_excess = [&](int64_t sequence_count) {
    const int64_t step_reserve =
        std::min(sequence_count * group_count,
                 std::max(stats.pages.capacity / kStepReserveDivisor, group_count));
    const int64_t usable_page_count = std::max<int64_t>(available_page_count - step_reserve, 0);
    return std::max<int64_t>(page_count - usable_page_count, 0);
  };
  int64_t sequence_count = stats.sequences;
  if (request.client && count_excess(sequence_count) > 0) {
    for (const auto& [client, client_sequence_count] : cache.CountSequencesByClient()) {
      if (client == *request.client) sequence_count -= client_sequence_count;
    }
  }
  return count_excess(sequence_count);
}

void PrefixLoader::FillPages(const Request& request, PageSource* peer,
                             absl::Span<PageLoad> page_loads, CancelCheck is_cancelled) {
  tiers_.LoadPages(page_loads, is_cancelled);
  if (peer == nullptr) return;
  tracker_.SetPeerSource(*request.load, peer);
  if (!is_cancelled()) peer->LoadPages(page_loads);
  tracker_.SetPeerSource(*request.load, nullptr);
}

bool PrefixLoader::IndexPages(const Request& request, const Reservation& reservation) {
  const PrefixLoad::LoadedPages loaded = reservation.prefix_load.ListLoadedPages();
  v1::Record record;
  v1::Record::IndexPages& update = *record.mutable_index_pages();
  update.set_read(std::to_underlying(reservation.page_refs.read_id()));
  update.set_scope(std::to_underlying(request.prompt.content().scope));
  update.mutable_indices()->Add(loaded.indices.begin(), loaded.indices.end());
  update.mutable_keys()->assign(reinterpret_cast<const char*>(loaded.keys.data()),
                                loaded.keys.size() * sizeof(PageKey));
  const JournaledState::PollingGuard guard(state_);
  tracker_.MarkFillComplete(*request.load);
  if (request.load->is_invalidated()) return false;
  state_.pool_state().cache().NotifyPageTokens(request.prompt,
                                               reservation.prefix_load.prefix().token_count);
  // PoolState applies this record with Cache::IndexLoadedPages.
  state_.ApplyAndLog(record).IgnoreError();
  return true;
}

}  // namespace kvkeep
