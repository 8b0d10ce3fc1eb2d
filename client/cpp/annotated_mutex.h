// A std::mutex with thread-safety annotations, for locks that every step acquires.
//
// Debian's abseil enables deadlock detection by default, which triples the cost of locking an
// absl::Mutex and takes a process-wide lock. A library must not change that global setting.
#pragma once

#include <mutex>

#include "absl/base/thread_annotations.h"

namespace kvkeep::client {

class ABSL_LOCKABLE AnnotatedMutex {
 private:
  friend class AnnotatedMutexLock;

  std::mutex mutex_;
};

// Holds a mutex until Release is called or the lock is destroyed.
class ABSL_SCOPED_LOCKABLE AnnotatedMutexLock {
 public:
  explicit AnnotatedMutexLock(AnnotatedMutex* mutex) ABSL_EXCLUSIVE_LOCK_FUNCTION(mutex)
      : lock_(mutex->mutex_) {}
  ~AnnotatedMutexLock() ABSL_UNLOCK_FUNCTION() = default;

  void Release() ABSL_UNLOCK_FUNCTION() { lock_.unlock(); }

 private:
  std::unique_lock<std::mutex> lock_;
};

}  // namespace kvkeep::client
