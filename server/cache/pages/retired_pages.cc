#include "server/cache/pages/retired_pages.h"

#include <utility>

namespace kvkeep {

void RetiredPages::AddPages(StepId last_step, std::vector<PageId> pages) {
  if (!pages.empty()) batches_.push_back({.last_step = last_step, .pages = std::move(pages)});
}

void RetiredPages::ReleaseUnusedPages(std::optional<StepId> first_unfinished_step,
                                      std::optional<StepId> first_active_step,
                                      PageAllocator& allocator) {
  for (Batch& batch : batches_) {
    if (!first_unfinished_step || *first_unfinished_step > batch.last_step) {
      if (batch.is_quarantined) {
        for (const PageId page : batch.pages) allocator.UnquarantineRef(page);
      }
      allocator.ReleaseRefsInReverse(batch.pages);
      batch.pages.clear();
    } else if (!batch.is_quarantined &&
               (!first_active_step || *first_active_step > batch.last_step)) {
      for (const PageId page : batch.pages) allocator.QuarantineRef(page);
      batch.is_quarantined = true;
    }
  }
  std::erase_if(batches_, [](const Batch& batch) { return batch.pages.empty(); });
}

void RetiredPages::CountRefs(PageArray<PageRefCounts>& refs) const {
  for (const Batch& batch : batches_) {
    for (const PageId page : batch.pages) {
      ++refs[page].total;
      refs[page].quarantined += batch.is_quarantined;
    }
  }
}

void RetiredPages::SerializeState(Archive& archive) {
  archive.SerializeElements(batches_, [&](Batch& batch) {
    archive.SerializeRaw(batch.last_step);
    archive.SerializeBools(batch.is_quarantined);
    archive.SerializePages(batch.pages);
  });
}

}  // namespace kvkeep
