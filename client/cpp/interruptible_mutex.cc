#include "client/cpp/interruptible_mutex.h"

#include <cstdlib>

#include "kernels/base/status_macros.h"

namespace kvkeep::client {

void InterruptibleMutex::Unlocker::operator()(InterruptibleMutex* mutex) const {
  mutex->owner_.store({}, std::memory_order_relaxed);
  mutex->mutex_.unlock();
}

absl::StatusOr<InterruptibleMutex::Lock> InterruptibleMutex::AcquireLock(Deadline& deadline) {
  if (owner_.load(std::memory_order_relaxed) == std::this_thread::get_id()) {
    return absl::FailedPreconditionError(
        "reentrant call from a signal handler: this thread is blocked in another kvkeep call");
  }
  if (!mutex_.try_lock()) {
    KVKEEP_RETURN_IF_ERROR(deadline.WaitUntil([&](absl::Duration timeout) {
      return mutex_.try_lock_for(absl::ToChronoNanoseconds(timeout));
    }));
  }
  owner_.store(std::this_thread::get_id(), std::memory_order_relaxed);
  return Lock(this);
}

void InterruptibleMutex::AssertHeld() const {
  if (owner_.load(std::memory_order_relaxed) != std::this_thread::get_id()) std::abort();
}

}  // namespace kvkeep::client
