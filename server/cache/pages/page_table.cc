#include "server/cache/pages/page_table.h"

#include <algorithm>
#include <utility>

namespace kvkeep {

PageTable::PageTable(std::vector<PageId> pages, int32_t dropped_page_count)
    : pages_(std::move(pages)), dropped_page_count_(dropped_page_count) {}

void PageTable::AppendPages(absl::Span<const PageId> pages) {
  if (pages.empty()) return;
  pages_.append_range(pages);
  last_index_ = end_index() - 1;
  last_page_ = pages.back();
  has_edit_ = true;
}

void PageTable::TruncatePages(int32_t index, std::vector<PageId>& removed_pages) {
  if (index >= end_index()) return;
  if (index <= sink_page_count_) dropped_page_count_ = 0;
  const int32_t size = ToOffset(index);
  removed_pages.insert(removed_pages.end(), pages_.begin() + size, pages_.end());
  pages_.resize(size);
  synced_page_count_ = std::min(synced_page_count_, size);
  has_edit_ = true;
}

void PageTable::DropPagesBefore(int32_t index, std::vector<PageId>& removed_pages) {
  const int32_t count = index - sink_page_count_ - dropped_page_count_;
  if (count <= 0) return;
  const auto first = pages_.begin() + sink_page_count_;
  removed_pages.insert(removed_pages.end(), first, first + count);
  pages_.erase(first, first + count);
  dropped_page_count_ += count;
  const int32_t synced_drop_count = std::clamp(synced_page_count_ - sink_page_count_, 0, count);
  pending_erase_count_ += synced_drop_count;
  synced_page_count_ -= synced_drop_count;
  has_edit_ = true;
}

void PageTable::InvalidateWorkerCopy() {
  pending_erase_count_ = synced_page_count_ = 0;
  has_edit_ = true;
}

void PageTable::TakeEdit(int32_t batch_index, std::vector<int32_t>& edits) {
  const auto size = static_cast<int32_t>(pages_.size());
  edits.insert(edits.end(), {batch_index, pending_erase_count_ == 0 ? 0 : sink_page_count_,
                             pending_erase_count_, synced_page_count_, size - synced_page_count_});
  edits.resize(edits.size() + size - synced_page_count_);
  std::transform(pages_.begin() + synced_page_count_, pages_.end(),
                 edits.end() - (size - synced_page_count_), ToPageNumber);
  pending_erase_count_ = 0;
  synced_page_count_ = size;
  has_edit_ = false;
}

void PageTable::SerializeState(Archive& archive) {
  archive.SerializePages(pages_);
  const auto size = static_cast<int32_t>(pages_.size());
  archive.SerializeInt(dropped_page_count_, 0, kMaxSequenceTokens - size);
  archive.SerializeInt(synced_page_count_, 0, size);
  archive.SerializeInt(pending_erase_count_, 0, kMaxSequenceTokens);
  archive.SerializeBools(has_edit_);
}

}  // namespace kvkeep
