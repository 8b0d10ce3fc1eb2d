#include "client/cpp/deadline.h"

#include <algorithm>

#include "absl/time/clock.h"
#include "kernels/base/status_macros.h"

namespace kvkeep::client {
namespace {

constexpr absl::Duration kInterruptPollPeriod = absl::Milliseconds(100);
constexpr absl::Duration kUnwindingPeriod = absl::Seconds(5);
constexpr absl::Duration kUnwindingTimeout = absl::Seconds(1);

thread_local absl::Time last_failed_wait_time = absl::InfinitePast();

absl::Status RecordFailedWait(absl::Status status) {
  last_failed_wait_time = absl::Now();
  return status;
}

}  // namespace

Deadline::Deadline(absl::Duration timeout)
    : timeout_(timeout), expiry_(timeout), next_poll_(kInterruptPollPeriod) {}

Deadline Deadline::CreateForCleanup(absl::Duration timeout) {
  const bool is_unwinding = absl::Now() - last_failed_wait_time < kUnwindingPeriod;
  return Deadline(is_unwinding ? std::min(timeout, kUnwindingTimeout) : timeout);
}

absl::Duration Deadline::GetElapsedTime() const {
  return absl::FromChrono(std::chrono::steady_clock::now() - start_time_);
}

void Deadline::ResetTimeout() { expiry_ = GetElapsedTime() + timeout_; }

absl::Status Deadline::WaitUntil(absl::FunctionRef<bool(absl::Duration)> try_wait) {
  while (true) {
    const absl::Duration elapsed = GetElapsedTime();
    if (elapsed >= next_poll_) {
      if (InterruptScope::PollCurrentScope()) {
        return RecordFailedWait(absl::CancelledError(
            "the wait for the kvkeep daemon was interrupted after " +
            absl::FormatDuration(absl::Trunc(elapsed, absl::Milliseconds(1)))));
      }
      next_poll_ = elapsed + kInterruptPollPeriod;
    }
    // Call `try_wait` once more after the expiry, because this process may have been suspended.
    if (try_wait(std::max(std::min(expiry_, next_poll_) - elapsed, absl::ZeroDuration()))) {
      return absl::OkStatus();
    }
    if (elapsed >= expiry_) {
      return RecordFailedWait(DeadlineExceeded("the kvkeep daemon did not respond within %s",
                                               absl::FormatDuration(timeout_)));
    }
  }
}

}  // namespace kvkeep::client
