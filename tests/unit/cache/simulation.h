// A test harness that runs a Cache with fake workers, and compares it with a ReferenceModel.
#pragma once

#include <array>
#include <cstdint>
#include <deque>
#include <map>
#include <optional>
#include <random>
#include <string>
#include <vector>

#include "server/cache/cache.h"
#include "tests/unit/cache/fake_transfers.h"
#include "tests/unit/cache/fake_worker.h"
#include "tests/unit/cache/reference_model.h"
#include "tests/unit/cache/snapshot_checked_cache.h"

namespace kvkeep {

// Applies each operation to both the cache and the model, and adds a test failure if they differ in
// the operation's status, in any length or in the contents of a page. ToClientId describes the
// encoding of sequence ids.
class Simulation {
 public:
  static constexpr int32_t kWorkerGroupCount = 2;
  // How a commit supplies token ids; see CommitRequest.
  enum class CommitIds { kNone, kByRow, kBySequence };
  enum class StepFilter { kRecent, kOpen, kUnreported };
  enum class WorkerOutcome { kSucceed, kFail, kSkipIfCancelled };

  explicit Simulation(const CacheOptions& options, uint64_t seed = 1);

  const Cache& cache() const { return cache_.get(); }
  // Returns the cache for direct calls, which are not applied to the reference model.
  Cache& DetachCache() { return cache_.DetachReference(); }
  PageCounts GetPageCounts() const { return cache().GetStats().pages; }
  // The plan of the last step.
  const Plan& plan() const { return plan_; }
  const std::map<uint64_t, ReferenceSequence*>& sequences() const { return model_.sequences(); }
  size_t read_count() const { return open_reads_.size(); }
  // Returns the matching steps in increasing order.
  std::vector<StepId> ListSteps(StepFilter filter = StepFilter::kRecent) const;

  // The methods from AdmitSequence to AbortStep call the Cache methods of the same names. Each
  // `spec` must be valid.
  absl::StatusOr<SequenceState> AdmitSequence(uint64_t id, const PromptSpec& spec);
  absl::StatusOr<SequenceState> ForkSequence(uint64_t parent, uint64_t child,
                                             std::optional<int32_t> length);
  absl::StatusOr<SequenceState> TruncateSequence(uint64_t id, int32_t length);
  absl::StatusOr<SequenceState> PopTokens(uint64_t id, int32_t count);
  absl::StatusOr<SequenceState> AcceptTreePath(uint64_t id, int32_t leaf, bool with_ids = false);
  absl::StatusOr<SequenceState> SetWindow(uint64_t id, Window window);
  absl::Status ReleaseSequence(uint64_t id, bool preempt = false);
  void ReleaseClientSequences(ClientId client, bool drop_all_scopes);
  void RemoveClient(ClientId client);
  int64_t DropScope(const std::string& scope);
  int32_t PinPrefix(const PromptSpec& spec, int64_t expiry_seconds);
  int32_t SetPriority(const PromptSpec& spec, int32_t priority);
  void ExpirePins(int64_t now_seconds);
  // All entries of `batch` must belong to one client.
  absl::StatusOr<StepId> PlanStep(const std::vector<BatchEntry>& batch, int32_t worker_group = 0);
  absl::Status CommitStep(StepId id, CommitIds commit_ids = CommitIds::kByRow);
  absl::Status AbortStep(StepId id);

  // Checks the rows now, and again in ReleasePageRefs. Returns their count, or -1 if the read is
  // rejected or blocked.
  int32_t BeginRead(uint64_t id, int32_t group, int32_t begin, std::optional<int32_t> end);
  // Ends the most recent read.
  void ReleasePageRefs();
  // Reads and checks all rows of a sequence. Returns their count, as BeginRead does.
  int32_t CheckContents(uint64_t id, int32_t group = 0);

  // Runs the next queued plan of `worker_group`, if any. The cache is not notified until
  // ReportStep.
  void RunNextPlan(int32_t worker_group, WorkerOutcome outcome = WorkerOutcome::kSucceed);
  // Reports the outcome of a step that has run or is cancelled; ignores any other step. The worker
  // later skips a cancelled step that it has not run.
  void ReportStep(StepId id);
  // Plans, runs, reports and commits one successful step, and then checks every sequence's rows.
  absl::Status RunForwardPass(const std::vector<BatchEntry>& batch,
                              CommitIds commit_ids = CommitIds::kByRow);

  // BeginLoad, BeginResize and EndTransfer call the FakeTransfers methods of the same names.
  // BeginLoad returns 0 if the load is rejected.
  int32_t BeginLoad(const PromptSpec& spec);
  int32_t BeginResize(int32_t capacity);
  bool EndTransfer();

  // Ends all reads, transfers, sequences, steps and pins, and checks that no page stays referenced.
  void ReleaseAllResources();

 private:
  struct OpenRead {
    Cache::RowRead read;
    std::vector<uint64_t> expected_values;
  };
  struct ExpectedPin {
    std::string scope;
    Prompt prompt;
    int32_t token_count = 0;
    int64_t expiry_seconds = 0;
  };

  // Expects `status` to be OK exactly if `expected_ok`, and an error to leave the state unchanged.
  // Returns true if the cache and the model both accept the operation.
  bool CheckStatus(const absl::Status& status, std::optional<bool> expected_ok);
  // Compares the state of the cache with the model's. Occasionally reloads the cache first.
  void CheckState();
  void CheckHitLength(const PromptSpec& spec, int32_t hit_tokens, int32_t max_tokens) const;
  void CheckWrittenValues(const ReferenceStep& step,
                          const absl::StatusOr<std::vector<uint64_t>>& written_values);
  // Applies a truncation to the model, given the `status` that the cache returned for it.
  void TruncateModel(uint64_t id, int32_t length, const absl::Status& status);
  void DropModelScopes(const std::optional<std::string>& scope);
  // Returns an upper bound on the pages that a step for `batch` allocates.
  int64_t ComputeMaxStepPages(const std::vector<BatchEntry>& batch) const;
  std::vector<uint64_t> ReadSlots(const std::vector<int32_t>& slots) const;

  CacheOptions options_;
  SnapshotCheckedCache cache_;
  ReferenceModel model_{options_};
  std::mt19937_64 random_;
  std::vector<uint64_t> rows_;  // The fake pool memory: one value for each slot.
  std::vector<FakeWorker> workers_;
  std::array<std::deque<StepId>, kWorkerGroupCount> plan_queues_;
  FakeTransfers transfers_{cache_, rows_};
  Plan plan_;
  PageCounts last_page_counts_;
  std::vector<OpenRead> open_reads_;
  std::map<uint64_t, ExpectedPin> pins_;  // Keyed by the hash of the prompt's full pages.
  bool has_resized_ = false;
};

}  // namespace kvkeep
