// The `replay` command, which runs in the calling process and needs no daemon.
#pragma once

#include "absl/status/status.h"

namespace CLI {
class App;
}  // namespace CLI

namespace kvkeep {

// Adds the `replay` subcommand and its flags to `app`. If the command line selects `replay`,
// parsing runs the replay, prints the report to standard output and stores the status in `result`,
// which must remain valid during parsing.
void AddReplayCommand(CLI::App& app, absl::Status& result);

}  // namespace kvkeep
