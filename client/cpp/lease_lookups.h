// The acquisitions and prefetches of a PageLease that are in progress. Internal; not thread-safe.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "absl/types/span.h"
#include "client/cpp/leased_pages.h"

namespace kvkeep::client {

struct AcquisitionProgress {
  v1::Prompt key_list;
  // The page of each key, or the daemon's rejection. It is set by the response.
  std::optional<absl::StatusOr<std::vector<int32_t>>> result;
};

struct PrefetchProgress {
  v1::Prompt key_list;
  absl::Time start_time;
  absl::Time next_poll_time = absl::InfinitePast();
  // The resident token count at which the load is complete. It is set by the first response.
  std::optional<int64_t> expected_tokens;
  absl::Status status;  // The daemon's rejection, if any.
  bool is_done = false;
};

// The caller owns the progress of each lookup, and abandons the lookup by destroying it.
//
// A prefetch never blocks a message: the daemon loads the pages in the background, and later
// messages poll the number of resident keys.
class LeaseLookups {
 public:
  // A prefetch is no longer polled after `timeout`.
  LeaseLookups(int32_t page_tokens, absl::Duration timeout)
      : page_tokens_(page_tokens), timeout_(timeout) {}

  std::shared_ptr<AcquisitionProgress> AddAcquisition(v1::Prompt key_list);
  std::shared_ptr<PrefetchProgress> AddPrefetch(v1::Prompt key_list, absl::Time now);

  // Returns the time at which a lookup next needs a message.
  absl::Time GetNextOrderTime() const;
  // Appends the orders that are due at `now`.
  void AppendOrders(absl::Time now, std::vector<v1::Order>& orders);
  // Applies the `results` of the orders that the last AppendOrders appended, and adds the acquired
  // references to `pages`. It releases those of an abandoned acquisition again.
  void ApplyResults(absl::Span<const absl::StatusOr<v1::Result>> results, absl::Time now,
                    LeasedPages& pages);

 private:
  struct SentPrefetch {
    std::weak_ptr<PrefetchProgress> progress;
    int order_count = 0;
  };

  void UpdatePrefetch(PrefetchProgress& prefetch,
                      absl::Span<const absl::StatusOr<v1::Result>> results, absl::Time now) const;

  const int32_t page_tokens_;
  const absl::Duration timeout_;
  std::vector<std::weak_ptr<AcquisitionProgress>> queued_acquisitions_;
  std::vector<std::weak_ptr<AcquisitionProgress>> sent_acquisitions_;
  std::vector<std::weak_ptr<PrefetchProgress>> queued_prefetches_;
  std::vector<SentPrefetch> sent_prefetches_;
};

// Releases the references of an acquisition's result, `acquired_pages`, which may contain 0. No
// step may have used the references.
void ReleaseAcquiredPages(absl::Span<const int32_t> acquired_pages, LeasedPages& pages);

}  // namespace kvkeep::client
