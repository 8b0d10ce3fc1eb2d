#include "server/keeper/server_process.h"

#include <fcntl.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <cstdlib>
#include <filesystem>
#include <fstream>

#include "absl/strings/numbers.h"
#include "absl/strings/str_split.h"
#include "absl/time/clock.h"
#include "server/base/log.h"
#include "server/keeper/state_format.h"

namespace kvkeep {
namespace {

// The number of consecutive failures, each within kMinHealthyUptime, after which restarts are
// delayed.
constexpr int kMaxImmediateRestarts = 4;
constexpr absl::Duration kMinHealthyUptime = absl::Seconds(5);
constexpr int kLoaderFailureExitCode = 127;  // Returned by ld.so.

// Symbolic links in `program_argument` are not resolved, because an upgrade may retarget them.
std::string GetInstalledPath(const std::string& program_argument) {
  std::error_code ignored;
  return program_argument.contains('/') ? std::filesystem::absolute(program_argument, ignored)
                                        : std::filesystem::read_symlink("/proc/self/exe", ignored);
}

// Returns a path to `binary` for execv. fexecve is avoided because tools such as compute-sanitizer
// do not intercept it.
std::string GetExecutablePath(const Fd& binary) {
  return "/proc/self/fd/" + std::to_string(binary.get());
}

void PassDescriptorToServer(const char* variable, const Fd& fd) {
  if (fd.valid() && fcntl(fd.get(), F_SETFD, 0) == 0) {
    setenv(variable, std::to_string(fd.get()).c_str(), /*replace=*/1);
  }
}

// Returns the wait status of a process that has terminated but cannot be reaped yet, or 0.
int ReadPendingWaitStatus(pid_t pid) {
  constexpr size_t kExitCodeIndex = 49;  // Field 52 of proc_pid_stat(5), counted from field 3.
  std::string line;
  std::getline(std::ifstream(absl::StrFormat("/proc/%d/stat", pid)), line);
  const std::vector<std::string> fields =
      absl::StrSplit(line.substr(line.rfind(')') + 1), ' ', absl::SkipEmpty());
  int status = 0;
  if (fields.size() <= kExitCodeIndex || fields[0] != "Z") return 0;
  return absl::SimpleAtoi(fields[kExitCodeIndex], &status) ? status : 0;
}

ServerProcess::ExitStatus ToExitStatus(int wait_status) {
  if (WIFEXITED(wait_status)) return {.code = WEXITSTATUS(wait_status)};
  return {.signal = WTERMSIG(wait_status)};
}

}  // namespace

Fd TakeInheritedDescriptor(const char* variable) {
  const char* const text = std::getenv(variable);
  int fd = -1;
  const bool is_inherited =
      text != nullptr && absl::SimpleAtoi(text, &fd) && fcntl(fd, F_SETFD, FD_CLOEXEC) == 0;
  unsetenv(variable);
  return is_inherited ? Fd(fd) : Fd();
}

ServerProcess::ServerProcess(std::vector<std::string> arguments)
    : arguments_(std::move(arguments)),
      installed_path_(GetInstalledPath(arguments_[0])),
      binary_(open("/proc/self/exe", O_PATH | O_CLOEXEC)) {
  arguments_.insert(arguments_.end(), {kSupervisedFlag, installed_path_});
}

FlushOutcome ServerProcess::GetFlushOutcome() const {
  return status_page_ ? (*status_page_)->flush_outcome.load() : FlushOutcome::kPending;
}

bool ServerProcess::StartProcess(const Fd& keeper_socket_file, bool flush_only) {
  std::vector<char*> argv;
  argv.reserve(arguments_.size() + 3);
  for (std::string& argument : arguments_) argv.push_back(argument.data());
  if (has_crashed_) argv.push_back(const_cast<char*>(kAfterCrashFlag));
  if (flush_only) argv.push_back(const_cast<char*>(kFlushOnlyFlag));
  argv.push_back(nullptr);

  status_page_.reset();
  absl::StatusOr<StatusPage> page = StatusPage::Create();
  const pid_t supervisor = getpid();
  const pid_t pid = page.ok() ? fork() : -1;
  if (pid < 0) {
    LogWarning("cannot start a server: %s",
               (page.ok() ? MakeErrnoError("fork") : page.status()).message());
    return false;
  }
  if (pid == 0) {
    prctl(PR_SET_PDEATHSIG, SIGTERM);
    PassDescriptorToServer(kStatusPageVariable, page->fd());
    PassDescriptorToServer(kKeeperSocketVariable, keeper_socket_file);
    if (getppid() == supervisor) execv(GetExecutablePath(binary_).c_str(), argv.data());
    _exit(kCannotStart);
  }
  pid_ = pid;
  status_page_ = *std::move(page);
  missed_heartbeat_count_ = 0;
  start_time_ = absl::Now();
  return true;
}

void ServerProcess::SendSignal(int signal_number) const {
  if (is_running()) kill(pid_, signal_number);
}

void ServerProcess::CheckHeartbeat() {
  if (!is_running()) return;
  missed_heartbeat_count_ = status_page_->CountMissedHeartbeats();
  if (missed_heartbeat_count_ != kHangTimeoutTicks) return;
  SendSignal(SIGKILL);
  LogWarning("server %d is stopped or hung: no heartbeat for %d s; killing it", pid_,
             kHangTimeoutTicks);
}

std::optional<ServerProcess::ExitStatus> ServerProcess::ReapServer() {
  std::erase_if(abandoned_pids_, [](pid_t pid) { return waitpid(pid, nullptr, WNOHANG) != 0; });
  int status = 0;
  if (!is_running() || waitpid(pid_, &status, WNOHANG) != pid_) return std::nullopt;
  last_pid_ = std::exchange(pid_, 0);
  missed_heartbeat_count_ = 0;
  return ToExitStatus(status);
}

std::optional<ServerProcess::ExitStatus> ServerProcess::MaybeAbandonServer() {
  if (!is_running() || !status_page_->CheckServerReplaceable()) return std::nullopt;
  LogWarning(
      "server %d has terminated, but its process has not exited in %d s; continuing without it",
      pid_, kExitTimeoutTicks);
  const int status = ReadPendingWaitStatus(pid_);
  last_pid_ = abandoned_pids_.emplace_back(std::exchange(pid_, 0));
  missed_heartbeat_count_ = 0;
  return status != 0 ? ToExitStatus(status) : ExitStatus{.signal = SIGKILL};
}

bool ServerProcess::PrepareRestart(const ExitStatus& exit) {
  const int code = exit.code;
  Fd previous = std::move(previous_binary_);
  const bool has_failed =
      exit.signal != SIGKILL && code != kUpgradeRequested && code != kStoppedBySignal;
  if (code != kLoaderFailureExitCode) has_crashed_ = has_failed && code != kCannotStart;
  failure_count_ =
      has_failed && absl::Now() - start_time_ < kMinHealthyUptime ? failure_count_ + 1 : 0;
  if (code == kUpgradeRequested) {
    previous_binary_ = SwitchToInstalledBinary();
  } else if (previous.valid() && (code == kCannotStart || failure_count_ > 0) &&
             CanReadState(previous)) {
    LogWarning("the installed binary did not start; rolling back to the previous binary");
    binary_ = std::move(previous);
  } else if (code == kLoaderFailureExitCode) {
    LogWarning("the server's libraries are missing; starting the installed binary");
    SwitchToInstalledBinary();
  } else if (code != kStoppedBySignal) {
    LogWarning("server %d ended with %s %d; starting another", last_pid_,
               code < 0 ? "signal" : "exit code", code < 0 ? exit.signal : code);
  }
  return failure_count_ > kMaxImmediateRestarts;
}

bool ServerProcess::CanReadState(const Fd& binary) const {
  const int raised_format = (*status_page_)->state_format;
  return raised_format == 0 ||
         CheckBinarySupportsFormat(GetExecutablePath(binary), raised_format).ok();
}

Fd ServerProcess::SwitchToInstalledBinary() {
  Fd installed(open(installed_path_.c_str(), O_PATH | O_CLOEXEC));
  return installed.valid() ? std::exchange(binary_, std::move(installed)) : Fd();
}

}  // namespace kvkeep
