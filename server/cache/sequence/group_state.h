// The state of one sequence in one layer group.
#pragma once

#include <cstdint>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "server/cache/index/token_history.h"
#include "server/cache/pages/page_table.h"
#include "server/cache/sequence/sequence_context.h"

namespace kvkeep {

// Owns the group's page table, and implements the rules that depend on the group's attention type.
// Methods take the context as an argument, which keeps a Sequence small.
class GroupState {
 public:
  GroupState(int32_t index, PageTable table) : table_(std::move(table)), index_(index) {}

  // The index into CacheOptions::groups.
  int32_t index() const { return index_; }
  const PageTable& table() const { return table_; }
  PageTable& table() { return table_; }

  // Returns the first token that the group must store for the sequence to continue from `length`.
  int32_t GetFirstRequiredToken(const SequenceContext& context, int32_t length) const {
    return GetFirstAttendedToken(context.options.groups[index_], length);
  }
  // Returns kFailedPrecondition if continuing from `length` requires a page that was dropped.
  absl::Status ValidateRewind(const SequenceContext& context, int32_t length) const;

  // Indexes the unindexed pages among page indices [begin, end), with the keys from `history`.
  void IndexPages(SequenceContext& context, const TokenHistory& history, int32_t begin,
                  int32_t end) const;
  // Prefetches the memory that IndexPages accesses for `page_index`.
  void PrefetchIndexPage(const SequenceContext& context, const TokenHistory& history,
                         int32_t page_index) const {
    if (!table_.HasPage(page_index)) return;
    context.allocator.PrefetchIndexPage(table_[page_index],
                                        history.key(page_index).DeriveGroupKey(index_));
  }

 private:
  [[no_unique_address]] PageTable table_;  // `index_` occupies the table's tail padding.
  int32_t index_;
};

}  // namespace kvkeep
