// Divides unused pages among clients that have guaranteed minimums. The daemon's lease table and
// the clients' takeover share this rule.
#pragma once

#include <algorithm>
#include <cstdint>

namespace kvkeep {

// Computes the number of pages that one client may take.
class PageBudget {
 public:
  // `unused_count` pages are free or evictable, and `obtainable_count` pages would be if every
  // client released its pages.
  PageBudget(int64_t unused_count, int64_t obtainable_count)
      : obtainable_count_(obtainable_count),
        unreserved_count_(unused_count),
        reservable_count_(unused_count) {}

  // Withholds the pages that another client needs to reach `min_pages`. A minimum that can never be
  // reached withholds nothing. `has_priority` is true if it precedes this client's minimum.
  void AddOtherClient(int64_t min_pages, int64_t held_count, bool has_priority) {
    if (min_pages > obtainable_count_) return;
    const int64_t deficit = std::max<int64_t>(min_pages - held_count, 0);
    unreserved_count_ -= deficit;
    if (has_priority) reservable_count_ -= deficit;
  }

  // Up to its own `min_pages`, the client is limited only by the minimums that have priority.
  int64_t CountAvailablePages(int64_t min_pages, int64_t held_count) const {
    const int64_t deficit = min_pages > obtainable_count_ ? 0 : min_pages - held_count;
    return std::max({unreserved_count_, std::min(deficit, reservable_count_), int64_t{0}});
  }

 private:
  int64_t obtainable_count_;
  int64_t unreserved_count_;
  int64_t reservable_count_;
};

}  // namespace kvkeep
