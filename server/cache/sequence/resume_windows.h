// Predicts which pages of windowed layer groups a later prompt will need.
//
// A hit at a given length needs only the window before that length in each windowed group. A
// sequence protects the windows before three lengths: its indexed end, where the next turn resumes;
// the end of its prompt, where a turn resumes that omits or replaces the output; and the length at
// which its prompt branches from an earlier one, such as the end of a shared system prompt. It
// marks its other pages obsolete, and the eviction policy evicts those first.
#pragma once

#include <cstdint>
#include <vector>

#include "server/cache/index/token_history.h"
#include "server/cache/sequence/group_state.h"
#include "server/cache/sequence/sequence_context.h"

namespace kvkeep {

// A non-owning view of one sequence's token history. All lengths are in pages.
class ResumeWindows {
 public:
  ResumeWindows(SequenceContext& context, const TokenHistory& history)
      : options_(context.options), allocator_(context.allocator), history_(history) {}

  // Returns the length of the longest prefix of the prompt that was computed before, or 0 if that
  // length does not exceed `hit_length`.
  int32_t FindBranchLength(int32_t hit_length) const;

  // Called when the indexed length grows from `begin` to `end`. Marks the pages of `group` that
  // leave the window before the indexed end as obsolete or shared. `branch_length` is the result of
  // FindBranchLength.
  void ClassifyPages(const GroupState& group, int32_t begin, int32_t end,
                     int32_t branch_length) const;

  // Returns the indexed pages of `group` that are in the window before `indexed_length`, but that
  // its page table has dropped.
  std::vector<PageId> FindDroppedPages(const GroupState& group, int32_t indexed_length) const;

 private:
  // Returns the first page index that a hit at any length from `length - margin` to `length` needs.
  int32_t GetFirstRequiredPage(const GroupState& group, int32_t length, int32_t margin) const;
  // Returns the indexed page for `page_index` of layer group `group_index`, or kNoPage.
  PageId FindIndexedPage(int32_t group_index, int32_t page_index) const {
    return allocator_.FindPage(history_.key(page_index).DeriveGroupKey(group_index));
  }

  const CacheOptions& options_;
  PageAllocator& allocator_;
  const TokenHistory& history_;
};

}  // namespace kvkeep
