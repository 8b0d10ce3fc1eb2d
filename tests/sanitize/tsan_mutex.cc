// Annotates absl::Mutex for ThreadSanitizer, because the distributions build abseil without it. The
// linker redirects only kvkeep's calls here, so locks inside gRPC cannot hide a race between two
// handlers.
#ifdef KVKEEP_ABSL_SYMBOL_PREFIX

#include <sanitizer/tsan_interface.h>

#include "absl/synchronization/mutex.h"

using absl::Condition;
using absl::CondVar;
using absl::Mutex;

// Defines the wrapper of the abseil function whose mangled name ends in `symbol`. flags.cmake reads
// the symbols from the lines that use this macro.
#define WRAP(symbol, Result, Name, ...)                                           \
  Result Real##Name(__VA_ARGS__) asm("__real_" KVKEEP_ABSL_SYMBOL_PREFIX symbol); \
  Result Name(__VA_ARGS__) asm("__wrap_" KVKEEP_ABSL_SYMBOL_PREFIX symbol);       \
  Result Name(__VA_ARGS__)

namespace {

// Annotates a lock operation. The wrapped call must run during this object's lifetime.
struct LockAnnotation {
  explicit LockAnnotation(Mutex* mutex, unsigned flags = 0) : mutex(mutex), flags(flags) {
    __tsan_mutex_pre_lock(mutex, flags);
  }
  ~LockAnnotation() { __tsan_mutex_post_lock(mutex, flags, 0); }

  Mutex* mutex;
  unsigned flags;
};

// Annotates an unlock operation. The wrapped call must run during this object's lifetime.
struct UnlockAnnotation {
  explicit UnlockAnnotation(Mutex* mutex, unsigned flags = 0) : mutex(mutex), flags(flags) {
    __tsan_mutex_pre_unlock(mutex, flags);
  }
  ~UnlockAnnotation() { __tsan_mutex_post_unlock(mutex, flags); }

  Mutex* mutex;
  unsigned flags;
};

// Annotates a wait, which releases `mutex` and reacquires it.
LockAnnotation AnnotateWait(Mutex* mutex) {
  static_cast<void>(UnlockAnnotation(mutex));
  return LockAnnotation(mutex);
}

}  // namespace

WRAP("5Mutex4LockEv", void, Lock, Mutex* mutex) {
  const LockAnnotation annotation(mutex);
  RealLock(mutex);
}

WRAP("5Mutex7TryLockEv", bool, TryLock, Mutex* mutex) {
  LockAnnotation annotation(mutex, __tsan_mutex_try_lock);
  const bool is_locked = RealTryLock(mutex);
  if (!is_locked) annotation.flags |= __tsan_mutex_try_lock_failed;
  return is_locked;
}

WRAP("5Mutex6UnlockEv", void, Unlock, Mutex* mutex) {
  const UnlockAnnotation annotation(mutex);
  RealUnlock(mutex);
}

// The only member of absl::ReleasableMutexLock is the pointer to its mutex.
WRAP("19ReleasableMutexLock7ReleaseEv", void, ReleaseLock, Mutex** lock) {
  const UnlockAnnotation annotation(*lock);
  RealReleaseLock(lock);
}

WRAP("5Mutex10ReaderLockEv", void, ReaderLock, Mutex* mutex) {
  const LockAnnotation annotation(mutex, __tsan_mutex_read_lock);
  RealReaderLock(mutex);
}

WRAP("5Mutex12ReaderUnlockEv", void, ReaderUnlock, Mutex* mutex) {
  const UnlockAnnotation annotation(mutex, __tsan_mutex_read_lock);
  RealReaderUnlock(mutex);
}

WRAP("5Mutex8LockWhenERKNS0_9ConditionE", void, LockWhen, Mutex* mutex,
     const Condition& condition) {
  const LockAnnotation annotation(mutex);
  RealLockWhen(mutex, condition);
}

WRAP("5Mutex5AwaitERKNS0_9ConditionE", void, Await, Mutex* mutex, const Condition& condition) {
  const LockAnnotation annotation = AnnotateWait(mutex);
  RealAwait(mutex, condition);
}

WRAP("5Mutex16AwaitWithTimeoutERKNS0_9ConditionENS0_8DurationE", bool, AwaitWithTimeout,
     Mutex* mutex, const Condition& condition, absl::Duration timeout) {
  const LockAnnotation annotation = AnnotateWait(mutex);
  return RealAwaitWithTimeout(mutex, condition, timeout);
}

WRAP("5Mutex17AwaitWithDeadlineERKNS0_9ConditionENS0_4TimeE", bool, AwaitWithDeadline, Mutex* mutex,
     const Condition& condition, absl::Time deadline) {
  const LockAnnotation annotation = AnnotateWait(mutex);
  return RealAwaitWithDeadline(mutex, condition, deadline);
}

WRAP("7CondVar4WaitEPNS0_5MutexE", void, Wait, CondVar* variable, Mutex* mutex) {
  const LockAnnotation annotation = AnnotateWait(mutex);
  RealWait(variable, mutex);
}

WRAP("7CondVar15WaitWithTimeoutEPNS0_5MutexENS0_8DurationE", bool, WaitWithTimeout,
     CondVar* variable, Mutex* mutex, absl::Duration timeout) {
  const LockAnnotation annotation = AnnotateWait(mutex);
  return RealWaitWithTimeout(variable, mutex, timeout);
}

#endif
