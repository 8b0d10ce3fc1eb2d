// Page bookkeeping for one load of a prefix into a cache. The daemon's PrefixLoader and the trace
// replayer share it.
#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "absl/types/span.h"
#include "server/cache/cache.h"
#include "server/tiers/page_source.h"

namespace kvkeep {

// Not thread-safe. Never calls the cache, because the daemon must journal each change. Usage:
//   1. Pass ListPagesToAcquire() to Cache::AcquirePages, and the result to AssignPages.
//   2. Pass page_loads() to each PageSource in turn.
//   3. Pass ListLoadedPages() to Cache::IndexLoadedPages.
class PrefixLoad {
 public:
  struct LoadedPages {
    std::vector<int32_t> indices;  // Indices into the `acquired_pages` of AssignPages.
    std::vector<PageKey> keys;     // One key for each element of `indices`.
  };

  // `prefix` is the result of Cache::MatchPrefixWithSources.
  explicit PrefixLoad(Cache::TieredPrefix prefix);

  const Cache::TieredPrefix& prefix() const { return prefix_; }
  // One entry for each page that is missing from the cache. Valid after AssignPages.
  absl::Span<PageLoad> page_loads() { return absl::MakeSpan(page_loads_); }

  // Returns the key of the first page that is missing from the cache, if there is one.
  std::optional<PageKey> GetFirstMissingKey() const;
  // Returns the prefix's pages, with kNoPage for each missing page.
  std::vector<PageId> ListPagesToAcquire() const;
  // Records the destination of each missing page. `acquired_pages` has one entry for each page of
  // the prefix.
  void AssignPages(absl::Span<const PageId> acquired_pages);
  // Returns the missing pages that a source has filled.
  LoadedPages ListLoadedPages() const;
  // Returns the prefix's pages, with kNoPage for each missing page that no source has filled.
  std::vector<KeyedPage> TakePages() &&;

 private:
  Cache::TieredPrefix prefix_;
  std::vector<int32_t> missing_page_indices_;  // Indices into `prefix_.pages`.
  std::vector<PageLoad> page_loads_;           // One load for each of `missing_page_indices_`.
};

}  // namespace kvkeep
