#include "server/cache/sequence/group_state.h"

#include <algorithm>

#include "kernels/base/status_macros.h"

namespace kvkeep {

absl::Status GroupState::ValidateRewind(const SequenceContext& context, int32_t length) const {
  const int32_t first_required_token = GetFirstRequiredToken(context, length);
  const int32_t first_stored_token = table_.dropped_page_count() * context.options.page_tokens;
  if (first_required_token >= first_stored_token) return absl::OkStatus();
  return FailedPrecondition(
      "at length %d, layer group %d attends from token %d, but the tokens before %d were dropped "
      "from the sliding window",
      length, index_, first_required_token, first_stored_token);
}

void GroupState::IndexPages(SequenceContext& context, const TokenHistory& history, int32_t begin,
                            int32_t end) const {
  PageAllocator& allocator = context.allocator;
  int32_t prefetch_index = begin;
  for (int32_t i = begin; i < end; ++i) {
    if (!table_.HasPage(i) || allocator.IsIndexed(table_[i])) continue;
    prefetch_index = std::max(prefetch_index, i);
    for (; prefetch_index < std::min(end, i + kPrefetchDistance); ++prefetch_index) {
      PrefetchIndexPage(context, history, prefetch_index);
    }
    allocator.IndexPage(table_[i], history.key(i).DeriveGroupKey(index_), history.prompt().scope);
  }
}

}  // namespace kvkeep
