// Numbered test prefixes of two pages. Each prefix has its own scope, and every byte of its pages
// equals its number.
#pragma once

#include <string>

#include "tests/simulation/simulated_daemon.h"

namespace kvkeep {

constexpr ClientId kClient{1};

// Sends a request with `orders` and returns the response, both in protobuf text format.
std::string SendTextRequest(SimulatedDaemon& daemon, uint64_t request_number,
                            const std::string& orders);
// Returns the `prompt` field of a prefix in protobuf text format.
std::string FormatPrompt(int prefix_number);

// Caches a prefix, and syncs it to every tier. Retries after a crash.
void StorePrefix(SimulatedDaemon& daemon, int prefix_number);
// Loads a prefix, verifies its bytes, and returns the number of pages found. Retries after a crash.
int LoadPrefix(SimulatedDaemon& daemon, int prefix_number);

}  // namespace kvkeep
