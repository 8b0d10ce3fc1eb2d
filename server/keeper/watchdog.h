// Sends the server's heartbeat, and enforces a timeout on operations that must not block.
// Thread-safe.
//
// The supervisor kills a server whose heartbeat stops. The watchdog kills its own process when a
// single operation hangs, such as acquiring a pool's mutex. Work that may be slow, such as
// recovery, pool creation or disk I/O, runs outside any Scope and is not monitored.
#pragma once

#include <list>
#include <string>

#include "absl/status/status.h"
#include "absl/synchronization/mutex.h"
#include "server/keeper/status_reporter.h"

namespace kvkeep {

class Watchdog {
  struct Operation {
    std::string description;
    int tick_count = 0;
  };

 public:
  // The watchdog kills the process if a Scope exists for kHangTimeoutTicks.
  class Scope {
   public:
    Scope(Watchdog& watchdog, std::string description);
    Scope(const Scope&) = delete;
    ~Scope();

   private:
    Watchdog& watchdog_;
    std::list<Operation>::iterator operation_;
  };

  // Starts a thread that runs until the process exits. `reporter` and the watchdog must never be
  // destroyed.
  absl::Status StartMonitoring(StatusReporter& reporter);

 private:
  void CheckOperations() ABSL_LOCKS_EXCLUDED(mutex_);

  absl::Mutex mutex_;
  std::list<Operation> operations_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace kvkeep
