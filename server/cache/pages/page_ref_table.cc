#include "server/cache/pages/page_ref_table.h"

#include <utility>

#include "kernels/base/page_shortfall.h"
#include "kernels/base/status_macros.h"

namespace kvkeep {

absl::Status PageRefTable::CheckCapacity() const {
  if (entries_.size() < kMaxReads) return absl::OkStatus();
  return ResourceExhausted("the pool has reached the limit of %d concurrent reads", kMaxReads);
}

PageRefId PageRefTable::AdoptPages(std::vector<PageId> pages) {
  return entries_.emplace(PageRefId(++last_id_), std::move(pages)).first->first;
}

absl::StatusOr<PageRefId> PageRefTable::AcquirePages(std::vector<PageId>& pages) {
  KVKEEP_RETURN_IF_ERROR(CheckCapacity());
  int64_t evictable_count = 0;
  std::vector<PageId> new_pages;
  for (const PageId page : pages) {
    if (page == kNoPage) {
      new_pages.emplace_back();
    } else if (allocator_.IsValidPage(page) && allocator_.IsIndexed(page)) {
      evictable_count += !allocator_.IsReferenced(page);
    } else {
      return Internal("cannot acquire page %d: it is not indexed", ToPageNumber(page));
    }
  }
  const int64_t required_count = std::ssize(new_pages) + evictable_count;
  if (const int64_t shortfall = required_count - allocator_.available_page_count(); shortfall > 0) {
    return AttachPageShortfall(
        ResourceExhausted("a load requires %d pages, but %d are free or evictable", required_count,
                          allocator_.available_page_count()),
        shortfall);
  }
  for (const PageId page : pages) {
    if (page != kNoPage) allocator_.AddLoadRef(page);
  }
  allocator_.AllocatePages(absl::MakeSpan(new_pages));
  auto next_page = new_pages.begin();
  for (PageId& page : pages) {
    if (page == kNoPage) page = *next_page++;
  }
  return AdoptPages(pages);
}

void PageRefTable::ReleasePageRefs(PageRefId id) {
  if (const auto read = entries_.extract(id)) allocator_.ReleaseRefsInReverse(read.mapped());
}

absl::StatusOr<PageId> PageRefTable::GetWritablePage(PageRefId id, int64_t index) const {
  const auto read = entries_.find(id);
  if (read == entries_.end() || index < 0 || index >= std::ssize(read->second) ||
      !allocator_.IsWritable(read->second[index])) {
    return Internal("read %d has no writable page at index %d", std::to_underlying(id), index);
  }
  return read->second[index];
}

void PageRefTable::CountRefs(PageArray<PageRefCounts>& refs) const {
  for (const auto& [id, pages] : entries_) {
    for (const PageId page : pages) ++refs[page].total;
  }
}

void PageRefTable::SerializeState(Archive& archive) {
  archive.SerializeMap(entries_,
                       [&](std::vector<PageId>& pages) { archive.SerializePages(pages); });
  if (entries_.empty()) return;
  const PageRefId max_id = entries_.rbegin()->first;
  archive.CheckCondition(max_id <= PageRefId(last_id_),
                         "read id %d exceeds the last assigned id, %d", std::to_underlying(max_id),
                         last_id_);
}

}  // namespace kvkeep
