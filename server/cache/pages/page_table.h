// The pages of one sequence in one layer group, and the changes that its workers have not received.
#pragma once

#include <cstdint>
#include <vector>

#include "absl/types/span.h"
#include "server/cache/base/archive.h"
#include "server/cache/base/page_array.h"

namespace kvkeep {

// Maps page index i, which covers the tokens from i * page_tokens on, to a page id. One range of
// indices, directly after the sink, may have been dropped because it left the window. The table
// does not change reference counts; its owner does.
class PageTable {
 public:
  // Creates a table in which `pages[0]` has the page index `dropped_page_count`.
  PageTable(std::vector<PageId> pages, int32_t dropped_page_count);

  absl::Span<const PageId> pages() const { return pages_; }
  int32_t dropped_page_count() const { return dropped_page_count_; }
  // One past the last page index.
  int32_t end_index() const { return static_cast<int32_t>(pages_.size()) + dropped_page_count_; }
  // Returns false if `index` is in the dropped range.
  bool HasPage(int32_t index) const {
    return index < sink_page_count_ || index >= sink_page_count_ + dropped_page_count_;
  }
  PageId operator[](int32_t index) const {
    return index == last_index_ ? last_page_ : pages_[ToOffset(index)];
  }

  // REQUIRES: no page has been dropped.
  void set_sink_page_count(int32_t count) { sink_page_count_ = count; }
  void AppendPages(absl::Span<const PageId> pages);
  // Moves the pages from `index` on to `removed_pages`. If `index` does not exceed the sink, the
  // dropped range becomes empty.
  void TruncatePages(int32_t index, std::vector<PageId>& removed_pages);
  // Moves the pages between the sink and `index` to `removed_pages`.
  void DropPagesBefore(int32_t index, std::vector<PageId>& removed_pages);

  // Whether the table has changed since the last TakeEdit.
  bool has_edit() const { return has_edit_; }
  // Appends the changes since the last call to `edits`, in the format of GroupPlan::table_edits.
  void TakeEdit(int32_t batch_index, std::vector<int32_t>& edits);
  // Makes the next edit contain the whole table.
  void InvalidateWorkerCopy();

  // Serializes all state except the sink size.
  void SerializeState(Archive& archive);

 private:
  int32_t ToOffset(int32_t index) const {
    return index < sink_page_count_ ? index : index - dropped_page_count_;
  }

  std::vector<PageId> pages_;
  // A copy of the last appended entry, which saves most decode steps a cache miss in `pages_`.
  int32_t last_index_ = -1;
  PageId last_page_ = kNoPage;
  int32_t sink_page_count_ = 0;
  int32_t dropped_page_count_;
  // After the workers erase `pending_erase_count_` entries behind the sink, the first
  // `synced_page_count_` entries of their copy equal those of `pages_`.
  int32_t pending_erase_count_ = 0;
  int32_t synced_page_count_ = 0;
  bool has_edit_ = true;
};

}  // namespace kvkeep
