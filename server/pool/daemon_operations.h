// The bookkeeping for GPU work that the daemon itself does on a pool's pages: row reads, sequence
// writes and daemon launches. server/compute and server/peers do the work.
#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <utility>
#include <vector>

#include "absl/status/statusor.h"
#include "kvkeep/v1/compute.pb.h"
#include "server/pool/load_tracker.h"
#include "server/pool/page_ref_guard.h"
#include "server/pool/worker_manager.h"
#include "server/state/journaled_state.h"

namespace kvkeep {

// Each Begin method returns a move-only object that keeps the pages allocated until it is
// destroyed. The caller accesses the pages without `state_mutex`, and must destroy the object after
// its GPU work has completed, before the pool, and without `state_mutex` held. Thread-safe.
class DaemonOperations {
 public:
  struct RowRead {
    std::vector<int32_t> slots;  // The slot of each retained row in the range.
    PageRefGuard page_refs;
  };

  // A step of one sequence, whose rows the daemon writes. The destructor aborts an uncommitted
  // step.
  class SequenceWrite {
   public:
    SequenceWrite(SequenceWrite&& other) noexcept
        : operations_(std::exchange(other.operations_, nullptr)),
          client_(other.client_),
          plan_(std::move(other.plan_)) {}
    ~SequenceWrite();

    const v1::Plan& plan() const { return plan_; }
    // Commits the step with the token ids in `commit`, or aborts it on error. Call it at most once.
    absl::Status CommitRows(const v1::CommitOrder& commit = {});

   private:
    friend class DaemonOperations;
    SequenceWrite(DaemonOperations& operations, ClientId client, v1::Plan plan)
        : operations_(&operations), client_(client), plan_(std::move(plan)) {}

    DaemonOperations* operations_;  // Null once the write has ended.
    ClientId client_;
    v1::Plan plan_;
  };

  // One daemon launch within a worker's step. The destructor ends a launch that ran no kernel, and
  // leaves the step unaffected.
  class StepLaunch {
   public:
    StepLaunch(StepLaunch&& other) noexcept
        : operations_(std::exchange(other.operations_, nullptr)),
          target_(std::move(other.target_)),
          worker_(std::move(other.worker_)),
          plan_(std::move(other.plan_)),
          needs_page_operations_(other.needs_page_operations_) {}
    ~StepLaunch();

    const v1::WorkerInfo& worker() const { return worker_; }
    const v1::Plan& plan() const { return plan_; }
    // True if no earlier launch has run the plan's page copies and zeroing.
    bool needs_page_operations() const { return needs_page_operations_; }
    // Ends a launch that has run kernels. An error in `status` fails the step. Call it at most
    // once.
    void ReportResult(const absl::Status& status);

   private:
    friend class DaemonOperations;
    StepLaunch() = default;

    DaemonOperations* operations_ = nullptr;  // Null once the launch has ended.
    v1::StepTarget target_;
    v1::WorkerInfo worker_;
    v1::Plan plan_;
    bool needs_page_operations_ = false;
  };

  DaemonOperations(JournaledState& state, WorkerManager& workers, LoadTracker& load_tracker)
      : state_(state), workers_(workers), load_tracker_(load_tracker) {}

  // References the rows in `range`, after waiting for each unfinished step that writes them. If
  // `validate` is set, it is called in the same critical section, and its error rejects the read.
  absl::StatusOr<RowRead> BeginRead(ClientId client, const v1::Record::Read& range,
                                    const WaitOptions& wait_options,
                                    const std::function<absl::Status(const Cache&)>& validate = {})
      ABSL_LOCKS_EXCLUDED(state_.state_mutex());
  // Allocates pages for `token_count` more rows of a sequence.
  absl::StatusOr<SequenceWrite> BeginWrite(ClientId client, uint64_t sequence_id,
                                           int32_t token_count)
      ABSL_LOCKS_EXCLUDED(state_.state_mutex());
  // Returns nullopt if `target` is a numbered launch that has already run.
  absl::StatusOr<std::optional<StepLaunch>> BeginLaunch(ClientId client,
                                                        const v1::StepTarget& target)
      ABSL_LOCKS_EXCLUDED(state_.state_mutex());
  // See Cache::ReindexSequence.
  absl::Status ReindexSequence(ClientId client, uint64_t sequence_id)
      ABSL_LOCKS_EXCLUDED(state_.state_mutex());

  // Ends the operations that the previous server had in flight: reads end, writes are aborted, and
  // a step with a launch in flight fails. Call it once, before the pool serves requests.
  void AbortInFlightOperations() ABSL_LOCKS_EXCLUDED(state_.state_mutex());

 private:
  // Commits the write's step with `commit`. Aborts the step if `commit` is null or the commit
  // fails.
  absl::Status EndWrite(ClientId client, uint64_t step_id, const v1::CommitOrder* commit)
      ABSL_LOCKS_EXCLUDED(state_.state_mutex());
  // `kernel_status` is empty if the launch ran no kernel.
  void EndLaunch(const v1::StepTarget& target, const std::optional<absl::Status>& kernel_status)
      ABSL_LOCKS_EXCLUDED(state_.state_mutex());

  JournaledState& state_;
  WorkerManager& workers_;
  LoadTracker& load_tracker_;
};

}  // namespace kvkeep
