// State that all sequences of one cache share.
#pragma once

#include <algorithm>
#include <cstdint>
#include <utility>
#include <vector>

#include "server/cache/base/windows.h"
#include "server/cache/pages/page_allocator.h"
#include "server/cache/sequence/step_record.h"

namespace kvkeep {

struct SequenceContext {
  explicit SequenceContext(CacheOptions cache_options)
      : options(std::move(cache_options)),
        has_windowed_groups(HasWindowedGroup(options)),
        marks_obsolete_pages(has_windowed_groups),
        allocator(options.capacity_pages, options.eviction, options.initial_capacity_pages) {
    // Without a full-attention group, ResumeWindows::FindBranchLength needs the ghost cache.
    if (!std::ranges::contains(options.groups, GroupOptions::Kind::kFull, &GroupOptions::kind)) {
      allocator.EnableObsoletePageTracking();
    }
  }

  // Returns the number of pages that `row_count` rows occupy in one layer group.
  int32_t CountPagesForRows(int64_t row_count) const {
    return static_cast<int32_t>((row_count + options.page_tokens - 1) / options.page_tokens);
  }

  const CacheOptions options;
  const bool has_windowed_groups;
  bool marks_obsolete_pages;  // See Cache::SetObsoletePageMarking.
  PageAllocator allocator;
  int64_t sequence_tokens = 0;  // The total length of the unreleased sequences.
  // Steps that have no attached member any more. StepTracker erases them.
  std::vector<StepRecord*> unreferenced_steps;
};

}  // namespace kvkeep
