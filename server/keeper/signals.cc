#include "server/keeper/signals.h"

#include <sys/signalfd.h>
#include <unistd.h>

#include <csignal>

namespace kvkeep {

absl::StatusOr<Fd> WatchSignals(std::initializer_list<int> signal_numbers) {
  sigset_t signals;
  sigemptyset(&signals);
  for (const int signal_number : signal_numbers) sigaddset(&signals, signal_number);
  pthread_sigmask(SIG_SETMASK, &signals, nullptr);
  // An ignored signal is never delivered, and a shell starts background jobs with SIGINT ignored.
  for (const int signal_number : signal_numbers) {
    if (struct sigaction old_action = {};
        sigaction(signal_number, nullptr, &old_action) == 0 && old_action.sa_handler == SIG_IGN) {
      std::signal(signal_number, SIG_DFL);
    }
  }
  Fd fd(signalfd(-1, &signals, SFD_CLOEXEC));
  if (!fd.valid()) return MakeErrnoError("signalfd");
  return fd;
}

int ReadSignal(const Fd& signals) {
  signalfd_siginfo info = {};
  return read(signals.get(), &info, sizeof(info)) == sizeof(info) ? info.ssi_signo : 0;
}

}  // namespace kvkeep
