#include "client/cpp/resize_watcher.h"

#include <utility>

#include "absl/time/clock.h"
#include "kernels/base/thread.h"

namespace kvkeep::client {

ResizeWatcher::ResizeWatcher(std::shared_ptr<PoolImpl> pool, std::shared_ptr<WorkerMemory> memory,
                             int32_t shard, DeviceResource fence_stream)
    : pool_(std::move(pool)),
      memory_(std::move(memory)),
      shard_(shard),
      fence_stream_(std::move(fence_stream)) {}

absl::StatusOr<std::unique_ptr<ResizeWatcher>> ResizeWatcher::Create(
    std::shared_ptr<PoolImpl> pool, std::shared_ptr<WorkerMemory> memory, int32_t shard) {
  KVKEEP_ASSIGN_OR_RETURN(DeviceResource fence_stream, memory->device.CreateStream());
  std::unique_ptr<ResizeWatcher> watcher(
      new ResizeWatcher(std::move(pool), std::move(memory), shard, std::move(fence_stream)));
  std::packaged_task<void()> task([self = watcher.get()] { self->RunWatchLoop(); });
  watcher->thread_finished_ = task.get_future();
  KVKEEP_ASSIGN_OR_RETURN(watcher->thread_, StartThread(std::move(task)));
  return watcher;
}

ResizeWatcher::~ResizeWatcher() {
  if (!thread_.joinable()) return;
  is_stopping_ = true;
  // A single notification could arrive just before the thread blocks, and be lost.
  do {
    memory_->reader.ring().NotifyMappingVersion();
  } while (thread_finished_.wait_for(std::chrono::milliseconds(1)) != std::future_status::ready);
  thread_.join();
}

void ResizeWatcher::RunWatchLoop() {
  memory_->device.EnableRelaxedCaptureMode();
  const InterruptScope interrupt_on_stop([this] { return is_stopping_.load(); });
  PlanRing& ring = memory_->reader.ring();
  for (uint32_t fetched_version = ring.applied_mapping_version; !is_stopping_;) {
    const uint32_t requested_version = ring.requested_mapping_version;
    if (requested_version <= fetched_version) {
      ring.WaitForMappingVersion(requested_version);
      continue;
    }
    absl::StatusOr<ShardChunks> update = ShardChunks::FetchFromDaemon(*pool_, shard_);
    if (!update.ok()) {
      if (memory_->reader.closed() || !pool_->connection().CheckConnectionAlive().ok()) return;
      absl::SleepFor(absl::Milliseconds(100));
      continue;
    }
    fetched_version = update->versions.version();
    const AnnotatedMutexLock lock(&mutex_);
    pending_update_ = *std::move(update);
    if (!is_in_step_) ApplyPendingUpdate();
  }
}

void ResizeWatcher::ApplyPendingUpdate() {
  std::optional<ShardChunks> update = std::exchange(pending_update_, std::nullopt);
  if (!update || has_failed_) return;
  const uint32_t version = update->versions.version();
  absl::Status status = memory_->device.SleepUntilStreamIdle({fence_stream_.data()});
  if (status.ok()) status = memory_->mapping->UpdateChunks(*std::move(update));
  mapping_status_ = AnnotateStatus(status, "the worker failed to remap its pool after a resize");
  has_failed_ = !status.ok();
  if (status.ok()) memory_->reader.ring().applied_mapping_version = version;
}

absl::Status ResizeWatcher::CheckMappingValid() {
  if (!has_failed_) return absl::OkStatus();
  const AnnotatedMutexLock lock(&mutex_);
  return mapping_status_;
}

absl::Status ResizeWatcher::BeginStep() {
  const AnnotatedMutexLock lock(&mutex_);
  is_in_step_ = true;
  return mapping_status_;
}

absl::Status ResizeWatcher::EndStep(Stream stream) {
  const AnnotatedMutexLock lock(&mutex_);
  is_in_step_ = false;
  KVKEEP_RETURN_IF_ERROR(memory_->device.AddStreamDependency(stream, {fence_stream_.data()}));
  ApplyPendingUpdate();
  return absl::OkStatus();
}

}  // namespace kvkeep::client
