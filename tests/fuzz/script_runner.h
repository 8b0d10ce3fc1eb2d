// Simulates the clients, the workers and the keeper of one pool on the cpu device, in this process.
#pragma once

#include <string>
#include <vector>

#include "absl/status/status.h"
#include "tests/fuzz/inputs.pb.h"

namespace kvkeep::fuzz {

using RejectionList = std::vector<std::string>;

// Returns whether `status` is OK. Otherwise appends its message to `rejections`.
bool CheckStatusAccepted(const absl::Status& status, RejectionList& rejections);

void RunLaunch(const LaunchInput& input, RejectionList& rejections);

// Runs `script` and returns the first violated invariant. Unless the script corrupts the state,
// every restart must recover the pool, which checks the cache's invariants and each record's result
// digest, and all pages must be released once all clients and workers are removed.
absl::Status RunScript(const Script& script, bool allow_corruption, RejectionList& rejections);

}  // namespace kvkeep::fuzz
