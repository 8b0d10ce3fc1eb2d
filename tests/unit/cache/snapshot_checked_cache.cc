#include "tests/unit/cache/snapshot_checked_cache.h"

namespace kvkeep {
namespace {

std::vector<std::vector<int32_t>> GetPlanArrays(const Plan& plan) {
  std::vector<std::vector<int32_t>> arrays = {
      plan.tables,    plan.query_lengths, plan.lengths,     plan.positions,
      plan.rope_rows, plan.rope_offsets,  plan.tree_sizes,  plan.tree_parents,
      plan.copies,    plan.moves,         plan.move_starts, plan.zeroes};
  for (const GroupPlan& group : plan.groups) {
    arrays.insert(arrays.end(), {group.slots, group.kv_lengths, group.sink_rows, group.window_rows,
                                 group.dropped_tokens, group.table_edits});
  }
  return arrays;
}

}  // namespace

std::vector<std::pair<StepId, absl::Status>> SnapshotCheckedCache::ToComparableValue(
    const std::vector<Cache::StepFailure>& failures) {
  std::vector<std::pair<StepId, absl::Status>> pairs;
  pairs.reserve(failures.size());
  for (const Cache::StepFailure& failure : failures) {
    pairs.emplace_back(failure.step, failure.cause);
  }
  return pairs;
}

absl::Status SnapshotCheckedCache::PlanStep(ClientId client, const StepRequest& request,
                                            Plan& plan) {
  KVKEEP_RETURN_IF_ERROR(cache_.PlanStep(client, request, plan));
  if (!reference_cache_) return absl::OkStatus();
  Plan reference_plan;
  EXPECT_OK(reference_cache_->PlanStep(client, request, reference_plan));
  EXPECT_EQ(std::tie(plan.step, plan.rope_mode, plan.sequences),
            std::tie(reference_plan.step, reference_plan.rope_mode, reference_plan.sequences));
  EXPECT_EQ(GetPlanArrays(plan), GetPlanArrays(reference_plan));
  return absl::OkStatus();
}

void SnapshotCheckedCache::ReloadFromSnapshot() {
  std::string bytes;
  cache_.SaveSnapshot(bytes);
  ASSERT_OK_AND_ASSIGN(cache_, Cache::LoadSnapshot(cache_.options(), bytes));
  if (!reference_cache_) return;
  std::string reference_bytes;
  reference_cache_->SaveSnapshot(reference_bytes);
  EXPECT_TRUE(bytes == reference_bytes)
      << "the snapshots of the reloaded cache and the reference cache differ";
}

}  // namespace kvkeep
