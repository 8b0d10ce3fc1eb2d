#include "server/cache/step/step_tracker.h"

#include <algorithm>

#include "kernels/base/status_macros.h"
#include "server/cache/step/commit_ids.h"

namespace kvkeep {

absl::Status StepTracker::CheckStepLimits(const ClientRecord* owner) const {
  if (owner != nullptr && owner->uncommitted_step_count >= kMaxUncommittedSteps) {
    return ResourceExhausted("this client has reached the limit of %d uncommitted steps",
                             kMaxUncommittedSteps);
  }
  if (steps_.size() >= kMaxPoolSteps) {
    return ResourceExhausted("the pool has reached the limit of %d steps in flight", kMaxPoolSteps);
  }
  return absl::OkStatus();
}

StepRecord& StepTracker::CreateStep(ClientId client, ClientRecord& owner) {
  const StepId id{++last_step_id_};
  ++owner.uncommitted_step_count;
  owner.first_step = std::min(owner.first_step, id);
  std::unique_ptr<StepRecord>& step = steps_[id];
  step = std::make_unique<StepRecord>(
      StepRecord{.id = id, .client = client, .members = std::exchange(recycled_members_, {})});
  return *step;
}

absl::Status StepTracker::CommitStep(ClientId client, const CommitRequest& request) {
  absl::Status commit_status;
  KVKEEP_ASSIGN_OR_RETURN(StepRecord* const step,
                          FindOpenStep(client, request.step, commit_status));
  ClientRecord& owner = *sequences_.FindClient(client);
  if (step == nullptr) {
    if (commit_status.ok()) owner.cancelled_steps.erase(request.step);
    return commit_status;
  }
  KVKEEP_RETURN_IF_ERROR(SplitCommitIds(request, *step, member_token_ids_));
  for (int32_t i = 0; i < step->batch_size; ++i) {
    const StepRecord::Member& member = step->members[i];
    if (!member.is_live) continue;
    const absl::Status status = member.sequence->ValidateCommit(member, member_token_ids_[i]);
    if (!status.ok()) return AddSequenceContext(member.id, status);
  }
  step->is_committed = true;
  --owner.uncommitted_step_count;
  for (int32_t i = 0; i < step->batch_size; ++i) {
    const StepRecord::Member& member = step->members[i];
    if (member.is_live) member.sequence->CommitRows(member, member_token_ids_[i]);
  }
  if (step->is_finished) FinalizeMembers(*step);
  EraseCompletedSteps();
  return absl::OkStatus();
}

absl::Status StepTracker::AbortStep(ClientId client, StepId id) {
  absl::Status commit_status;
  KVKEEP_ASSIGN_OR_RETURN(StepRecord* const step, FindOpenStep(client, id, commit_status));
  if (step == nullptr) return absl::OkStatus();
  CancelStepAndDependents(*step, Aborted("step %d was aborted", std::to_underlying(id)),
                          /*failure=*/nullptr);
  return absl::OkStatus();
}

void StepTracker::FailStep(StepId id, const absl::Status& cause) {
  StepRecord* step = FindStep(id);
  if (step == nullptr || step->is_cancelled) return;
  CancelStepAndDependents(
      *step, Aborted("step %d failed: %s", std::to_underlying(id), cause.message()), &cause);
}

bool StepTracker::ExcludeFromIndex(StepId id) {
  const StepRecord* step = FindStep(id);
  if (step == nullptr) return true;
  bool has_indexed_prefix = false;
  for (const StepRecord::Member& member : step->members) {
    if (!member.is_live) continue;
    has_indexed_prefix |= member.sequence->HasIndexedPrefix();
    member.sequence->DisableIndexing();
  }
  return !has_indexed_prefix;
}

void StepTracker::FinishStep(StepId id) {
  StepRecord* step = FindStep(id);
  if (step == nullptr) return;
  step->is_finished = true;
  if (step->is_cancelled) std::erase(cancelled_steps_, id);
  FinalizeMembers(*step);
  EraseCompletedSteps();
}

std::vector<StepId> StepTracker::ListUnfinishedSteps() const {
  std::vector<StepId> ids;
  for (const auto& [id, step] : steps_) {
    if (!step->is_finished) ids.push_back(id);
  }
  std::ranges::sort(ids);
  return ids;
}

void StepTracker::HandleSequenceChange(Sequence& sequence) {
  CancelAbandonedSteps(sequence);
  FinalizeSequence(sequence);
  EraseCompletedSteps();
}

StepRecord* StepTracker::FindStep(StepId id) const {
  const auto entry = steps_.find(id);
  return entry == steps_.end() ? nullptr : entry->second.get();
}

ClientRecord* StepTracker::FindOwner(const StepRecord& step) const {
  ClientRecord* client = sequences_.FindClient(step.client);
  return client != nullptr && step.id >= client->first_step ? client : nullptr;
}

absl::StatusOr<StepRecord*> StepTracker::FindOpenStep(ClientId client, StepId id,
                                                      absl::Status& commit_status) {
  StepRecord* step = FindStep(id);
  if (step != nullptr && step->client == client && step->is_open()) return step;
  const ClientRecord* owner = sequences_.FindClient(client);
  if (owner == nullptr || id < owner->first_step || id > StepId{last_step_id_} ||
      (step != nullptr && step->client != client)) {
    return NotFound("this client has no step %d", std::to_underlying(id));
  }
  const auto cancelled_step = owner->cancelled_steps.find(id);
  if (cancelled_step == owner->cancelled_steps.end()) {
    return FailedPrecondition(
        "step %d is committed already, or is not a recent step of this client",
        std::to_underlying(id));
  }
  commit_status = cancelled_step->second;
  return nullptr;
}

void StepTracker::MarkCancelled(StepRecord& step, const absl::Status& commit_status) {
  if (ClientRecord* owner = FindOwner(step)) {
    owner->uncommitted_step_count -= step.is_open();
    if (owner->cancelled_steps.size() >= kMaxRetainedCancelledSteps) {
      owner->cancelled_steps.erase(owner->cancelled_steps.begin());
    }
    owner->cancelled_steps.emplace(step.id, commit_status);
  }
  step.is_cancelled = true;
  if (!step.is_finished) cancelled_steps_.push_back(step.id);
  steps_to_finalize_.push_back(&step);
}

void StepTracker::CancelAbandonedSteps(const Sequence& sequence) {
  for (const PendingStep& pending : sequence.pending_steps()) {
    StepRecord& step = *pending.step;
    if (step.is_open() && step.live_member_count <= 0) MarkCancelled(step, absl::OkStatus());
  }
}

void StepTracker::CancelStepAndDependents(StepRecord& first_step, const absl::Status& commit_status,
                                          const absl::Status* failure) {
  // A breadth-first search: a step depends on each earlier step with which it shares a live member.
  std::vector<StepRecord*> steps = {&first_step};
  MarkCancelled(first_step, commit_status);
  for (size_t i = 0; i < steps.size(); ++i) {
    const StepRecord& step = *steps[i];
    for (const StepRecord::Member& member : step.members) {
      if (!member.is_live) continue;
      for (const PendingStep& pending : member.sequence->pending_steps()) {
        if (pending.step->id <= step.id || !pending.is_live() || pending.step->is_cancelled) {
          continue;
        }
        MarkCancelled(*pending.step, commit_status);
        steps.push_back(pending.step);
      }
    }
  }
  std::ranges::sort(steps, {}, &StepRecord::id);
  for (StepRecord* step : steps) {
    for (const StepRecord::Member& member : step->members) {
      if (!member.is_live) continue;
      member.sequence->RollBackStep(*step, /*is_failure=*/failure != nullptr);
      CancelAbandonedSteps(*member.sequence);
    }
    ClientRecord* owner = FindOwner(*step);
    if (failure == nullptr || owner == nullptr) continue;
    if (owner->failures.size() >= kMaxRetainedCancelledSteps) owner->failures.pop_front();
    owner->failures.emplace_back(step->id, *failure);
  }
  EraseCompletedSteps();
}

// Inlining the whole call tree saves several calls for each member.
[[gnu::flatten]] void StepTracker::FinalizeMembers(const StepRecord& step) {
  for (const StepRecord::Member& member : step.members) {
    if (member.sequence != nullptr) FinalizeSequence(*member.sequence);
  }
}

void StepTracker::FinalizeSequence(Sequence& sequence) {
  sequence.FinalizeCompletedSteps();
  if (sequence.is_destroyable()) sequences_.DestroySequence(sequence);
}

void StepTracker::EraseCompletedSteps() {
  for (const StepRecord* step : steps_to_finalize_) FinalizeMembers(*step);
  steps_to_finalize_.clear();
  for (StepRecord* step : context_.unreferenced_steps) {
    recycled_members_ = std::move(step->members);
    steps_.erase(auto(step->id));  // The key must be a copy, because erasing destroys `step`.
  }
  context_.unreferenced_steps.clear();
}

absl::Status StepTracker::CheckInvariants() const {
  absl::flat_hash_map<ClientId, int32_t, SaltedHash> open_step_counts;
  for (const auto& [id, step] : steps_) {
    int32_t attached_count = 0;
    int32_t live_count = 0;
    int64_t token_count = 0;
    for (int32_t i = 0; i < std::ssize(step->members); ++i) {
      const StepRecord::Member& member = step->members[i];
      if ((member.is_live && member.sequence == nullptr) ||
          (member.token_count > 0) != (i < step->batch_size)) {
        return Internal(
            "member %d of step %d is live but detached, or has an invalid token count, %d", i,
            std::to_underlying(id), member.token_count);
      }
      attached_count += member.sequence != nullptr;
      live_count += member.is_live;
      token_count += member.token_count;
    }
    if (attached_count == 0 || attached_count != step->attached_member_count ||
        token_count != step->token_count ||
        (step->is_open() && (live_count == 0 || live_count != step->live_member_count ||
                             FindOwner(*step) == nullptr))) {
      return Internal("step %d has %d attached and %d live members, but its counters are %d and %d",
                      std::to_underlying(id), attached_count, live_count,
                      step->attached_member_count, step->live_member_count);
    }
    open_step_counts[step->client] += step->is_open();
  }
  for (const auto& [id, client] : sequences_.clients()) {
    if (client.uncommitted_step_count != open_step_counts[id]) {
      return Internal("client %d has %d open steps, but its counter is %d", std::to_underlying(id),
                      open_step_counts[id], client.uncommitted_step_count);
    }
  }
  return absl::OkStatus();
}

void StepTracker::SerializeState(Archive& archive) {
  int64_t last_step_id = created_step_count();
  archive.SerializeCounter(last_step_id);
  if (archive.is_loading()) last_step_id_ = last_step_id;
  archive.SerializeArray(cancelled_steps_);
  std::vector<StepId> ids = ListSortedKeys(steps_);
  archive.SerializeElements(ids, [&](StepId& id) {
    archive.SerializeRaw(id);
    if (!archive.CheckCondition(!steps_.contains(id) && id <= StepId{last_step_id_},
                                "step id %d is a duplicate or exceeds the last assigned id, %d",
                                std::to_underlying(id), last_step_id_)) {
      return;
    }
    if (archive.is_loading()) steps_[id] = std::make_unique<StepRecord>(StepRecord{.id = id});
    StepRecord& step = *FindStep(id);
    archive.SerializeRaw(step.client);
    archive.SerializeBools(step.is_committed, step.is_cancelled, step.is_finished);
    archive.SerializeElements(step.members, [&](StepRecord::Member& member) {
      archive.SerializeRaw(member.id);
      archive.SerializeInt(member.begin);
      archive.SerializeInt(member.token_count, 0, kMaxSequenceTokens - member.begin);
      archive.SerializeBools(member.is_live);
    });
    archive.SerializeInt(step.batch_size, 1, static_cast<int32_t>(step.members.size()));
    archive.SerializeInt(step.live_member_count, 0, step.batch_size);
    archive.SerializeInt(step.token_count, 1, INT32_MAX);
  });
  sequences_.SerializeState(archive, context_, [this](StepId id) { return FindStep(id); });
}

}  // namespace kvkeep
