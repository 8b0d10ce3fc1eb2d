#include "client/cli/daemon_processes.h"

#include <fcntl.h>
#include <poll.h>

#include <fstream>

#include "kernels/base/status_macros.h"
#include "proto/cpp/local_socket.h"

namespace kvkeep::cli {
namespace {

constexpr int kKeeperResponseTimeoutSeconds = 3;

std::optional<pid_t> FindLockHolder(const std::string& path) {
  const Fd file(open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK));
  struct flock range = {.l_type = F_WRLCK, .l_whence = SEEK_SET};
  if (fcntl(file.get(), F_GETLK, &range) != 0 || range.l_type == F_UNLCK) return std::nullopt;
  return range.l_pid;
}

// Returns whether a signal or a debugger has suspended the process.
bool IsProcessStopped(std::optional<pid_t> pid) {
  std::string stat;
  std::getline(std::ifstream(absl::StrFormat("/proc/%d/stat", pid.value_or(0))), stat);
  const size_t name_end = stat.rfind(") ");
  return name_end != std::string::npos && (stat[name_end + 2] == 'T' || stat[name_end + 2] == 't');
}

std::string DescribeProcess(const char* role, std::optional<pid_t> pid) {
  return pid.value_or(0) > 0 ? absl::StrFormat("the %s (pid %d)", role, *pid)
                             : absl::StrFormat("the %s (in another container)", role);
}

}  // namespace

DaemonProcesses::DaemonProcesses(std::string runtime_dir)
    : runtime_dir_(std::move(runtime_dir)),
      keeper_pid_(FindLockHolder(runtime_dir_ + "/" + kKeeperLockFile)),
      server_pid_(FindLockHolder(runtime_dir_ + "/" + kServerLockFile)) {}

absl::Status DaemonProcesses::CheckKeeper() const {
  const std::string keeper = DescribeProcess("keeper", keeper_pid_);
  if (IsProcessStopped(keeper_pid_)) return FailedPrecondition("%s is stopped", keeper);
  const absl::StatusOr<Fd> connection = DialInstanceSocket(runtime_dir_);
  // Connecting fails if the keeper is in other namespaces, or is version 0.2, which has no instance
  // socket.
  if (!connection.ok()) return absl::OkStatus();
  pollfd poll_entry = {connection->get(), POLLIN};
  if (poll(&poll_entry, 1, kKeeperResponseTimeoutSeconds * 1000) != 0) return absl::OkStatus();
  return DeadlineExceeded("%s is hung: it has not responded in %d s", keeper,
                          kKeeperResponseTimeoutSeconds);
}

bool DaemonProcesses::IsServerStopped() const { return IsProcessStopped(server_pid_); }

std::string DaemonProcesses::DescribeServer() const {
  return DescribeProcess("server", server_pid_);
}

}  // namespace kvkeep::cli
