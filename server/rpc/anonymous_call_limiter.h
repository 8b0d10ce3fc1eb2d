// Limits the concurrent calls that have no credential. At the limit a new call evicts an older
// call, so that no caller can block other callers by keeping calls open. Thread-safe.
#pragma once

#include <functional>
#include <list>
#include <memory>
#include <string>

#include "absl/synchronization/mutex.h"

namespace kvkeep {

class AnonymousCallLimiter {
 public:
  static constexpr int kMaxCallsPerMethod = 8;
  // kMaxCallsPerConnection also counts evicted calls whose handlers have not returned yet.
  static constexpr int kMaxCallsPerConnection = 16;

  struct Call {
    std::string method;
    std::string peer;
    std::function<void()> cancel;  // Empty once the call has been evicted.
  };
  struct Unregisterer {
    void operator()(const Call* call) const;
    AnonymousCallLimiter* limiter;
  };
  // The call counts towards the limits, and may be cancelled, until its Registration is destroyed.
  using Registration = std::unique_ptr<const Call, Unregisterer>;

  // `peer` is gRPC's address for the connection. At the limit for `method`, RegisterCall cancels
  // the oldest call of the host with the most calls. Returns null if the connection has reached
  // kMaxCallsPerConnection.
  Registration RegisterCall(std::string method, std::string peer, std::function<void()> cancel)
      ABSL_LOCKS_EXCLUDED(mutex_);

 private:
  absl::Mutex mutex_;
  std::list<Call> calls_ ABSL_GUARDED_BY(mutex_);  // The oldest call is first.
};

}  // namespace kvkeep
