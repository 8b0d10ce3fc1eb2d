// The roles that the demo's processes run.
#pragma once

#include <cstdint>
#include <string>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "client/cpp/client.h"
#include "client/examples/demo/models.h"

namespace kvkeep::demo {

inline constexpr int kDecodeSteps = 4;
// The demo runs two prefill steps, then kDecodeSteps decode steps both before and after the fork.
inline constexpr int kStepCount = 2 + 2 * kDecodeSteps;

// Prints the worker's id, then runs kStepCount steps and verifies their rotated queries.
absl::Status RunWorker(const std::string& runtime_dir, const Model& model, bool daemon_launches);

// Serves a few requests on `worker`, verifies the pool's contents, and prints a summary.
absl::Status RunScheduler(const client::Pool& pool, const Model& model, uint64_t worker,
                          const std::string& scope);

// The result of RunEngine.
struct Generation {
  int32_t prompt_tokens = 0;
  int32_t cached_tokens = 0;
  std::string text;
};
// Acts as both scheduler and worker, and generates tokens for a fixed prompt. Each token depends on
// all earlier keys and values. Calls `on_midpoint` after half the tokens, with a step in flight.
absl::StatusOr<Generation> RunEngine(const client::Pool& pool, const Model& model,
                                     absl::FunctionRef<absl::Status()> on_midpoint);

}  // namespace kvkeep::demo
