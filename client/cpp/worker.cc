#include "client/cpp/worker.h"

#include <algorithm>
#include <tuple>
#include <utility>
#include <vector>

#include "absl/time/clock.h"
#include "client/cpp/daemon_launcher.h"
#include "client/cpp/local_launcher.h"
#include "client/cpp/resize_watcher.h"
#include "client/cpp/worker_memory.h"
#include "kernels/base/status_macros.h"

namespace kvkeep::client {
namespace {

// The interval at which NextStep checks the connection, because a killed daemon does not wake its
// workers.
constexpr absl::Duration kConnectionCheckPeriod = absl::Milliseconds(200);

}  // namespace

// The current step or, between steps, the values with which appends are captured in a graph.
struct Worker::StepState {
  bool is_running = false;
  bool has_failed = false;
  // The step's number in the plan ring. It is nullopt between steps, in a dry run and in a
  // cancelled step, none of which store rows.
  std::optional<uint32_t> ring_entry;
  v1::Plan plan;
  StepIndices indices;
  std::optional<Stream> stream;  // The stream of the most recent Begin.
  std::vector<Stream> side_streams;
};

Worker::Worker(std::shared_ptr<PoolImpl> pool, v1::WorkerInfo info,
               std::shared_ptr<WorkerMemory> memory)
    : pool_(std::move(pool)),
      info_(std::move(info)),
      device_(memory->device.id()),
      memory_(std::move(memory)),
      step_(std::make_unique<StepState>()) {
  if (info_.launch() == v1::LAUNCH_DAEMON) {
    launcher_ = std::make_unique<DaemonLauncher>(*pool_, info_.id(), *memory_);
  } else {
    launcher_ = std::make_unique<LocalLauncher>(memory_->view);
  }
  if (memory_->arrays != nullptr) step_->indices = memory_->arrays->GetStepIndices();
  step_->indices.applies_rope = pool_->info().rope_mode() == v1::ROPE_MODE_NORMAL;
  pool_->AddWorker(this);
}

Worker::~Worker() {
  if (pool_->connection().is_in_forked_child()) {
    // The mappings and the watcher's thread belong to the parent process, so the child leaks them.
    std::ignore = resize_watcher_.release();
    std::ignore = std::make_unique<std::shared_ptr<WorkerMemory>>(memory_).release();
    std::ignore = std::make_unique<std::shared_ptr<PoolImpl>>(pool_).release();
    return;
  }
  Detach().IgnoreError();
  pool_->RemoveWorker(this);
}

absl::StatusOr<std::unique_ptr<Worker>> Worker::Attach(const Pool& pool,
                                                       const WorkerOptions& options) {
  if (options.daemon_launches && pool.info().opaque()) {
    return InvalidArgument("the daemon cannot launch kernels on pool %s, whose pages are opaque",
                           pool.info().name());
  }
  v1::WorkerInfo info;
  std::shared_ptr<WorkerMemory> memory;
  for (int attempt = 1; memory == nullptr; ++attempt) {
    auto result = AttachWorkerMemory(*pool.impl_, options, info);
    // A worker that has not been activated does not survive a server restart.
    if (absl::IsAborted(result.status()) && attempt < kMaxAttempts) continue;
    KVKEEP_ASSIGN_OR_RETURN(memory, std::move(result));
  }
  std::unique_ptr<Worker> worker(new Worker(pool.impl_, info, memory));
  if (options.daemon_launches) KVKEEP_RETURN_IF_ERROR(pool.impl_->client().launches->MapTickets());
  if (pool.info().elastic()) {
    KVKEEP_ASSIGN_OR_RETURN(auto watcher, ResizeWatcher::Create(pool.impl_, memory, info.shard()));
    const AnnotatedMutexLock lock(&worker->mutex_);
    worker->resize_watcher_ = std::move(watcher);
  }
  return worker;
}

absl::Status Worker::Detach() {
  const AnnotatedMutexLock lock(&mutex_);
  return DetachLocked();
}

void Worker::DetachIfUnused() {
  const AnnotatedMutexLock lock(&mutex_);
  const int internal_owner_count = resize_watcher_ ? 2 : 1;
  if (memory_.use_count() == internal_owner_count) {
    DetachLocked().IgnoreError();
  }
}

absl::Status Worker::DetachLocked() {
  if (memory_ == nullptr) return absl::OkStatus();
  KVKEEP_RETURN_IF_ERROR(CheckWorkerAttached());
  if (step_->is_running) KVKEEP_RETURN_IF_ERROR(EndStep(/*ok=*/false, std::nullopt));
  KVKEEP_RETURN_IF_ERROR(memory_->device.SynchronizeAllStreams());
  // The daemon reads the flag even after the client has closed, when no request can be sent.
  memory_->reader.ring().is_detached = 1;
  memory_->takeover_lock = Fd();
  launcher_ = nullptr;
  resize_watcher_ = nullptr;
  memory_ = nullptr;
  const absl::Status status = SendDetachRequest(*pool_, info_.id());
  pool_->InvalidateLengths();
  // If the client is closed or the daemon has exited, the worker is already detached.
  return pool_->connection().CheckConnectionAlive().ok() ? status : absl::OkStatus();
}

std::shared_ptr<void> Worker::memory() {
  const AnnotatedMutexLock lock(&mutex_);
  return memory_;
}

absl::Status Worker::CheckWorkerAttached() const {
  if (memory_ == nullptr) return FailedPrecondition("worker %d has detached", info_.id());
  return pool_->connection().is_in_forked_child() ? pool_->connection().CheckConnectionAlive()
                                                  : absl::OkStatus();
}

absl::Status Worker::CheckPoolHasSteps() const {
  KVKEEP_RETURN_IF_ERROR(CheckWorkerAttached());
  if (!pool_->info().opaque()) return absl::OkStatus();
  return FailedPrecondition(
      "pool %s has opaque pages, and no steps or layers; use the page buffer and fences",
      pool_->info().name());
}

absl::Status Worker::CheckRingOpen() const {
  KVKEEP_RETURN_IF_ERROR(CheckPoolHasSteps());
  if (!memory_->reader.closed()) return absl::OkStatus();
  KVKEEP_RETURN_IF_ERROR(pool_->connection().CheckConnectionAlive());
  return Unavailable("pool %s has been deleted, or its daemon has stopped", pool_->info().name());
}

absl::Status Worker::CheckLayer(int32_t layer) const {
  KVKEEP_RETURN_IF_ERROR(CheckPoolHasSteps());
  return memory_->view.CheckLayer(layer);
}

absl::Status Worker::CheckCanBeginStep(Stream stream) const {
  KVKEEP_RETURN_IF_ERROR(CheckRingOpen());
  if (step_->is_running) {
    return FailedPrecondition("worker %d is still in step %d", info_.id(), step_->plan.step());
  }
  return CheckStreamNotCapturing(stream);
}

absl::Status Worker::CheckStreamNotCapturing(Stream stream) const {
  KVKEEP_ASSIGN_OR_RETURN(const bool is_capturing, memory_->device.IsCapturing(stream));
  if (!is_capturing) return absl::OkStatus();
  return FailedPrecondition(
      "the stream of worker %d is capturing a CUDA graph; begin a step outside any graph, and "
      "capture only appends that the worker launches",
      info_.id());
}

absl::Status Worker::MakeNoStepError() const {
  return FailedPrecondition("worker %d is not running a step; to warm up, use a dry run",
                            info_.id());
}

absl::StatusOr<Array> Worker::GetPageBuffer() {
  const AnnotatedMutexLock lock(&mutex_);
  KVKEEP_RETURN_IF_ERROR(CheckWorkerAttached());
  const PoolGeometry& geometry = memory_->view.geometry();
  if (geometry.layout == Layout::kLayerMajor) {
    return FailedPrecondition(
        "a page buffer requires a page-major layout, but pool %s is layer-major",
        pool_->info().name());
  }
  KVKEEP_RETURN_IF_ERROR(FlushLauncher());
  return Array{Tensor::Dense(memory_->mapping->base(), DType::kUInt8, device_,
                             {geometry.page_count, geometry.page_bytes()}),
               memory_};
}

absl::Status Worker::SignalFence(uint64_t fence, Stream stream) {
  const AnnotatedMutexLock lock(&mutex_);
  KVKEEP_RETURN_IF_ERROR(CheckWorkerAttached());
  if (fence <= last_fence_) {
    return InvalidArgument("fence is %d, but must be greater than %d", fence, last_fence_);
  }
  if (memory_->mapping->is_redirected()) {
    return FailedPrecondition(
        "cannot signal fence %d while the pages are redirected to scratch memory", fence);
  }
  Device& device = memory_->device;
  KVKEEP_ASSIGN_OR_RETURN(const bool is_capturing, device.IsCapturing(stream));
  if (is_capturing) {
    return FailedPrecondition("cannot signal fence %d on a stream that is capturing a CUDA graph",
                              fence);
  }
  if (resize_watcher_) KVKEEP_RETURN_IF_ERROR(resize_watcher_->CheckMappingValid());
  // A fence implies all earlier fences, which another stream may not have reached yet.
  if (last_fence_ != 0)
    KVKEEP_RETURN_IF_ERROR(device.AddStreamDependency(last_fence_stream_, stream));
  KVKEEP_RETURN_IF_ERROR(device.StoreWithRelease(memory_->reader.GetFenceAddress(), fence, stream));
  last_fence_ = fence;
  last_fence_stream_ = stream;
  return absl::OkStatus();
}

absl::Status Worker::RedirectToScratch() {
  const AnnotatedMutexLock lock(&mutex_);
  KVKEEP_RETURN_IF_ERROR(CheckWorkerAttached());
  if (!pool_->info().opaque()) {
    return FailedPrecondition("pool %s has no opaque pages to redirect; to warm up, use a dry run",
                              pool_->info().name());
  }
  return AnnotateStatus(memory_->mapping->RedirectToScratch(*pool_, info_.shard()),
                        "cannot redirect pool " + pool_->info().name() + " to scratch memory");
}

absl::Status Worker::EndRedirection() {
  const AnnotatedMutexLock lock(&mutex_);
  KVKEEP_RETURN_IF_ERROR(CheckWorkerAttached());
  return memory_->mapping->EndRedirection();
}

template <typename Predicate>
absl::StatusOr<const v1::Plan*> Worker::PeekPlan(Predicate can_skip) {
  PlanReader& reader = memory_->reader;
  while (true) {
    KVKEEP_ASSIGN_OR_RETURN(const v1::Plan* const plan, reader.PeekPlan());
    if (plan == nullptr || !reader.IsNextPlanCancelled() || !can_skip(*plan)) return plan;
    v1::Plan cancelled_plan;
    reader.ClaimPlan(cancelled_plan);
    memory_->arrays->ApplyTableEdits(cancelled_plan);
  }
}

absl::StatusOr<std::optional<Step>> Worker::NextStep(absl::Duration timeout) {
  const absl::Time deadline = absl::Now() + timeout;
  for (bool has_waited = false;; has_waited = true) {
    AnnotatedMutexLock lock(&mutex_);
    KVKEEP_RETURN_IF_ERROR(CheckRingOpen());
    // A cancelled step with several workers is not skipped, because other ranks may have begun it.
    KVKEEP_ASSIGN_OR_RETURN(const v1::Plan* const plan, PeekPlan([](const v1::Plan& cancelled) {
                              return cancelled.workers() == 1;
                            }));
    if (plan != nullptr) {
      return Step(std::make_shared<StepImpl>(StepImpl{pool_, plan->step(), plan->sequences(),
                                                      plan->query_lengths(), plan->lengths()}));
    }
    const absl::Duration remaining = deadline - absl::Now();
    if (has_waited || remaining <= absl::ZeroDuration()) {
      KVKEEP_RETURN_IF_ERROR(pool_->connection().CheckConnectionAlive());
    }
    if (remaining <= absl::ZeroDuration()) return std::nullopt;
    const std::shared_ptr<WorkerMemory> memory = memory_;
    const uint32_t plan_number = memory->reader.next_plan_number();
    lock.Release();
    memory->reader.WaitForPlan(plan_number, std::min(remaining, kConnectionCheckPeriod));
  }
}

absl::Status Worker::Begin(const Step& step, Stream stream) {
  if (step.pool_id() == pool_->info().id()) return Begin(step.id(), stream);
  return InvalidArgument("step %d does not belong to this worker's pool, %s", step.id(),
                         pool_->info().name());
}

absl::Status Worker::Begin(uint64_t step_id, Stream stream) {
  KVKEEP_RETURN_IF_ERROR(pool_->client().launches->WaitForAbandonedLaunches());
  const AnnotatedMutexLock lock(&mutex_);
  KVKEEP_RETURN_IF_ERROR(CheckCanBeginStep(stream));
  KVKEEP_ASSIGN_OR_RETURN(
      const v1::Plan* const plan,
      PeekPlan([step_id](const v1::Plan& cancelled) { return cancelled.step() < step_id; }));
  if (plan == nullptr || plan->step() > step_id) {
    return NotFound("step %d was not assigned to worker %d, or has already run", step_id,
                    info_.id());
  }
  if (plan->step() < step_id) {
    return FailedPrecondition("worker %d must run step %d before step %d", info_.id(), plan->step(),
                              step_id);
  }
  const uint32_t ring_entry = memory_->reader.next_plan_number();
  const bool is_claimed = memory_->reader.ClaimPlan(step_->plan);
  memory_->arrays->ApplyTableEdits(step_->plan);
  return BeginStep(is_claimed ? std::optional(ring_entry) : std::nullopt, stream);
}

absl::Status Worker::BeginDryRun(Stream stream) {
  const AnnotatedMutexLock lock(&mutex_);
  KVKEEP_RETURN_IF_ERROR(CheckCanBeginStep(stream));
  step_->plan.Clear();
  return BeginStep(std::nullopt, stream);
}

absl::Status Worker::BeginStep(std::optional<uint32_t> ring_entry, Stream stream) {
  StepState& step = *step_;
  step.is_running = true;
  step.has_failed = false;
  step.ring_entry = ring_entry;
  step.indices.token_count = step.plan.positions_size() / step.indices.rope_rows.shape[0];
  if (step.plan.step() != 0) {
    step.indices.applies_rope = step.plan.rope_mode() == v1::ROPE_MODE_NORMAL;
  }
  absl::Status status = EnqueueStepPrologue(stream);
  if (!status.ok()) EndStep(/*ok=*/false, std::nullopt).IgnoreError();
  return status;
}

absl::Status Worker::EnqueueStepPrologue(Stream stream) {
  StepState& step = *step_;
  if (const std::optional<Stream> previous_stream = std::exchange(step.stream, stream)) {
    KVKEEP_RETURN_IF_ERROR(memory_->device.AddStreamDependency(*previous_stream, stream));
  }
  if (resize_watcher_) KVKEEP_RETURN_IF_ERROR(resize_watcher_->BeginStep());
  KVKEEP_ASSIGN_OR_RETURN(
      const PageOperations operations,
      memory_->arrays->UploadPlan(step.plan, step.ring_entry.has_value(), stream));
  if (!step.ring_entry) return absl::OkStatus();
  return launcher_->BeginStep(step.plan, operations, step.indices.error_flag, stream);
}

absl::Status Worker::End(bool ok, std::optional<Stream> last_stream) {
  const AnnotatedMutexLock lock(&mutex_);
  KVKEEP_RETURN_IF_ERROR(CheckPoolHasSteps());
  return step_->is_running ? EndStep(ok, last_stream) : MakeNoStepError();
}

absl::Status Worker::EndStep(bool ok, std::optional<Stream> last_stream) {
  StepState& step = *step_;
  absl::Status status;
  if (ok) status = FlushLauncher();
  launcher_->DiscardAppends();
  if (last_stream) step.side_streams.push_back(*last_stream);
  status.Update(JoinSideStreams());
  ok = ok && status.ok() && !step.has_failed;
  int32_t* const result_words =
      step.ring_entry ? memory_->reader.MarkStepQueued(*step.ring_entry) : nullptr;

  step.is_running = false;
  step.ring_entry.reset();
  step.side_streams.clear();
  step.indices.token_count = 0;
  step.indices.applies_rope = pool_->info().rope_mode() == v1::ROPE_MODE_NORMAL;

  status.Update(memory_->arrays->LaunchEpilogue(result_words, ok, *step.stream));
  if (resize_watcher_) status.Update(resize_watcher_->EndStep(*step.stream));
  if (!ok) {
    // The caller's next message to the daemon must observe the failure.
    status.Update(memory_->device.SynchronizeStream(*step.stream));
    pool_->InvalidateLengths();
  }
  return status;
}

absl::Status Worker::AddSideStream(Stream stream) {
  StepState& step = *step_;
  if (step.is_running &&
      (stream == *step.stream || std::ranges::contains(step.side_streams, stream))) {
    return absl::OkStatus();
  }
  KVKEEP_ASSIGN_OR_RETURN(const bool is_capturing, memory_->device.IsCapturing(stream));
  if (is_capturing) return absl::OkStatus();
  if (!step.is_running) return MakeNoStepError();
  step.side_streams.push_back(stream);
  return memory_->device.AddStreamDependency(*step.stream, stream);
}

absl::Status Worker::JoinSideStreams() {
  absl::Status status;
  for (const Stream side_stream : step_->side_streams) {
    status.Update(memory_->device.AddStreamDependency(side_stream, *step_->stream));
  }
  return status;
}

absl::Status Worker::FlushLauncher() {
  if (!step_->ring_entry || !launcher_->HasQueuedWork()) return absl::OkStatus();
  absl::Status status = JoinSideStreams();
  if (status.ok()) status = launcher_->FlushWork(*step_->stream);
  if (!status.ok()) {
    // The appends have already returned OK, so the step must fail: their rows may not have been
    // written.
    step_->has_failed = true;
    launcher_->DiscardAppends();
  }
  return status;
}

void Worker::WarnIfStepNotIndexed(int32_t layer) {
  if (!step_->ring_entry || !step_->indices.applies_rope ||
      memory_->view.geometry().layers[layer].table < 0 ||
      std::exchange(has_warned_not_indexed_, true)) {
    return;
  }
  absl::FPrintF(stderr,
                "kvkeep: pool %s does not cache sequences that append writes under "
                "rope_mode=\"normal\"; admit them with rope_mode=\"none\"\n",
                pool_->info().name());
}

template <typename Args>
absl::Status Worker::AppendLayer(int32_t layer, Args args, bool skips_rope,
                                 std::optional<Stream> stream) {
  const AnnotatedMutexLock lock(&mutex_);
  KVKEEP_RETURN_IF_ERROR(CheckPoolHasSteps());
  const AppendTarget target = {layer, skips_rope,
                               stream.value_or(step_->stream.value_or(Stream()))};
  KVKEEP_RETURN_IF_ERROR(AddSideStream(target.stream));
  KVKEEP_RETURN_IF_ERROR(memory_->view.BindArguments(layer, step_->indices, skips_rope, args));
  if (skips_rope && args.marker.address != nullptr) WarnIfStepNotIndexed(layer);
  if (info_.launch() == v1::LAUNCH_DAEMON)
    KVKEEP_RETURN_IF_ERROR(CheckStreamNotCapturing(target.stream));
  // The daemon has no step for a graph capture, a dry run or a cancelled step.
  if (!step_->ring_entry) return LaunchKernel(args, target.stream);
  KVKEEP_RETURN_IF_ERROR(launcher_->LaunchAppend(args, target));
  return is_deferring_ ? absl::OkStatus() : FlushLauncher();
}

absl::Status Worker::RopeAppend(int32_t layer, const RopeAppendArgs& args,
                                std::optional<Stream> stream) {
  return AppendLayer(layer, args, /*skips_rope=*/false, stream);
}

absl::Status Worker::MlaRopeAppend(int32_t layer, const MlaRopeAppendArgs& args,
                                   std::optional<Stream> stream) {
  return AppendLayer(layer, args, /*skips_rope=*/false, stream);
}

absl::Status Worker::Append(int32_t layer, const RopeAppendArgs& args,
                            std::optional<Stream> stream) {
  return AppendLayer(layer, args, /*skips_rope=*/true, stream);
}

absl::Status Worker::Append(int32_t layer, const MlaRopeAppendArgs& args,
                            std::optional<Stream> stream) {
  return AppendLayer(layer, args, /*skips_rope=*/true, stream);
}

absl::Status Worker::Defer() {
  const AnnotatedMutexLock lock(&mutex_);
  if (!std::exchange(is_deferring_, true)) return absl::OkStatus();
  return FailedPrecondition("worker %d is already deferring its launches", info_.id());
}

absl::Status Worker::Flush(bool send) {
  const AnnotatedMutexLock lock(&mutex_);
  is_deferring_ = false;
  if (send) return FlushLauncher();
  if (step_->ring_entry && launcher_->DiscardAppends()) step_->has_failed = true;
  return absl::OkStatus();
}

absl::StatusOr<KeysAndValues> Worker::Pages(int32_t layer) {
  const AnnotatedMutexLock lock(&mutex_);
  KVKEEP_RETURN_IF_ERROR(CheckLayer(layer));
  KVKEEP_RETURN_IF_ERROR(FlushLauncher());
  const PoolView& view = memory_->view;
  const Tensor keys = view.GetLayerCache(layer, 0);
  if (view.geometry().mla) return KeysAndValues{{keys.Select(2, 0), memory_}};
  return KeysAndValues{{keys, memory_}, {view.GetLayerCache(layer, 1), memory_}};
}

absl::StatusOr<Array> Worker::CosSin(int32_t layer) {
  const AnnotatedMutexLock lock(&mutex_);
  KVKEEP_RETURN_IF_ERROR(CheckLayer(layer));
  const int32_t table_index = memory_->view.geometry().layers[layer].table;
  return table_index < 0 ? Array() : Array{memory_->view.GetRopeTable(table_index), memory_};
}

absl::StatusOr<PlanView> Worker::Plan(int32_t layer, PlanViewOptions options) {
  const AnnotatedMutexLock lock(&mutex_);
  KVKEEP_RETURN_IF_ERROR(CheckLayer(layer));
  if (!step_->is_running && !options.padded) return MakeNoStepError();
  return memory_->arrays->GetView(memory_->view.geometry().layers[layer].group, options);
}

}  // namespace kvkeep::client
