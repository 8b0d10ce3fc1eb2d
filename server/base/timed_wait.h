// Blocking wait functions that support a timeout and cancellation.
#pragma once

#include <algorithm>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "absl/synchronization/mutex.h"
#include "absl/time/clock.h"

namespace kvkeep {

// Returns true once the caller no longer needs the result. It is polled with a mutex held, so it
// must not block and may take only leaf locks.
using CancelCheck = absl::FunctionRef<bool()>;
inline bool IsNeverCancelled() { return false; }

// Returns whether `status` reports a wait that timed out or was cancelled.
inline bool IsInterrupted(const absl::Status& status) {
  return absl::IsDeadlineExceeded(status) || absl::IsCancelled(status);
}

// Blocks until `is_done()`. Returns kCancelled, or kDeadlineExceeded once `timeout` has passed
// since `start_time`. Other threads may advance `start_time` under `mutex` to report progress.
template <typename Predicate>
absl::Status WaitUntil(absl::Mutex& mutex, const Predicate& is_done, const absl::Time& start_time,
                       absl::Duration timeout, CancelCheck is_cancelled)
    ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex) {
  constexpr absl::Duration kPollPeriod = absl::Milliseconds(10);
  while (!is_done()) {
    if (is_cancelled()) return absl::CancelledError("the wait was cancelled");
    const absl::Duration remaining = start_time + timeout - absl::Now();
    if (remaining <= absl::ZeroDuration()) {
      return absl::DeadlineExceededError("timed out after " + absl::FormatDuration(timeout) +
                                         " without progress");
    }
    mutex.AwaitWithTimeout(absl::Condition(&is_done), std::min(remaining, kPollPeriod));
  }
  return absl::OkStatus();
}

}  // namespace kvkeep
