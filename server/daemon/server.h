// The server process: it recovers its state from the keeper, serves until it is stopped or
// replaced, and checkpoints its pools before it exits.
#pragma once

#include "server/config/settings.h"

namespace kvkeep {

// Runs the server and exits the process with a ServerExit code. If `flush_only` is set or the
// keeper is stopping, it only writes the disk backlog and serves no client.
[[noreturn]] void RunServer(const CommandLine& command_line, bool flush_only);

}  // namespace kvkeep
