// Manages the supervisor's child: it starts one server at a time, kills it if it hangs, and selects
// the binary of its successor. Not thread-safe.
//
// After a crash, the same binary runs again regardless of what is installed, so that a journal is
// replayed by the code that wrote it. The installed binary runs only if an upgrade has removed the
// old binary's libraries.
#pragma once

#include <sys/types.h>

#include <optional>
#include <string>
#include <vector>

#include "absl/time/time.h"
#include "kernels/base/fd.h"
#include "server/keeper/status_page.h"

namespace kvkeep {

// The exit codes with which a server instructs its supervisor. Any other exit is a crash.
enum ServerExit : int {
  kKeeperStopped = 0,
  kCannotStart = 1,  // The server has printed the reason.
  kUpgradeRequested = 75,
  kStoppedBySignal = 76,
};

// The flags that are appended to a server's arguments. kSupervisedFlag takes the installed binary's
// path.
inline constexpr char kSupervisedFlag[] = "--supervised";
inline constexpr char kAfterCrashFlag[] = "--after-crash";
// Makes the server flush the disk tiers and exit without serving.
inline constexpr char kFlushOnlyFlag[] = "--flush-only";

// The environment variables that hold inherited descriptors: a StatusPage, and KeeperClient's
// `socket_file`.
inline constexpr char kStatusPageVariable[] = "KVKEEP_STATUS_FD";
inline constexpr char kKeeperSocketVariable[] = "KVKEEP_KEEPER_FD";

// Returns the descriptor that `variable` names in a server's environment, and unsets the variable.
// The result is invalid under a supervisor of release 0.2. REQUIRES: no other thread is running.
Fd TakeInheritedDescriptor(const char* variable);

class ServerProcess {
 public:
  struct ExitStatus {
    int code = -1;   // -1 if a signal terminated the server.
    int signal = 0;  // 0 if the server exited normally.
  };

  // `arguments` is the supervisor's own command line.
  explicit ServerProcess(std::vector<std::string> arguments);

  bool is_running() const { return pid_ != 0; }
  // Returns whether the process still exists kHangTimeoutTicks after SIGKILL, as in uninterruptible
  // I/O.
  bool is_unkillable() const { return missed_heartbeat_count_ >= 2 * kHangTimeoutTicks; }
  // Returns the outcome that the current or the last server reported.
  FlushOutcome GetFlushOutcome() const;

  // Starts a server. On failure, logs the error and returns false.
  bool StartProcess(const Fd& keeper_socket_file, bool flush_only);
  void SendSignal(int signal_number) const;
  // Kills a server that has missed kHangTimeoutTicks heartbeats. Must be called every kTickPeriod.
  void CheckHeartbeat();
  // Returns the server's exit status, or std::nullopt if it is still running. Also reaps abandoned
  // servers.
  std::optional<ExitStatus> ReapServer();
  // If the server has terminated but its process does not exit, stops waiting for it where that is
  // safe, and returns its exit status. Must be called every kTickPeriod.
  std::optional<ExitStatus> MaybeAbandonServer();
  // Selects the binary and the flags of the next server. Returns true if its start should be
  // delayed because of consecutive failures.
  bool PrepareRestart(const ExitStatus& exit);
  // Selects the installed binary for the next server. Returns the replaced binary, or an invalid
  // descriptor if no binary is installed.
  Fd SwitchToInstalledBinary();

 private:
  bool CanReadState(const Fd& binary) const;

  std::vector<std::string> arguments_;
  std::string installed_path_;
  Fd binary_;
  Fd previous_binary_;  // Kept for a rollback until the upgraded server exits.
  pid_t pid_ = 0;
  pid_t last_pid_ = 0;
  std::vector<pid_t> abandoned_pids_;
  std::optional<StatusPage> status_page_;
  int missed_heartbeat_count_ = 0;
  absl::Time start_time_;
  bool has_crashed_ = false;
  int failure_count_ = 0;
};

}  // namespace kvkeep
