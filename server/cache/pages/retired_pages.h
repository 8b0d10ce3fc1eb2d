// Deferred release of the pages that a sequence no longer needs but its unfinished steps may
// access.
#pragma once

#include <optional>
#include <vector>

#include "server/cache/pages/page_allocator.h"

namespace kvkeep {

// Steps do not reference pages themselves, because a step's cost would then be linear in the
// context length. Instead, each sequence keeps its references in RetiredPages until its steps have
// finished.
class RetiredPages {
 public:
  bool empty() const { return batches_.empty(); }
  // Takes ownership of one reference to each of `pages`, which steps up to `last_step` may access.
  void AddPages(StepId last_step, std::vector<PageId> pages);
  // Releases the pages that no step can access, and quarantines the pages that only cancelled steps
  // can access. The step arguments are the sequence's earliest unfinished step, and its earliest
  // step that is neither finished nor cancelled.
  void ReleaseUnusedPages(std::optional<StepId> first_unfinished_step,
                          std::optional<StepId> first_active_step, PageAllocator& allocator);

  // Adds the owned references to `refs`.
  void CountRefs(PageArray<PageRefCounts>& refs) const;
  void SerializeState(Archive& archive);

 private:
  struct Batch {
    StepId last_step = {};
    bool is_quarantined = false;
    std::vector<PageId> pages;
  };

  std::vector<Batch> batches_;
};

}  // namespace kvkeep
