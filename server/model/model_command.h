// The `kvkeep model inspect` and `kvkeep model fit` commands, which do not need a daemon.
#pragma once

#include "absl/status/status.h"

namespace CLI {
class App;
}  // namespace CLI

namespace kvkeep {

// Registers `model`, its subcommands and their flags on `app`. During parsing, the selected
// subcommand prints its report to standard output and stores its status in `result`, which must
// outlive `app`. The caller prints errors.
void AddModelCommand(CLI::App& app, absl::Status& result);

}  // namespace kvkeep
