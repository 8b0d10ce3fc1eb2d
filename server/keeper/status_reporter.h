// The server's side of the status pages that its supervisor and its keeper monitor.
#pragma once

#include <cstdint>
#include <vector>

#include "absl/synchronization/mutex.h"
#include "server/keeper/status_page.h"

namespace kvkeep {

// Writes each report to all added status pages. A process has at most one StatusReporter, which
// must never be destroyed once it has a page. Thread-safe.
class StatusReporter {
 public:
  // Maps the page in `fd`. Returns false if `fd` is invalid, as under a keeper or supervisor of
  // release 0.2. REQUIRES: fewer than two pages have been added, and no GPU work has started.
  bool AddPage(const Fd& fd) ABSL_LOCKS_EXCLUDED(mutex_);

  // Sends a heartbeat and returns after kTickPeriod. A page that is added meanwhile gets a
  // heartbeat immediately. REQUIRES: the calling thread runs until the process terminates.
  void SendHeartbeatAndSleep() ABSL_LOCKS_EXCLUDED(mutex_);
  void ReportStateFormat(int32_t version) ABSL_LOCKS_EXCLUDED(mutex_);
  void ReportFlushOutcome(FlushOutcome outcome) ABSL_LOCKS_EXCLUDED(mutex_);

 private:
  absl::Mutex mutex_;
  std::vector<StatusPage> pages_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace kvkeep
