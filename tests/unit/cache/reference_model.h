// A reference model of the cache's sequences and steps. It stores rows in plain lists and has no
// pages.
#pragma once

#include <cstdint>
#include <list>
#include <map>
#include <optional>
#include <random>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "server/cache/base/plan.h"
#include "tests/unit/cache/reference_sequence.h"

namespace kvkeep {

// Tests identify a sequence by one number that encodes its client and its SequenceId, so different
// clients use the same SequenceId values.
inline ClientId ToClientId(uint64_t id) { return ClientId{id / 100}; }
inline SequenceId ToSequenceId(uint64_t id) { return SequenceId{id % 100}; }

struct ReferenceStep {
  struct Member {
    int64_t serial_number = 0;  // See ReferenceSequence::serial_number.
    int32_t begin = 0;
  };

  ClientId client = {};
  int32_t worker_group = 0;
  std::vector<Member> members;
  Plan plan;
  std::vector<uint32_t> token_ids;
  std::vector<uint64_t> inputs;
  std::vector<uint64_t> expected_values;  // [groups, tokens]
  bool is_committed = false;
  // The status code that committing the step returns. Set only if the step is cancelled.
  std::optional<absl::StatusCode> cancel_code;
  bool is_client_removed = false;
  bool has_run = false;
  bool has_worker_failure = false;
  bool is_finished = false;
};

// Each Can method predicts whether the cache accepts an operation, and returns std::nullopt if the
// outcome depends on which pages the cache has dropped. The mutators require an accepted operation.
class ReferenceModel {
 public:
  explicit ReferenceModel(const CacheOptions& options) : options_(options) {}

  // The unreleased sequences.
  const std::map<uint64_t, ReferenceSequence*>& sequences() const { return active_sequences_; }
  const std::map<StepId, ReferenceStep>& steps() const { return steps_; }
  ReferenceStep& GetStep(StepId id) { return steps_.at(id); }
  // Returns null if there is no unreleased sequence with this `id`.
  ReferenceSequence* FindSequence(uint64_t id) const;
  // Returns null if the rows of `member` no longer depend on `step`.
  ReferenceSequence* FindDependentSequence(StepId step, const ReferenceStep::Member& member);
  // Returns the length, at most `max_tokens`, of the longest prefix of `spec` that was finalized.
  int32_t CountFinalizedTokens(const PromptSpec& spec, int32_t max_tokens) const;

  std::optional<bool> CanFork(uint64_t parent, uint64_t child, std::optional<int32_t> length) const;
  std::optional<bool> CanTruncate(uint64_t id, int32_t length) const;
  bool CanAcceptTreePath(uint64_t id, int32_t leaf) const;
  bool CanSetWindow(uint64_t id, Window window) const;
  bool CanPlanStep(const std::vector<BatchEntry>& batch, int32_t worker_group) const;

  void AdmitSequence(uint64_t id, const PromptSpec& spec, int32_t hit_tokens);
  void ForkSequence(uint64_t parent, uint64_t child, std::optional<int32_t> length);
  void TruncateSequence(uint64_t id, int32_t length);
  void SetWindow(uint64_t id, Window window);
  void ReleaseSequence(uint64_t id);
  void ReleaseClientSequences(ClientId client);
  // Records the removal of `client`, without releasing its sequences.
  void MarkClientRemoved(ClientId client);
  // Drops `scope`, or every scope.
  void DropScopes(const std::optional<std::string>& scope);

  // Appends random tokens to the sequences of `batch`, and asserts that `plan` has their expected
  // lengths and positions.
  void AddStep(const std::vector<BatchEntry>& batch, int32_t worker_group, const Plan& plan,
               std::mt19937_64& random);
  // `has_token_ids` has one entry for each member: whether the commit supplied its ids.
  void CommitStep(StepId id, const std::vector<bool>& has_token_ids);
  // Cancels `first_step` and all steps that depend on it.
  void CancelStep(StepId first_step, bool is_failure);
  void FinishStep(StepId id);
  // Records the prefixes that became final, cancels abandoned steps and erases old steps. Must be
  // called after each operation.
  void FinalizeCompletedSteps();

  // The Take methods return the expected results of the Cache methods of the same names.
  std::set<StepId> TakeCancelledSteps() { return std::exchange(cancelled_steps_, {}); }
  std::map<ClientId, std::vector<StepId>> TakeFailures();

 private:
  void ExtendSequence(const BatchEntry& entry, ReferenceStep& step, std::mt19937_64& random);
  void MarkCancelled(StepId id, absl::StatusCode code);

  const CacheOptions& options_;
  std::list<ReferenceSequence> all_sequences_;  // Includes released sequences with undo records.
  int64_t last_serial_number_ = 0;
  std::map<uint64_t, ReferenceSequence*> active_sequences_;
  std::map<StepId, ReferenceStep> steps_;
  StepId last_step_ = {};
  std::set<StepId> cancelled_steps_;
  std::map<ClientId, std::vector<StepId>> failures_;
  std::map<uint64_t, std::string> finalized_prefixes_;  // The scope of each prefix hash.
};

}  // namespace kvkeep
