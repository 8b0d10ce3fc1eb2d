// Validates the configuration without applying it, for `kvkeepd --check` and before a restart.
#pragma once

#include "absl/status/status.h"
#include "server/config/settings.h"

namespace kvkeep {

// Loads the flags and the configuration file, and validates the declared pools' model configs and
// the credentials and certificates of the TCP listener and of the peers. It has no side effects.
absl::Status CheckConfiguration(const CommandLine& command_line);

}  // namespace kvkeep
