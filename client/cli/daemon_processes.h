// Finds the keeper and server processes of a runtime directory, even if they are unresponsive.
#pragma once

#include <sys/types.h>

#include <optional>
#include <string>

#include "absl/status/status.h"

namespace kvkeep::cli {

class DaemonProcesses {
 public:
  explicit DaemonProcesses(std::string runtime_dir);

  // Returns an error that names the keeper if it is suspended, or does not respond within 3 s.
  absl::Status CheckKeeper() const;

  // Returns whether a server holds the lock file. A version 0.2 server holds no lock file.
  bool has_server() const { return server_pid_.has_value(); }
  bool IsServerStopped() const;
  // Returns a phrase such as "the server (pid 12)".
  std::string DescribeServer() const;

 private:
  std::string runtime_dir_;
  // A pid is 0 if the process is in a PID namespace that is not visible.
  std::optional<pid_t> keeper_pid_;
  std::optional<pid_t> server_pid_;
};

}  // namespace kvkeep::cli
