#include "server/cache/sequence/resume_windows.h"

#include <algorithm>

#include "server/cache/base/limits.h"
#include "server/cache/base/windows.h"

namespace kvkeep {
namespace {

// The number of extra pages that are kept before the window at the end of a cached prefix. The last
// token of a prompt is always recomputed, so the hit of a repeated prompt can be one page shorter
// than the prefix, and its window then starts one page earlier.
constexpr int32_t kEndMarginPages = 1;

}  // namespace

int32_t ResumeWindows::GetFirstRequiredPage(const GroupState& group, int32_t length,
                                            int32_t margin) const {
  const int32_t min_length = std::max(length - margin, 1);
  const int32_t first_token =
      GetFirstAttendedToken(options_.groups[group.index()], min_length * options_.page_tokens);
  // A hit needs its last page even at a chunk boundary, where the layers attend to no earlier page.
  return std::min(first_token / options_.page_tokens, min_length - 1);
}

int32_t ResumeWindows::FindBranchLength(int32_t hit_length) const {
  const auto max_length = static_cast<int32_t>(std::min<int64_t>(
      (history_.prompt().length() - 1) / options_.page_tokens, history_.hashed_page_count()));
  const auto full_group =
      std::ranges::find(options_.groups, GroupOptions::Kind::kFull, &GroupOptions::kind);
  int32_t length = hit_length;
  if (full_group != options_.groups.end()) {
    const auto group_index = static_cast<int32_t>(full_group - options_.groups.begin());
    while (length < max_length && FindIndexedPage(group_index, length) != kNoPage) ++length;
  } else {
    for (length = max_length; length > hit_length; --length) {
      if (allocator_.WasIndexed(history_.key(length - 1).DeriveGroupKey(0))) break;
    }
  }
  return length > hit_length ? length : 0;
}

void ResumeWindows::ClassifyPages(const GroupState& group, int32_t begin, int32_t end,
                                  int32_t branch_length) const {
  if (options_.groups[group.index()].kind == GroupOptions::Kind::kFull) return;
  const PageTable& table = group.table();
  const int32_t prompt_length = history_.prefix().tokens / options_.page_tokens;
  // A chat template can rewrite the prompt's last tokens in the next turn.
  const int32_t prompt_margin = std::max(kPoppableTokens / options_.page_tokens, kEndMarginPages);
  const int32_t first_prompt_page = GetFirstRequiredPage(group, prompt_length, prompt_margin);
  const int32_t first_branch_page = GetFirstRequiredPage(group, branch_length, /*margin=*/0);
  const int32_t first_end_page = GetFirstRequiredPage(group, end, kEndMarginPages);
  for (int32_t i = GetFirstRequiredPage(group, begin, kEndMarginPages); i < first_end_page; ++i) {
    const PageId page = table.HasPage(i) && allocator_.IsIndexed(table[i])
                            ? table[i]
                            : FindIndexedPage(group.index(), i);
    if (page == kNoPage) continue;
    if (i >= first_branch_page && i < branch_length) {
      allocator_.MarkShared(page);
    } else if (i < first_prompt_page || i >= prompt_length) {
      allocator_.MarkObsolete(page);
    }
  }
}

std::vector<PageId> ResumeWindows::FindDroppedPages(const GroupState& group,
                                                    int32_t indexed_length) const {
  std::vector<PageId> pages;
  const int32_t end = std::min(group.table().dropped_page_count(), indexed_length);
  for (int32_t i = GetFirstRequiredPage(group, indexed_length, kEndMarginPages); i < end; ++i) {
    if (const PageId page = FindIndexedPage(group.index(), i); page != kNoPage) {
      pages.push_back(page);
    }
  }
  return pages;
}

}  // namespace kvkeep
