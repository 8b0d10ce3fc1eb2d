// Loads prompt prefixes into a pool from its host and disk tiers, or from a peer.
//
// Every load runs LoadPrefix, which has three stages:
//   1. ReservePages, under `state_mutex`: references the prefix's resident pages, and allocates one
//      page for each page that only a tier or the peer has.
//   2. FillPages, without `state_mutex`: TierSet::LoadPages, and then the peer, copy into the
//      allocated pages. A tier locks its index only to look up and to release its slots.
//   3. IndexPages, under `state_mutex`: adds the filled pages to the prefix index.
//
// Steps have priority over loads. A load leaves one page of each layer group available for every
// sequence except those of the admitting client, up to 1/8 of the capacity. It is cancelled when a
// step needs more (see LoadTracker::PageReclaimer).
#pragma once

#include <atomic>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "server/base/task_queue.h"
#include "server/pool/load_tracker.h"
#include "server/pool/page_ref_guard.h"
#include "server/pool/pool_config.h"
#include "server/state/journaled_state.h"
#include "server/tiers/prefix_load.h"
#include "server/tiers/tier_set.h"

namespace kvkeep {

// A prefix whose pages cannot be evicted while this object exists.
struct ReferencedPrefix {
  int32_t token_count = 0;
  // The prefix's pages, ordered as in Cache::TieredPrefix. A page whose load failed is kNoPage.
  std::vector<KeyedPage> pages;
  PageRefGuard page_refs;
};

// Thread-safe.
class PrefixLoader {
 public:
  // `pool` is only passed to PeerDirectory::RequestPrefix.
  PrefixLoader(Pool& pool, const PoolConfig& config, JournaledState& state, TierSet& tiers)
      : pool_(pool), config_(config), state_(state), tiers_(tiers) {}
  ~PrefixLoader() { tracker_.CancelAllLoads(); }

  LoadTracker& tracker() { return tracker_; }

  // Loads and references the prefix of an admit, acquire or pin operation. Any failure is a cache
  // miss.
  ReferencedPrefix LoadForOperation(ClientId client, const v1::Order& order, const Prompt& prompt,
                                    CancelCheck is_cancelled)
      ABSL_LOCKS_EXCLUDED(state_.state_mutex());
  // Queues the load of a prefetch operation. Returns kResourceExhausted if the queue is full.
  absl::Status SchedulePrefetch(const v1::Order& order, const Prompt& prompt);
  // References the cached pages of the prompt's first `token_count` tokens, after loading those
  // that are only in a tier.
  absl::StatusOr<ReferencedPrefix> AcquirePrefix(const Prompt& prompt, int32_t token_count,
                                                 CancelCheck is_cancelled = IsNeverCancelled)
      ABSL_LOCKS_EXCLUDED(state_.state_mutex());

  // Returns the number of tokens that an admission of `prompt` would find in `cache` or the tiers.
  int32_t MatchPrefixWithTiers(const Cache& cache, const Prompt& prompt) const;

 private:
  static constexpr size_t kMaxQueuedLoads = 1024;

  struct Request {
    Prompt prompt;
    int32_t token_count = 0;
    std::shared_ptr<LoadTracker::LoadHandle> load;
    // Whether to reference the prefix even if no page has to be loaded.
    bool references_resident_prefix = false;
    // The admitting client. The load leaves no pages for that client's sequences, which the client
    // schedules itself.
    std::optional<ClientId> client;
    std::string peer_name;  // Empty if the load uses only the tiers.
    v1::Prompt peer_prompt;
  };

  // The result of stage 1.
  struct Reservation {
    PrefixLoad prefix_load;
    PageRefGuard page_refs;
  };

  Request MakeRequest(const v1::Order& order, const Prompt& prompt);
  // Runs LoadPrefix on another thread. A cancelled caller thus returns at once, even while a
  // transfer from the peer is still writing to the pages.
  ReferencedPrefix LoadInBackground(Request request, CancelCheck is_cancelled);
  absl::StatusOr<ReferencedPrefix> LoadPrefix(const Request& request, CancelCheck is_cancelled)
      ABSL_LOCKS_EXCLUDED(state_.state_mutex());
  // Returns null if `request` names no peer, or the peer has no page that is missing locally.
  std::unique_ptr<PageSource> RequestPrefixFromPeer(const Request& request)
      ABSL_LOCKS_EXCLUDED(state_.state_mutex());

  // Stage 1. Reserves as much of the prefix as fits. Returns nullopt if it reserves no page.
  absl::StatusOr<std::optional<Reservation>> ReservePages(const Request& request, PageSource* peer,
                                                          CancelCheck is_cancelled)
      ABSL_LOCKS_EXCLUDED(state_.state_mutex());
  // Stage 2. Copies the pages of `page_loads` from the tiers, and then from `peer`.
  void FillPages(const Request& request, PageSource* peer, absl::Span<PageLoad> page_loads,
                 CancelCheck is_cancelled) ABSL_LOCKS_EXCLUDED(state_.state_mutex());
  // Stage 3. Returns false, and indexes nothing, if a drop has invalidated the load.
  bool IndexPages(const Request& request, const Reservation& reservation)
      ABSL_LOCKS_EXCLUDED(state_.state_mutex());

  // Journals the references and allocations for `prefix_load`.
  absl::StatusOr<Reservation> LogReservation(const Request& request, PrefixLoad prefix_load)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(state_.state_mutex());
  // Returns the number of pages by which `page_count` exceeds the load's reservation limit.
  int64_t CountExcessPages(const Request& request, int64_t page_count) const
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(state_.state_mutex());

  Pool& pool_;
  const PoolConfig& config_;
  JournaledState& state_;
  TierSet& tiers_;
  LoadTracker tracker_;
  std::atomic<int64_t> queued_prefetch_bytes_ = 0;
  // The queues are separate so that a stalled peer delays no prefetch from a tier.
  TaskQueue tier_prefetches_{4, kMaxQueuedLoads};
  TaskQueue peer_prefetches_{4, kMaxQueuedLoads};
  TaskQueue peer_admissions_{64, kMaxQueuedLoads};
};

}  // namespace kvkeep
