// Simulates the daemon's page transfers: tier loads and resizes. Each transfer has two phases, so
// tests can make other cache calls between the phases.
#pragma once

#include <cstdint>
#include <deque>
#include <functional>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "tests/unit/cache/snapshot_checked_cache.h"

namespace kvkeep {

class FakeTransfers {
 public:
  // `rows` has one value for each slot of the pool.
  FakeTransfers(SnapshotCheckedCache& cache, std::vector<uint64_t>& rows)
      : cache_(cache), rows_(rows) {}

  // Copies the cached pages of `spec` to a fake tier, and starts to load the pages that only the
  // tier has. Returns the number of loaded pages.
  absl::StatusOr<int32_t> BeginLoad(const PromptSpec& spec);
  // Starts to resize the cache to `capacity` pages. Returns the number of relocated pages.
  int32_t BeginResize(int32_t capacity);
  // Completes the oldest transfer. Returns false if none is in progress.
  bool EndTransfer();
  // Removes the pages of `scope`, or all pages, from the tier, and invalidates the loads in
  // progress.
  void DropScopes(const std::optional<std::string>& scope);

 private:
  struct TierPage {
    std::string scope;
    std::vector<uint64_t> rows;
  };

  absl::Span<uint64_t> GetPageRows(PageId page);

  SnapshotCheckedCache& cache_;
  std::vector<uint64_t>& rows_;
  std::map<PageKey, TierPage> tier_;
  std::deque<std::function<void()>> completions_;
  int64_t drop_count_ = 0;
};

}  // namespace kvkeep
