#include "server/keeper/supervisor.h"

#include <fcntl.h>
#include <poll.h>
#include <sys/timerfd.h>
#include <unistd.h>

#include <array>
#include <csignal>
#include <cstdlib>
#include <optional>

#include "kernels/base/quote.h"
#include "kernels/base/status_macros.h"
#include "proto/cpp/local_socket.h"
#include "server/base/log.h"
#include "server/keeper/keeper.h"
#include "server/keeper/server_process.h"
#include "server/keeper/signals.h"
#include "server/keeper/systemd_notify.h"

namespace kvkeep {
namespace {

// The maximum number of flush-only servers that a shutdown starts. The delay between attempts
// allows a server in another container to connect.
constexpr int kMaxFlushAttempts = 3;
constexpr int kFlushRetryTicks = 2;

class Supervisor {
 public:
  Supervisor(const SupervisorOptions& options, std::unique_ptr<Keeper> keeper)
      : options_(options), keeper_(std::move(keeper)), server_(options.arguments) {}

  absl::StatusOr<int> RunLoop(const Fd& signals, const Fd& ticks) {
    while (!result_) {
      is_stopping_ ? ContinueStop() : MaybeStartServer();
      if (!result_) HandleEvents(signals, ticks);
    }
    return *result_;
  }

 private:
  void HandleEvents(const Fd& signals, const Fd& ticks) {
    const Keeper::PollSet sockets =
        keeper_ ? keeper_->GetPollSet() : Keeper::PollSet{{{.fd = -1}, {.fd = -1}}};
    std::array<pollfd, 4> poll_fds = {
        {sockets[0], sockets[1], {signals.get(), POLLIN}, {ticks.get(), POLLIN}}};
    if (poll(poll_fds.data(), poll_fds.size(), -1) <= 0) return;
    if (keeper_) keeper_->HandlePollEvents({poll_fds[0], poll_fds[1]});
    if (poll_fds[2].revents != 0) HandleSignal(ReadSignal(signals));
    // Any number of timer expirations counts as one tick.
    if (uint64_t count = 0;
        poll_fds[3].revents != 0 && read(ticks.get(), &count, sizeof(count)) > 0) {
      if (start_delay_ticks_ > 0) --start_delay_ticks_;
      server_.CheckHeartbeat();
      if (keeper_) keeper_->HandleTick();
      if (const auto exit = server_.MaybeAbandonServer()) HandleServerExit(*exit);
    }
  }

  void HandleSignal(int signal_number) {
    if (signal_number == SIGHUP) {
      server_.SendSignal(SIGHUP);
    } else if (signal_number == SIGCHLD) {
      if (const auto exit = server_.ReapServer()) HandleServerExit(*exit);
    } else if (signal_number != 0 && !is_stopping_) {
      is_stopping_ = true;
      start_delay_ticks_ = 0;
      NotifySystemd("STOPPING=1");
      keeper_ ? keeper_->BeginStop() : server_.SendSignal(SIGTERM);
      server_.SendSignal(SIGCONT);
    }
  }

  void HandleServerExit(const ServerProcess::ExitStatus& exit) {
    const bool is_first_server = std::exchange(is_first_server_, false);
    if (is_stopping_) {
      if (flush_attempt_count_ > 0) start_delay_ticks_ = kFlushRetryTicks;
    } else if (exit.code == kKeeperStopped || (exit.code == kCannotStart && is_first_server)) {
      result_ = 1;
    } else {
      NotifySystemd("STATUS=Starting another server");
      start_delay_ticks_ = server_.PrepareRestart(exit) ? 1 : 0;
    }
  }

  void MaybeStartServer() {
    if (options_.starts_servers && !server_.is_running() && start_delay_ticks_ == 0) {
      StartServer(/*flush_only=*/false);
    }
  }

  void StartServer(bool flush_only) {
    if (keeper_) {
      keeper_->RepairRuntimeDir();
    } else if (!keeper_socket_file_.valid()) {
      const std::string path = options_.runtime_dir + "/" + kKeeperSocket;
      keeper_socket_file_ = Fd(open(path.c_str(), O_PATH | O_CLOEXEC));
    }
    const Fd& file = keeper_ ? keeper_->runtime_dir().keeper_socket_file() : keeper_socket_file_;
    if (!server_.StartProcess(file, flush_only)) start_delay_ticks_ = 1;
  }

  void ContinueStop() {
    if (!server_.is_unkillable() && (server_.is_running() || (keeper_ && keeper_->HasServer()))) {
      return;
    }
    const FlushOutcome outcome = keeper_ ? keeper_->GetFlushOutcome() : server_.GetFlushOutcome();
    if (outcome == FlushOutcome::kComplete) {
      result_ = 0;
    } else if (outcome == FlushOutcome::kFailed || flush_attempt_count_ == kMaxFlushAttempts ||
               server_.is_unkillable()) {
      result_ = absl::DataLossError(absl::StrFormat(
          "stopped without writing the whole disk backlog (flush-only servers started: %d)",
          flush_attempt_count_));
    } else if (start_delay_ticks_ == 0) {
      // The last attempt uses the installed binary, because the keeper's own binary may not support
      // the state format.
      if (++flush_attempt_count_ == kMaxFlushAttempts) server_.SwitchToInstalledBinary();
      LogInfo("starting a server to write the disk backlog");
      StartServer(/*flush_only=*/true);
    }
  }

  const SupervisorOptions& options_;
  const std::unique_ptr<Keeper> keeper_;  // Null for --role server.
  Fd keeper_socket_file_;                 // Valid only with --role server.
  ServerProcess server_;
  bool is_first_server_ = true;
  bool is_stopping_ = false;
  int start_delay_ticks_ = 0;
  int flush_attempt_count_ = 0;
  std::optional<absl::StatusOr<int>> result_;
};

absl::StatusOr<Fd> StartTickTimer() {
  const timespec period = absl::ToTimespec(kTickPeriod);
  const itimerspec schedule = {.it_interval = period, .it_value = period};
  Fd timer(timerfd_create(CLOCK_MONOTONIC, TFD_CLOEXEC | TFD_NONBLOCK));
  if (!timer.valid() || timerfd_settime(timer.get(), 0, &schedule, nullptr) != 0) {
    return MakeErrnoError("timerfd");
  }
  return timer;
}

}  // namespace

absl::StatusOr<int> RunSupervisor(const SupervisorOptions& options) {
  KVKEEP_ASSIGN_OR_RETURN(const Fd signals, WatchSignals({SIGINT, SIGTERM, SIGHUP, SIGCHLD}));
  KVKEEP_ASSIGN_OR_RETURN(const Fd ticks, StartTickTimer());
  // The path is passed in absolute form, because the working directory may be removed later.
  setenv("KVKEEP_RUNTIME_DIR", options.runtime_dir.c_str(), /*replace=*/1);
  std::unique_ptr<Keeper> keeper;
  if (options.runs_keeper) {
    KVKEEP_ASSIGN_OR_RETURN(keeper, Keeper::StartKeeper(options.runtime_dir));
  }
  if (!options.starts_servers) {
    LogInfo("keeping in %s", EscapePath(options.runtime_dir));
    NotifySystemd("READY=1\nSTATUS=Keeping");
  }
  return Supervisor(options, std::move(keeper)).RunLoop(signals, ticks);
}

}  // namespace kvkeep
