// Page references that the daemon owns while it reads, fills or copies pages outside a step.
#pragma once

#include <cstdint>
#include <map>
#include <vector>

#include "absl/status/statusor.h"
#include "server/cache/pages/page_allocator.h"

namespace kvkeep {

// Maps each PageRefId to a list of pages, and owns one reference to each of those pages.
class PageRefTable {
 public:
  explicit PageRefTable(PageAllocator& allocator) : allocator_(allocator) {}

  // Returns kResourceExhausted if the table has kMaxReads entries.
  absl::Status CheckCapacity() const;
  // Adds an entry that takes ownership of one existing reference to each of `pages`.
  PageRefId AdoptPages(std::vector<PageId> pages);
  // Adds an entry that references each indexed page in `pages`, and replaces each kNoPage entry
  // with a newly allocated page. On error nothing is changed.
  absl::StatusOr<PageRefId> AcquirePages(std::vector<PageId>& pages);
  // Releases the references of entry `id`, and erases it. An unknown `id` is ignored.
  void ReleasePageRefs(PageRefId id);
  // Returns page `index` of entry `id`, or an error unless the page satisfies
  // PageAllocator::IsWritable.
  absl::StatusOr<PageId> GetWritablePage(PageRefId id, int64_t index) const;

  // Adds the references of all entries to `refs`.
  void CountRefs(PageArray<PageRefCounts>& refs) const;
  // The snapshot format stores the last id separately, before the entries.
  void SerializeLastId(Archive& archive) { archive.SerializeCounter(last_id_); }
  // Loading does not change reference counts.
  void SerializeState(Archive& archive);

 private:
  PageAllocator& allocator_;
  std::map<PageRefId, std::vector<PageId>> entries_;
  int64_t last_id_ = 0;
};

}  // namespace kvkeep
