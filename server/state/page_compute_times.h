// Records, for each page, a time no later than the computation of its oldest row. A peer transfer
// uses it to exclude pages that predate a scope drop. The times are not part of a snapshot.
#pragma once

#include <cstdint>

#include "absl/time/clock.h"
#include "server/cache/base/page_array.h"
#include "server/cache/base/plan.h"
#include "server/cache/pages/page_observer.h"

namespace kvkeep {

// A component of PoolState. Not thread-safe.
class PageComputeTimes final : public PageObserver {
 public:
  explicit PageComputeTimes(int32_t capacity_pages) : unix_nanos_(capacity_pages) {}

  // Pages that are allocated while `is_recording` is false get no time, because their contents are
  // loaded, relocated or replayed instead of computed.
  void SetRecording(bool is_recording) { is_recording_ = is_recording; }

  // Assigns the time of each page copy's source to its destination.
  void CopyTimes(const Plan& plan) {
    for (size_t i = 0; i < plan.copies.size(); i += 3) {
      unix_nanos_[PageId{plan.copies[i + 1]}] = unix_nanos_[PageId{plan.copies[i]}];
    }
  }

  // Returns absl::InfinitePast() if `page` has no time.
  absl::Time GetTime(PageId page) const {
    return unix_nanos_[page] == 0 ? absl::InfinitePast() : absl::FromUnixNanos(unix_nanos_[page]);
  }

  void OnPagesAllocated(absl::Span<const PageId> pages) override {
    const int64_t unix_nanos = is_recording_ ? absl::GetCurrentTimeNanos() : 0;
    for (const PageId page : pages) unix_nanos_[page] = unix_nanos;
  }

 private:
  PageArray<int64_t> unix_nanos_;
  bool is_recording_ = false;
};

}  // namespace kvkeep
