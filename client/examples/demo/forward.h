// A synthetic forward pass. It generates q, k and v in the engine's memory, has kvkeep rotate and
// store them, and verifies the rotated queries.
#pragma once

#include <vector>

#include "client/cpp/client.h"
#include "client/examples/demo/models.h"

namespace kvkeep::demo {

// Runs all layers of `step`. `tokens` are the step's tokens; their `layer` is ignored.
absl::Status RunForwardPass(const Model& model, const v1::PoolInfo& pool, client::Worker& worker,
                            const client::Step& step, std::vector<Token> tokens);

}  // namespace kvkeep::demo
