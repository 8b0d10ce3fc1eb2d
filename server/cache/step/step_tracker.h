// Tracks the lifecycle of every step:
//   open --> committed
//   open or committed --> cancelled (a committed step only by a failure)
// Independently, a step in any state finishes when no worker accesses its pages any more.
#pragma once

#include <cstdint>
#include <memory>
#include <utility>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/status/statusor.h"
#include "server/cache/base/requests.h"
#include "server/cache/sequence/sequence_registry.h"

namespace kvkeep {

// Owns each StepRecord until no sequence is attached to it.
class StepTracker {
 public:
  StepTracker(SequenceContext& context, SequenceRegistry& sequences)
      : context_(context), sequences_(sequences) {}

  int64_t created_step_count() const { return static_cast<int64_t>(last_step_id_); }

  // Returns kResourceExhausted if `owner`, which may be null, or the pool is at its step limit.
  absl::Status CheckStepLimits(const ClientRecord* owner) const;
  // Creates an open step with no members. `owner` is the record of `client`.
  StepRecord& CreateStep(ClientId client, ClientRecord& owner);

  // The methods from CommitStep to ListUnfinishedSteps implement the Cache methods of the same
  // names.
  absl::Status CommitStep(ClientId client, const CommitRequest& request);
  absl::Status AbortStep(ClientId client, StepId id);
  void FailStep(StepId id, const absl::Status& cause);
  bool ExcludeFromIndex(StepId id);
  void FinishStep(StepId id);
  std::vector<StepId> TakeCancelledSteps() { return std::exchange(cancelled_steps_, {}); }
  std::vector<StepId> ListUnfinishedSteps() const;

  // Must be called after a change to `sequence` outside a step. Cancels the open steps that have no
  // live member left, finalizes the sequence, and destroys it if it is destroyable.
  void HandleSequenceChange(Sequence& sequence);

  absl::Status CheckInvariants() const;
  // Serializes the steps, and then the sequences.
  void SerializeState(Archive& archive);

 private:
  // Returns null if the step does not exist.
  StepRecord* FindStep(StepId id) const;
  // Returns null if the step's client has been removed.
  ClientRecord* FindOwner(const StepRecord& step) const;
  // Returns the client's open step `id`. For a recently cancelled step, returns null and sets
  // `commit_status` to the status that committing it returns.
  absl::StatusOr<StepRecord*> FindOpenStep(ClientId client, StepId id, absl::Status& commit_status);
  void MarkCancelled(StepRecord& step, const absl::Status& commit_status);
  // Cancels the open steps of `sequence` that have no live member.
  void CancelAbandonedSteps(const Sequence& sequence);
  // Cancels `first_step` and every step that depends on it, and rolls their sequences back.
  // `failure` is the cause, or null for an abort.
  void CancelStepAndDependents(StepRecord& first_step, const absl::Status& commit_status,
                               const absl::Status* failure);
  void FinalizeMembers(const StepRecord& step);
  void FinalizeSequence(Sequence& sequence);
  // Finalizes the members of newly cancelled steps, and erases the steps that have no attached
  // member. Every public method that can cancel a step or detach a member calls EraseCompletedSteps
  // last.
  void EraseCompletedSteps();

  SequenceContext& context_;
  SequenceRegistry& sequences_;
  uint64_t last_step_id_ = 0;
  absl::flat_hash_map<StepId, std::unique_ptr<StepRecord>, SaltedHash> steps_;
  std::vector<StepId> cancelled_steps_;  // Unfinished, and not yet returned by TakeCancelledSteps.
  std::vector<StepRecord*> steps_to_finalize_;
  // Scratch buffers, stored as members to avoid reallocation.
  std::vector<StepRecord::Member> recycled_members_;
  std::vector<absl::Span<const uint32_t>> member_token_ids_;
};

}  // namespace kvkeep
