#include "server/keeper/watchdog.h"

#include <pthread.h>
#include <unistd.h>

#include <csignal>

#include "kernels/base/thread.h"
#include "server/base/log.h"

namespace kvkeep {

Watchdog::Scope::Scope(Watchdog& watchdog, std::string description) : watchdog_(watchdog) {
  const absl::MutexLock lock(&watchdog.mutex_);
  operation_ = watchdog.operations_.insert(watchdog.operations_.end(), {std::move(description)});
}

Watchdog::Scope::~Scope() {
  const absl::MutexLock lock(&watchdog_.mutex_);
  watchdog_.operations_.erase(operation_);
}

absl::Status Watchdog::StartMonitoring(StatusReporter& reporter) {
  const auto run = [this, &reporter] {
    pthread_setname_np(pthread_self(), "watchdog");
    while (true) {
      reporter.SendHeartbeatAndSleep();
      CheckOperations();
    }
  };
  KVKEEP_ASSIGN_OR_RETURN(std::thread thread, StartThread(run));
  thread.detach();
  return absl::OkStatus();
}

void Watchdog::CheckOperations() {
  const absl::MutexLock lock(&mutex_);
  for (Operation& operation : operations_) {
    if (++operation.tick_count < kHangTimeoutTicks) continue;
    LogWarning("server %d is hung: %s has not finished in %d s; killing it", getpid(),
               operation.description, kHangTimeoutTicks);
    FlushLog();
    kill(getpid(), SIGKILL);
  }
}

}  // namespace kvkeep
