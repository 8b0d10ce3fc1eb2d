// A seeded random scenario for one pool, from its creation to its deletion. Two clients send
// requests, and their workers complete steps, fail, stall and detach. Each action depends only on
// the seed and on the earlier responses, so two runs with equal responses have equal transcripts.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "tests/simulation/simulated_daemon.h"

namespace kvkeep {

struct Transcript {
  // Every response, every plan that a worker consumed, and the pool's statistics after each action.
  std::vector<std::string> lines;
  // The sequence write or daemon launch that a crash aborted, numbered from 1, or 0 for none.
  int aborted_operation = 0;
};

// Runs the scenario, and retries each call during which the server crashes. The write or launch
// with the number `aborted_operation` fails as it would in a crash. Fails the test if a published
// plan ever changes or is retracted.
Transcript RunScenario(SimulatedDaemon& daemon, uint32_t seed, int aborted_operation = 0);

}  // namespace kvkeep
