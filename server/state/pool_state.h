// The deterministic state machine of one pool: its cache, its workers and their steps, and its
// response cache. This is all of a pool's bookkeeping that must survive a server restart.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <utility>
#include <variant>
#include <vector>

#include "kvkeep/v1/stored.pb.h"
#include "server/cache/cache.h"
#include "server/state/page_compute_times.h"
#include "server/state/response_cache.h"
#include "server/state/scope_table.h"
#include "server/state/sequence_budget.h"
#include "server/state/worker_table.h"

namespace kvkeep {

struct PoolStateOptions {
  std::string pool_name;
  CacheOptions cache;
  int32_t shard_count = 1;
  // The memory limit of the host and of the process's cgroup, from which SequenceBudget is derived.
  int64_t host_memory_limit_bytes = INT64_MAX;
};

// The state changes only by applying records and does no I/O, so equal record sequences give equal
// states. A record that is rejected has changed nothing.
//
// Not thread-safe. The live instance belongs to JournaledState, and is guarded by its
// `state_mutex`. Journal compaction replays into a private instance.
class PoolState {
 public:
  // The number of times that a request has been begun, including the current attempt.
  enum class AttemptCount : int32_t {};
  // The client's steps that have failed since its previous request.
  using StepFailures = google::protobuf::RepeatedPtrField<v1::StepFailure>;
  // The result of a record. Its alternative depends on the record's kind.
  using RecordResult = std::variant<std::monostate,      // All kinds that are not listed here.
                                    AttemptCount,        // begin_request
                                    v1::Result,          // order, result
                                    StepFailures,        // end_request
                                    v1::Plan,            // begin_write
                                    Cache::RowRead,      // begin_read
                                    Cache::PageRefSet>;  // acquire_pages, set_capacity

  struct PlannedStep {
    v1::Result result;
    // `plan` points to a buffer that the next record may overwrite, which saves a copy in each
    // step.
    const v1::Plan* plan = nullptr;
  };

  // Whether a record is applied for the first time or replayed from the journal.
  enum class ApplyMode { kLive, kReplay };

  explicit PoolState(const PoolStateOptions& options);
  PoolState(const PoolState&) = delete;
  PoolState& operator=(const PoolState&) = delete;

  // Returns kDataLoss if `bytes` is not a consistent result of SaveSnapshot for these `options`.
  static absl::StatusOr<std::unique_ptr<PoolState>> LoadSnapshot(const PoolStateOptions& options,
                                                                 absl::string_view bytes);
  std::string SaveSnapshot() const;

  // Applies a new record. `prompt` is the result of HashPrompt for the record's operation.
  absl::StatusOr<RecordResult> ApplyRecord(const v1::Record& record,
                                           const std::optional<Prompt>& prompt = {});
  // Applies a record whose operation is a step: selects its workers, allocates its pages with
  // Cache::PlanStep, and adds it to the worker table.
  absl::StatusOr<PlannedStep> ApplyStep(const v1::Record& record,
                                        ApplyMode mode = ApplyMode::kLive);
  // Applies a record from the journal. It is exempt from the sequence memory budget.
  absl::Status ReplayRecord(const v1::Record& record);
  // A hash of the last record's result and of the page counts after it. The journal stores it, to
  // detect a replay that diverges.
  uint64_t result_digest() const { return result_digest_; }

  // Executes an operation for which IsReadOnly is true. It needs no record.
  absl::StatusOr<v1::Result> ExecuteQuery(ClientId client, const v1::Order& order,
                                          const std::optional<Prompt>& prompt);
  // Returns the ids of the steps that have been cancelled since the last call.
  std::vector<uint64_t> TakeCancelledSteps() { return std::exchange(cancelled_step_ids_, {}); }
  void AddObserver(PageObserver& observer) { cache_.AddObserver(observer); }

  const Cache& cache() const { return cache_; }
  const WorkerTable& worker_table() const { return worker_table_; }
  const std::vector<v1::StoredWorker>& workers() const { return worker_table_.workers(); }
  const ResponseCache& response_cache() const { return response_cache_; }
  // The ids of the reads that have begun and not ended.
  const std::set<uint64_t>& read_ids() const { return read_ids_; }

  // See ScopeTable::FindName and ScopeTable::GetDropTime.
  const std::string* FindScopeName(ScopeTag scope) const { return scopes_.FindName(scope); }
  absl::Time GetScopeDropTime(ScopeTag scope) const { return scopes_.GetDropTime(scope); }
  // Returns the time at which a step or write of this server allocated `page`, or
  // absl::InfinitePast() if none did.
  absl::Time GetPageComputeTime(PageId page) const { return compute_times_.GetTime(page); }

 private:
  PoolState(const PoolStateOptions& options, Cache cache);

  // BeginRecord and EndRecord enclose the handler of every record. EndRecord runs only on success.
  void BeginRecord(const v1::Record& record, ApplyMode mode);
  void EndRecord();
  absl::StatusOr<RecordResult> ApplyInMode(const v1::Record& record,
                                           const std::optional<Prompt>& prompt, ApplyMode mode);
  // Calls the handler for the kind of `record`, which is not a step.
  absl::StatusOr<RecordResult> DispatchRecord(const v1::Record& record,
                                              const std::optional<Prompt>& prompt);

  absl::StatusOr<RecordResult> ApplyOperation(const v1::Record& record,
                                              const std::optional<Prompt>& prompt);
  absl::StatusOr<RecordResult> ApplyEndRequest(const v1::Record& record);
  absl::Status ApplyRetireWorker(uint64_t worker_id);
  absl::Status ApplyAssignmentUpdate(v1::Record::KindCase kind,
                                     const v1::Record::AssignmentUpdate& update);
  absl::StatusOr<RecordResult> ApplyBeginWrite(const v1::Record& record);
  absl::StatusOr<RecordResult> ApplyBeginRead(const v1::Record& record);
  absl::Status ApplyIndexPages(const v1::Record::IndexPages& update);

  // Adds the step in `plan_` to the worker table and the digest, and converts it to `plan_proto_`.
  v1::StoredStep& RegisterStep(uint64_t client_id, const WorkerGroup& group);
  // Adds the read to `read_ids_` and its pages to the digest, or propagates the error of
  // `page_refs`.
  absl::StatusOr<RecordResult> RegisterPageRefs(absl::StatusOr<Cache::PageRefSet> page_refs);
  // Adds `result` to the digest and, if it is not null, to `open_response`.
  void RegisterResult(const v1::Result& result, v1::ScheduleResponse* open_response);
  void UpdateScopeTable(const v1::Record& record, const std::optional<Prompt>& prompt);
  void UpdateDigest(absl::Span<const int32_t> words);

  Cache cache_;
  WorkerTable worker_table_;
  ResponseCache response_cache_;
  std::set<uint64_t> read_ids_;
  ScopeTable scopes_;

  // The remaining members are not part of a snapshot.
  PageComputeTimes compute_times_;
  SequenceBudget sequence_budget_;
  uint64_t result_digest_ = 0;
  std::vector<uint64_t> cancelled_step_ids_;
  // The latest step's plan. `plan_` and `plan_proto_` are members to avoid reallocation in each
  // step.
  Plan plan_;
  v1::Plan plan_proto_;
};

}  // namespace kvkeep
