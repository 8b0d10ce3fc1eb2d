// A mutex for state that stays locked while a call waits for the daemon. Internal.
#pragma once

#include <atomic>
#include <memory>
#include <mutex>
#include <thread>

#include "absl/base/thread_annotations.h"
#include "absl/status/statusor.h"
#include "client/cpp/deadline.h"

namespace kvkeep::client {

// Acquiring the mutex can time out or be interrupted, like the call that holds it.
class ABSL_LOCKABLE InterruptibleMutex {
 public:
  struct Unlocker {
    void operator()(InterruptibleMutex* mutex) const;
  };
  using Lock = std::unique_ptr<InterruptibleMutex, Unlocker>;

  // Returns the lock, or the error of `deadline`. Returns kFailedPrecondition if this thread
  // already holds the mutex, as when an InterruptScope runs a signal handler that calls the
  // library.
  absl::StatusOr<Lock> AcquireLock(Deadline& deadline);
  // Aborts unless this thread holds the mutex. Call AssertHeld after AcquireLock, because
  // thread-safety analysis cannot track the lock that AcquireLock returns.
  void AssertHeld() const ABSL_ASSERT_EXCLUSIVE_LOCK();

 private:
  std::timed_mutex mutex_;
  std::atomic<std::thread::id> owner_;
};

}  // namespace kvkeep::client
