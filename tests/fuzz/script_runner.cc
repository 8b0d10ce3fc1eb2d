#include "tests/fuzz/script_runner.h"

#include <algorithm>
#include <cstdlib>
#include <set>

#include "absl/time/clock.h"
#include "proto/cpp/conversions.h"
#include "server/base/log.h"
#include "server/compute/launch.h"
#include "server/compute/row_io.h"
#include "server/pool/pool_factory.h"
#include "server/state/proto_conversions.h"
#include "tests/fuzz/corruption.h"
#include "tests/simulation/memory_store.h"

namespace kvkeep::fuzz {
namespace {

// The pool size limits keep each run fast; larger pools would cover no new code.
constexpr int64_t kMaxPoolBytes = 1 << 20;
constexpr int32_t kMaxPages = 512;
constexpr int64_t kBufferBytes = 16 << 10;
constexpr uint64_t kPoolId = 1;

DeviceExecutor& GetCpuExecutor() {
  static DeviceExecutor* const executor = DeviceExecutor::Create({}).value().release();
  return *executor;
}

// The buffer is on the heap, where AddressSanitizer detects an out-of-bounds access.
void AddInputBuffer(const LaunchInput& input, ClientMemory& memory) {
  DeviceResource buffer(std::calloc(kBufferBytes, 1), kBufferBytes, std::free);
  const int64_t words = std::min<int64_t>(input.words_size(), kBufferBytes / sizeof(int32_t));
  std::copy_n(input.words().begin(), words, buffer.as<int32_t>());
  memory.AddBuffer(1, std::move(buffer), {}).IgnoreError();
}

struct FakeWorker {
  uint64_t id = 0;
  DeviceResource header;
  uint32_t started_step_count = 0;
  bool is_running = false;
  bool is_removed = false;
};

class ScriptRunner {
 public:
  ScriptRunner(const Script& script, PoolSpec spec, bool allow_corruption,
               RejectionList& rejections)
      : spec_(std::move(spec)), allow_corruption_(allow_corruption), rejections_(rejections) {
    if (script.short_segments()) dependencies_.journal_segment_bytes = 256;
  }

  absl::Status RunActions(const Script& script) {
    // The input must not control a directory, a network address or the tiers' memory size.
    v1::PoolSpec tiers;
    if (!script.spec().host_size().empty()) tiers.set_host_size("16KiB");
    has_background_work_ = spec_.cache.initial_capacity_pages > 0 || !tiers.host_size().empty();
    auto pool = PoolFactory::CreatePool("fuzz", kPoolId, spec_, dependencies_, tiers);
    if (!CheckActionAccepted(pool.status())) return absl::OkStatus();
    pool_ = *std::move(pool);
    for (const Action& action : script.actions()) {
      KVKEEP_RETURN_IF_ERROR(RunAction(action));
      if (pool_ == nullptr) return absl::OkStatus();
    }
    KVKEEP_RETURN_IF_ERROR(RestartPool({}));
    return pool_ == nullptr ? absl::OkStatus() : CheckPagesReleased();
  }

 private:
  bool CheckActionAccepted(const absl::Status& status) {
    return CheckStatusAccepted(status, rejections_);
  }

  FakeWorker* FindWorker(uint64_t worker_index) {
    return worker_index < workers_.size() && !workers_[worker_index].is_removed
               ? &workers_[worker_index]
               : nullptr;
  }
  uint64_t GetWorkerId(uint64_t worker_index) {
    return worker_index < workers_.size() ? workers_[worker_index].id : worker_index;
  }

  void ResolveWorkerIds(v1::Record& record) {
    if (record.has_retire_worker()) record.set_retire_worker(GetWorkerId(record.retire_worker()));
    if (record.has_remove_worker()) record.set_remove_worker(GetWorkerId(record.remove_worker()));
    v1::Record::AssignmentUpdate* const part =
        record.has_complete_assignment() ? record.mutable_complete_assignment()
        : record.has_begin_launch()      ? record.mutable_begin_launch()
        : record.has_end_launch()        ? record.mutable_end_launch()
                                         : nullptr;
    if (part != nullptr) part->set_worker(GetWorkerId(part->worker()));
  }

  absl::Status RunAction(const Action& action) {
    if (action.has_schedule()) return SendScheduleRequest(action.schedule());
    if (action.has_restart())
      return RestartPool(allow_corruption_ ? action.restart() : Action::Corruption());
    if (action.has_attach()) CheckActionAccepted(AttachWorker(action.attach()));
    if (action.has_advance()) AdvanceWorker(action.advance());
    if (action.has_retire()) {
      FakeWorker* const worker = FindWorker(action.retire().worker());
      if (worker != nullptr && action.retire().is_detached()) {
        worker->header.as<PlanRing>()->is_detached = 1;
      }
      RetireWorker(worker, action.retire().process_exited());
    }
    if (action.has_launch()) CheckActionAccepted(LaunchKernels(action.launch()));
    if (action.has_write()) CheckActionAccepted(WriteSequence(action.write()));
    if (action.has_drop_client()) pool_->operations().DropClient(ClientId{action.drop_client()});
    if (action.has_resize())
      CheckActionAccepted(pool_->resizer().RequestResize("", action.resize()));
    if (action.has_read()) {
      const WaitOptions no_wait = {absl::ZeroDuration(), kNever};
      CheckActionAccepted(
          ReadRows(*pool_, action.read(), no_wait, [](const auto&) { return true; }));
    }
    return absl::OkStatus();
  }

  absl::Status SendScheduleRequest(v1::ScheduleRequest request) {
    clients_.insert(request.client());
    for (v1::Order& order : *request.mutable_orders()) {
      has_pins_ |= order.has_pin();
      // A commit that waits for completion would block on a step that a corrupt ring reports as
      // queued.
      if (order.has_commit() && (is_ring_corrupted_ || is_corrupted_))
        order.mutable_commit()->clear_settle();
      if (!order.has_step() && !order.has_bind_workers()) continue;
      for (uint64_t& worker : order.has_step() ? *order.mutable_step()->mutable_workers()
                                               : *order.mutable_bind_workers()->mutable_workers()) {
        worker = GetWorkerId(worker);
      }
    }
    v1::ScheduleResponse response;
    pool_->operations().ExecuteRequest(request, response);
    if (response.has_refusal()) CheckActionAccepted(ToStatus(response.refusal()));
    const bool parses = response.ParseFromString(response.SerializeAsString());
    return parses || is_corrupted_ ? absl::OkStatus()
                                   : Internal("the serialized ScheduleResponse does not parse");
  }

  absl::Status AttachWorker(const Action::Attach& attach) {
    KVKEEP_ASSIGN_OR_RETURN(auto link, PlanRingWriter::Create(pool_->info(), attach.worker()));
    FakeWorker worker = {link->info().id()};
    KVKEEP_ASSIGN_OR_RETURN(
        worker.header,
        GetCpuDevice().MapChunks({&link->ring_fd(), 1}, sizeof(PlanRing), sizeof(PlanRing)));
    v1::LocalResponse export_response;
    std::vector<Fd> chunks;
    KVKEEP_RETURN_IF_ERROR(
        pool_->memory().ExportShardMemory(link->info().shard(), export_response, chunks));
    worker.header.as<PlanRing>()->applied_mapping_version = export_response.versions().version();
    KVKEEP_RETURN_IF_ERROR(pool_->workers().AddWorker(ClientId{attach.client()}, std::move(link)));
    workers_.push_back(std::move(worker));
    return absl::OkStatus();
  }

  void AdvanceWorker(const Action::Advance& advance) {
    FakeWorker* const worker = FindWorker(advance.worker());
    if (worker == nullptr) return;
    PlanRing& ring = *worker->header.as<PlanRing>();
    ring.applied_mapping_version = ring.requested_mapping_version.load();
    const auto end_step = [&] {
      if (!std::exchange(worker->is_running, false)) return;
      ring.entry(worker->started_step_count - 1).state = advance.fail() ? kFailed : kFinished;
    };
    end_step();
    for (uint32_t remaining_count =
             std::min(ring.published_count - worker->started_step_count, PlanRing::kEntryCount);
         remaining_count > 0; --remaining_count) {
      end_step();
      int32_t pending = kPending;
      worker->is_running =
          ring.entry(worker->started_step_count).state.compare_exchange_strong(pending, kRunning);
      ring.consumed_count = ++worker->started_step_count;
    }
    if (!advance.leave_last_running()) end_step();
    if (advance.fence() != 0) ring.completed_fence = advance.fence();
    for (const Patch& patch : advance.ring_patches())
      ApplyPatch(patch, {worker->header.as<char>(), 512});
    is_ring_corrupted_ |= !advance.ring_patches().empty();
  }

  void RetireWorker(FakeWorker* worker, bool process_exited) {
    if (worker != nullptr)
      worker->is_removed = pool_->workers().RetireWorker(worker->id, process_exited);
  }

  absl::Status LaunchKernels(const LaunchInput& input) {
    ClientMemory memory;
    AddInputBuffer(input, memory);
    v1::LaunchRequest request = input.request();
    request.mutable_step()->set_worker(GetWorkerId(request.step().worker()));
    return LaunchInStep(request, memory, *pool_);
  }

  absl::Status WriteSequence(const Action::Write& write) {
    const v1::WriteHeader& header = write.header();
    const ClientId client{header.client()};
    KVKEEP_ASSIGN_OR_RETURN(
        DaemonOperations::SequenceWrite sequence_write,
        pool_->daemon_operations().BeginWrite(client, header.sequence(), header.tokens()));
    const v1::PoolInfo& info = pool_->info();
    const DType dtype = ParseDType(header.dtype()).value_or(spec_.geometry.dtype);
    const int64_t bytes =
        int64_t{header.tokens()} * info.kv_heads() * info.head_dim() * GetElementBytes(dtype);
    v1::Rows rows;
    int sent_layer_count = 0;
    const auto receive = [&] {
      const int64_t extra = sent_layer_count == 0 ? write.extra_bytes() : 0;
      rows.mutable_keys()->assign(std::clamp<int64_t>(bytes + extra, 0, kMaxPoolBytes), '<');
      if (!info.mla()) rows.set_values(rows.keys());
      return sent_layer_count++ < info.layers_size() ? &rows : nullptr;
    };
    v1::CommitOrder commit;
    *commit.mutable_ids() = header.ids();
    KVKEEP_RETURN_IF_ERROR(WriteRows(*pool_, sequence_write.plan(), header.dtype(), receive));
    return sequence_write.CommitRows(commit);
  }

  // Leaves `pool_` null if the corruption makes the pool unrecoverable.
  absl::Status RestartPool(Action::Corruption corruption) {
    for (v1::Record& record : *corruption.mutable_records()) ResolveWorkerIds(record);
    const std::string name = Pool::GetEntryName(kPoolId);
    const v1::PoolStats before = pool_->GetStatus().stats();
    pool_ = nullptr;
    is_corrupted_ |= corruption.ByteSizeLong() > 0;
    CheckActionAccepted(ForgeRecords(
        corruption, {&store_, name, {"fuzz", spec_.cache, spec_.shards}}, store_.CopyEntries()));
    StoreEntries entries = store_.CopyEntries();
    if (is_corrupted_) CorruptEntries(corruption, entries);
    auto pool = PoolFactory::RecoverPool(name, entries, dependencies_);
    if (!CheckActionAccepted(pool.status()))
      return is_corrupted_ ? absl::OkStatus() : pool.status();
    pool_ = *std::move(pool);
    if (is_corrupted_) {
      // RetireWorker requires a worker that the pool still has.
      const v1::PoolStatus status = pool_->GetStatus();
      for (FakeWorker& worker : workers_) {
        worker.is_removed =
            !std::ranges::contains(status.workers(), worker.id, &v1::WorkerInfo::id);
      }
      return absl::OkStatus();
    }
    const v1::PoolStats after = pool_->GetStatus().stats();
    // The statistics may differ if a pin expires, a corrupt ring is reread or pages are moving.
    if (has_pins_ || is_ring_corrupted_ || has_background_work_ ||
        after.SerializeAsString() == before.SerializeAsString()) {
      return absl::OkStatus();
    }
    return Internal("a restart changed the pool's statistics from {%s} to {%s}",
                    before.ShortDebugString(), after.ShortDebugString());
  }

  absl::Status CheckPagesReleased() {
    for (size_t i = 0; i < workers_.size(); ++i)
      RetireWorker(FindWorker(i), /*process_exited=*/true);
    for (const uint64_t client : clients_) pool_->operations().DropClient(ClientId{client});
    // A resize holds pages while it moves them.
    for (const absl::Time deadline = absl::Now() + absl::Seconds(has_background_work_ ? 10 : 0);;
         absl::SleepFor(absl::Milliseconds(1))) {
      const v1::PoolStats stats = pool_->GetStatus().stats();
      const int64_t idle_page_count =
          stats.free() + stats.cached() + (has_pins_ ? stats.held() : 0);
      if (is_corrupted_ || (stats.sequences() == 0 && idle_page_count == stats.capacity()))
        return absl::OkStatus();
      if (absl::Now() < deadline) continue;
      return Internal("pages or sequences remain after all clients were dropped: {%s}",
                      stats.ShortDebugString());
    }
  }

  static constexpr auto kNever = [] { return false; };

  const PoolSpec spec_;
  const bool allow_corruption_;
  RejectionList& rejections_;
  MemoryStore store_{StoreImage()};
  PoolDependencies dependencies_ = {&store_, {&GetCpuExecutor()}};
  std::shared_ptr<Pool> pool_;
  std::vector<FakeWorker> workers_;
  std::set<uint64_t> clients_;
  bool has_background_work_ = false;  // Whether threads load or move pages.
  bool has_pins_ = false;
  bool is_ring_corrupted_ = false;
  bool is_corrupted_ = false;
};

}  // namespace

bool CheckStatusAccepted(const absl::Status& status, RejectionList& rejections) {
  if (!status.ok()) rejections.emplace_back(status.message());
  return status.ok();
}

void RunLaunch(const LaunchInput& input, RejectionList& rejections) {
  ClientMemory memory;
  AddInputBuffer(input, memory);
  CheckStatusAccepted(LaunchWithoutStep(input.request().operations(), memory, GetCpuExecutor()),
                      rejections);
}

absl::Status RunScript(const Script& script, bool allow_corruption, RejectionList& rejections) {
  SetLogSink([](LogSeverity, absl::string_view) {});  // Fuzzing would log millions of resizes.
  absl::StatusOr<PoolSpec> spec = ParsePoolSpec(script.spec(), kMaxPoolBytes);
  if (!CheckStatusAccepted(spec.status(), rejections)) return absl::OkStatus();
  if (spec->geometry.bytes() > kMaxPoolBytes / spec->shards ||
      spec->geometry.page_count > kMaxPages) {
    rejections.emplace_back("the pool is too large to fuzz");
    return absl::OkStatus();
  }
  return ScriptRunner(script, *std::move(spec), allow_corruption, rejections).RunActions(script);
}

}  // namespace kvkeep::fuzz
