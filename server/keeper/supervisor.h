// The process that users start. It runs the keeper, starts servers, or does both.
#pragma once

#include <string>
#include <vector>

#include "absl/status/statusor.h"

namespace kvkeep {

struct SupervisorOptions {
  std::string runtime_dir;
  bool runs_keeper = true;
  bool starts_servers = true;
  std::vector<std::string> arguments;  // The supervisor's command line.
};

// Runs until SIGINT or SIGTERM, and then until the disk tiers are flushed by the running server or
// by one started for that purpose. Forwards SIGHUP to the server. Returns the process's exit code,
// or an error if the flush failed.
absl::StatusOr<int> RunSupervisor(const SupervisorOptions& options);

}  // namespace kvkeep
