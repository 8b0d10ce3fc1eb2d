// The time limit of one library call, shared by all of its waits. Internal; not thread-safe.
#pragma once

#include <chrono>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "absl/time/time.h"
#include "client/cpp/interrupt_scope.h"

namespace kvkeep::client {

class Deadline {
 public:
  explicit Deadline(absl::Duration timeout);
  // Creates the deadline of a call that only releases resources. If a wait on this thread has just
  // failed, the caller is unwinding from an unresponsive daemon, so the timeout is at most 1 s.
  static Deadline CreateForCleanup(absl::Duration timeout);

  // Restarts the timeout, after a transfer has made progress.
  void ResetTimeout();
  // Calls `try_wait` with the maximum time for which it may block, until it returns true. Returns
  // kDeadlineExceeded after the timeout, and kCancelled if the InterruptScope is interrupted.
  absl::Status WaitUntil(absl::FunctionRef<bool(absl::Duration)> try_wait);

 private:
  absl::Duration GetElapsedTime() const;

  std::chrono::steady_clock::time_point start_time_ = std::chrono::steady_clock::now();
  absl::Duration timeout_;
  // `expiry_` and `next_poll_` are relative to `start_time_`.
  absl::Duration expiry_;
  absl::Duration next_poll_;
};

}  // namespace kvkeep::client
