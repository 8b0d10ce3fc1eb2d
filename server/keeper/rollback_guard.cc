#include "server/keeper/rollback_guard.h"

#include <poll.h>
#include <unistd.h>

#include <atomic>
#include <csignal>
#include <ctime>
#include <string_view>

#include "server/keeper/server_process.h"

namespace kvkeep {
namespace {

// The CLOCK_MONOTONIC second in which the guard expires, or 0 if it has never been armed.
std::atomic<time_t> rollback_guard_end = 0;

time_t GetMonotonicSeconds() {
  timespec now = {};
  clock_gettime(CLOCK_MONOTONIC, &now);
  return now.tv_sec;
}

void HandleFatalSignal(int signal_number) {
  if (GetMonotonicSeconds() <= rollback_guard_end) {
    constexpr std::string_view kMessage = "kvkeepd: a fatal signal just after an upgrade\n";
    // A blocking write to a full pipe would prevent the exit.
    if (pollfd log = {STDERR_FILENO, POLLOUT}; poll(&log, 1, 0) > 0) {
      [[maybe_unused]] const ssize_t ignored =
          write(STDERR_FILENO, kMessage.data(), kMessage.size());
    }
    signal_number = SIGKILL;
  }
  raise(signal_number);  // SA_RESETHAND has restored the default action.
}

}  // namespace

void ArmRollbackGuard() {
  rollback_guard_end = GetMonotonicSeconds() + 5;
  struct sigaction action = {};
  action.sa_handler = HandleFatalSignal;
  action.sa_flags = SA_RESETHAND;
  for (const int signal_number : {SIGABRT, SIGALRM, SIGBUS, SIGFPE, SIGILL, SIGQUIT, SIGSEGV,
                                  SIGSYS, SIGTRAP, SIGUSR2, SIGXCPU}) {
    sigaction(signal_number, &action, nullptr);
  }
}

void ExitAfterFailedStart() {
  if (rollback_guard_end != 0) raise(SIGKILL);
  _exit(kCannotStart);
}

}  // namespace kvkeep
