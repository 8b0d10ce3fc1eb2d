// Helpers that create small pools and prompts for the cache's tests.
#pragma once

#include <cstdint>
#include <deque>
#include <numeric>
#include <vector>

#include "tests/support/status_testing.h"
#include "tests/unit/cache/simulation.h"

namespace kvkeep {

using Code = absl::StatusCode;

// Returns the options of a pool with `page_count` pages of 16 tokens.
inline CacheOptions MakeSmallPoolOptions(int32_t page_count,
                                         std::vector<GroupOptions> groups = {{}}) {
  return {.capacity_pages = page_count, .max_tokens = 4096, .groups = std::move(groups)};
}

// Returns a prompt of `count` consecutive token ids, starting at `first_id`.
inline PromptSpec MakePromptSpec(int32_t count, uint32_t first_id = 100,
                                 absl::string_view scope = "a") {
  static std::deque<std::vector<uint32_t>> token_storage;
  std::vector<uint32_t>& tokens = token_storage.emplace_back(count);
  std::ranges::iota(tokens, first_id);
  return {.scope = scope, .tokens = tokens};
}

// Admits the prompt as sequence `id`, and computes its uncached tokens.
inline void PrefillSequence(Simulation& sim, uint64_t id, const PromptSpec& spec) {
  ASSERT_OK_AND_ASSIGN(const SequenceState state, sim.AdmitSequence(id, spec));
  ASSERT_OK(sim.RunForwardPass({{id, static_cast<int32_t>(spec.tokens.size()) - state.length}}));
}

// Computes the prompt in a temporary sequence, which leaves its full pages cached.
inline void PopulateCache(Simulation& sim, const PromptSpec& spec) {
  PrefillSequence(sim, 99, spec);
  ASSERT_OK(sim.ReleaseSequence(99));
}

inline Prompt MakePrompt(Simulation& sim, const PromptSpec& spec) {
  return Prompt::Create(sim.cache().options(), spec).value();
}

inline int32_t CountCachedTokens(Simulation& sim, const PromptSpec& spec) {
  return sim.cache().MatchPrefix(MakePrompt(sim, spec));
}

inline SequenceState GetSequenceState(Simulation& sim, uint64_t id) {
  return sim.cache().GetSequenceState(ToClientId(id), ToSequenceId(id)).value();
}

// Runs the next plan of `worker_group`, which must be the plan of `step`, and reports its outcome.
inline void RunStep(Simulation& sim, StepId step,
                    Simulation::WorkerOutcome outcome = Simulation::WorkerOutcome::kSucceed,
                    int32_t worker_group = 0) {
  sim.RunNextPlan(worker_group, outcome);
  sim.ReportStep(step);
}

}  // namespace kvkeep
