#include "client/cpp/lease_lookups.h"

#include <algorithm>
#include <ranges>
#include <utility>

namespace kvkeep::client {
namespace {

// The period of a prefetch's polls grows with its age, which limits the added latency to a fraction
// of the load's duration.
constexpr absl::Duration kMinPrefetchPollPeriod = absl::Microseconds(500);
constexpr int kPrefetchPollDivisor = 32;

}  // namespace

void ReleaseAcquiredPages(absl::Span<const int32_t> acquired_pages, LeasedPages& pages) {
  std::vector<int32_t> hits(acquired_pages.rbegin(), acquired_pages.rend());
  std::erase(hits, 0);
  // The only possible error is that closing the lease has already released the pages.
  pages.ReleasePages(hits, {.fence = 0}).IgnoreError();
}

std::shared_ptr<AcquisitionProgress> LeaseLookups::AddAcquisition(v1::Prompt key_list) {
  auto acquisition = std::make_shared<AcquisitionProgress>(std::move(key_list));
  queued_acquisitions_.push_back(acquisition);
  return acquisition;
}

std::shared_ptr<PrefetchProgress> LeaseLookups::AddPrefetch(v1::Prompt key_list, absl::Time now) {
  auto prefetch = std::make_shared<PrefetchProgress>(std::move(key_list), now);
  queued_prefetches_.push_back(prefetch);
  return prefetch;
}

absl::Time LeaseLookups::GetNextOrderTime() const {
  if (!queued_acquisitions_.empty()) return absl::InfinitePast();
  absl::Time time = absl::InfiniteFuture();
  for (const std::weak_ptr<PrefetchProgress>& queued : queued_prefetches_) {
    if (const auto prefetch = queued.lock()) time = std::min(time, prefetch->next_poll_time);
  }
  return time;
}

void LeaseLookups::AppendOrders(absl::Time now, std::vector<v1::Order>& orders) {
  for (const auto& queued : std::exchange(queued_acquisitions_, {})) {
    const auto acquisition = queued.lock();
    if (acquisition == nullptr) continue;
    v1::AcquirePagesOrder& acquire = *orders.emplace_back().mutable_acquire_pages();
    *acquire.mutable_prompt() = std::move(acquisition->key_list);
    acquire.set_resident_only(true);
    sent_acquisitions_.push_back(queued);
  }
  for (const auto& queued : std::exchange(queued_prefetches_, {})) {
    const auto prefetch = queued.lock();
    if (prefetch == nullptr) continue;
    if (now < prefetch->next_poll_time) {
      queued_prefetches_.push_back(queued);
      continue;
    }
    v1::MatchOrder& match = *orders.emplace_back().mutable_match();
    *match.mutable_prompt() = prefetch->key_list;
    match.set_resident_only(true);
    if (!prefetch->expected_tokens) {
      // The empty allocation reports how many pages the load can use.
      orders.emplace_back().mutable_allocate_pages();
      *orders.emplace_back().mutable_prefetch()->mutable_prompt() = prefetch->key_list;
      prefetch->key_list.clear_tokens();
      prefetch->key_list.clear_media();
    }
    sent_prefetches_.push_back({queued, prefetch->expected_tokens ? 1 : 3});
  }
}

void LeaseLookups::ApplyResults(absl::Span<const absl::StatusOr<v1::Result>> results,
                                absl::Time now, LeasedPages& pages) {
  for (const auto& sent : std::exchange(sent_acquisitions_, {})) {
    const absl::StatusOr<v1::Result>& result = results.front();
    results.remove_prefix(1);
    const auto acquisition = sent.lock();
    if (!result.ok()) {
      if (acquisition != nullptr) acquisition->result = result.status();
      continue;
    }
    const auto& acquired_pages = result->lease().pages();
    pages.AddAcquiredPages(acquired_pages);
    if (acquisition != nullptr) {
      acquisition->result = std::vector(acquired_pages.begin(), acquired_pages.end());
    } else {
      ReleaseAcquiredPages(acquired_pages, pages);
    }
  }
  for (const SentPrefetch& sent : std::exchange(sent_prefetches_, {})) {
    if (const auto prefetch = sent.progress.lock()) {
      UpdatePrefetch(*prefetch, results.first(sent.order_count), now);
      if (!prefetch->is_done) queued_prefetches_.push_back(prefetch);
    }
    results.remove_prefix(sent.order_count);
  }
}

void LeaseLookups::UpdatePrefetch(PrefetchProgress& prefetch,
                                  absl::Span<const absl::StatusOr<v1::Result>> results,
                                  absl::Time now) const {
  for (const absl::StatusOr<v1::Result>& result : results) prefetch.status.Update(result.status());
  if (!prefetch.status.ok()) {
    prefetch.is_done = true;
    return;
  }
  if (!prefetch.expected_tokens) {
    // A load that does not fit in the available pages is shortened. Its pages are indexed together,
    // so it is complete once any lower bound of its result is reached. Resident pages that are in
    // use do not count as available.
    const int64_t available_tokens = int64_t{results[1]->lease().available_pages()} * page_tokens_;
    const int64_t min_tokens =
        available_tokens == 0
            ? 0
            : std::max(available_tokens, int64_t{results[0]->tokens()} + page_tokens_);
    prefetch.expected_tokens = std::min<int64_t>(results[2]->tokens(), min_tokens);
  }
  const absl::Duration age = now - prefetch.start_time;
  prefetch.is_done = results[0]->tokens() >= *prefetch.expected_tokens || age >= timeout_;
  prefetch.next_poll_time = now + std::max(kMinPrefetchPollPeriod, age / kPrefetchPollDivisor);
}

}  // namespace kvkeep::client
