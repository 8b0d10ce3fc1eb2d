// A worker that executes plans on fake pages, using no information other than the plans.
#pragma once

#include <cstdint>
#include <map>
#include <random>
#include <utility>
#include <vector>

#include "absl/status/statusor.h"
#include "server/cache/base/plan.h"

namespace kvkeep {

class FakeWorker {
 public:
  // `rows` has one value for each slot of the pool.
  FakeWorker(const CacheOptions& options, std::vector<uint64_t>& rows)
      : options_(options), rows_(rows) {}

  // Must be called for every plan in order, including skipped plans, and before running the plan.
  absl::Status ApplyTableEdits(const Plan& plan);
  // Returns the written values, [groups, tokens], or the first error found in `plan` or in its
  // pages. Executes the whole plan even after an error.
  absl::StatusOr<std::vector<uint64_t>> RunPlan(const Plan& plan,
                                                const std::vector<uint64_t>& inputs);
  // Executes a random part of the prologue, and writes kPoison to random slots of the plan.
  void RunPlanWithFailure(const Plan& plan, std::mt19937_64& random);

 private:
  // Executes the copies, moves and zeroes of `plan`. If `random` is not null, skips a random
  // subset.
  void RunPrologue(const Plan& plan, std::mt19937_64* random);
  absl::Status ValidatePrologue(const Plan& plan) const;
  absl::Status ComputeSequenceRows(const Plan& plan, int32_t group, int32_t index,
                                   int32_t first_token, const std::vector<uint64_t>& inputs,
                                   std::vector<uint64_t>& written);

  const CacheOptions& options_;
  std::vector<uint64_t>& rows_;
  // The worker's page tables, keyed by the entry of Plan::tables and the layer group.
  std::map<std::pair<int32_t, int32_t>, std::vector<int32_t>> tables_;
};

}  // namespace kvkeep
