#include "server/cache/sequence/row_locations.h"

#include <algorithm>
#include <ranges>

#include "kernels/base/status_macros.h"

namespace kvkeep {

absl::StatusOr<RowLocations> LocateRows(const Sequence& sequence, int32_t page_tokens,
                                        int32_t group, int32_t begin, int32_t end) {
  if (group < 0 || group >= std::ssize(sequence.groups())) {
    return InvalidArgument("there is no layer group %d; the pool has %d layer groups", group,
                           sequence.groups().size());
  }
  if (begin < 0 || begin > end || end > sequence.length()) {
    return OutOfRange("tokens %d to %d are not within the sequence's %d committed tokens", begin,
                      end, sequence.length());
  }
  // A step that writes only rows from `end` on may still be copying the requested rows, so `table`
  // is restored to its state before that step.
  PageTable table = sequence.groups()[group].table();
  const RowMoves* moves = &sequence.row_moves();
  std::vector<PageId> unwritten_pages;
  for (const PendingStep& pending : std::views::reverse(sequence.pending_steps())) {
    if (!pending.is_live()) continue;
    if (pending.begin < end) {
      if (!pending.step->is_finished) return RowLocations{.blocked_by = pending.step->id};
    } else if (const ReplacedPages* replaced = pending.replaced_pages.get()) {
      table.TruncatePages(replaced->first_page_index, unwritten_pages);
      table.AppendPages(replaced->GetGroupPages(group));
      moves = &replaced->row_moves;
    }
  }

  RowLocations locations;
  const int32_t first_moved_token = moves->empty() ? end : moves->begin;
  const auto append_range = [&](int32_t range_begin, int32_t range_end) {
    range_end = std::min(range_end, end);
    for (int32_t token = std::max(range_begin, begin); token < range_end;) {
      const bool is_moved = token >= first_moved_token;
      const int32_t row = is_moved ? moves->source_rows[token - first_moved_token] : token;
      const int32_t page_row = row % page_tokens;
      const int32_t run_length = is_moved ? 1
                                          : std::min(std::min(range_end, first_moved_token) - token,
                                                     page_tokens - page_row);
      const PageId page = table[row / page_tokens];
      if (locations.pages.empty() || locations.pages.back() != page) {
        locations.pages.push_back(page);
      }
      const int32_t first_slot = ToPageNumber(page) * page_tokens + page_row;
      for (int32_t i = 0; i < run_length; ++i) locations.slots.push_back(first_slot + i);
      token += run_length;
    }
  };
  const int32_t sink_tokens = sequence.window().sink_tokens;
  append_range(0, sink_tokens);
  append_range(sequence.has_window() ? sink_tokens + sequence.CountDroppedTokens(sequence.length())
                                     : table.dropped_page_count() * page_tokens,
               end);
  return locations;
}

}  // namespace kvkeep
