#include "tests/simulation/simulated_daemon.h"

#include <unistd.h>

#include <algorithm>
#include <cstdlib>

#include "server/base/log.h"
#include "tests/support/status_testing.h"

namespace kvkeep {
namespace {

// `current_daemon` is null on background threads, so their write points are not counted and trigger
// no crash. A crash on the test's thread still interrupts their work.
thread_local SimulatedDaemon* current_daemon = nullptr;

// Replaces standard error, which would receive a line for each of thousands of recoveries.
void RecordWarning(LogSeverity severity, absl::string_view message) {
  if (severity == LogSeverity::kWarning) SimulatedDaemon::GetWarnings().emplace_back(message);
}

}  // namespace

std::vector<std::string>& SimulatedDaemon::GetWarnings() {
  static auto& warnings = *new std::vector<std::string>;
  return warnings;
}

std::string WorkerRing::ReadPlanBytes(uint32_t plan_number) const {
  const PlanRing::Entry& entry = (*this)->entry(plan_number);
  return {mapping.as<char>() + entry.offset, static_cast<size_t>(entry.bytes)};
}

SimulatedDaemon::SimulatedDaemon(const Options& options)
    : options_(options), executor_(DeviceExecutor::Create({}).value()) {
  GetWarnings().clear();
  SetLogSink(RecordWarning);
  write_point_hook = [] {
    if (current_daemon != nullptr) current_daemon->OnWritePoint();
  };
  RecoverFromImage(options.image);
}

SimulatedDaemon::~SimulatedDaemon() { current_daemon = nullptr; }

Pool& SimulatedDaemon::GetPool() {
  const absl::StatusOr<std::shared_ptr<Pool>> pool = pools_->FindPool(kPoolId);
  if (pool.ok()) return **pool;
  ADD_FAILURE() << "the pool does not exist; warnings: " << testing::PrintToString(GetWarnings());
  std::abort();
}

void SimulatedDaemon::OnWritePoint() {
  if (crash_image_ || !crash_points_.contains(write_point_count_++)) return;
  crash_image_ = store_->CaptureImage();
  ++crash_count_;
}

void SimulatedDaemon::MapRing(uint64_t worker_id) {
  const Fd fd = store_->DuplicateDescriptor(
      WorkerSet::GetRingEntryName(Pool::GetEntryName(kPoolId), worker_id));
  // No server writes a ring that the keeper has removed, so the old mapping remains correct.
  if (!fd.valid()) return;
  const int64_t bytes = lseek(fd.get(), 0, SEEK_END);
  rings_[worker_id].mapping = GetCpuDevice().MapChunks({&fd, 1}, bytes, bytes).value();
}

void SimulatedDaemon::RecoverFromImage(StoreImage image) {
  for (crash_image_ = std::move(image); crash_image_;) {
    current_daemon = nullptr;
    pools_ = nullptr;
    store_ = std::make_unique<MemoryStore>(*crash_image_);
    crash_image_.reset();
    for (const auto& [worker_id, ring] : rings_) MapRing(worker_id);
    before_recovery();

    current_daemon = this;
    const int first_write_point = write_point_count_;
    pools_ = std::make_unique<PoolRegistry>(
        PoolDependencies{.store = store_.get(),
                         .executors = {executor_.get()},
                         .journal_segment_bytes = options_.segment_bytes,
                         .journal_compaction_policy = options_.compaction_policy,
                         .peers = options_.peers});
    StoreEntries entries = store_->CopyEntries();
    EXPECT_OK(pools_->RecoverPools(entries, options_.counts_crashes));
    if (crash_count_ == 1 && first_recovery_point_count_ == 0) {
      first_recovery_point_count_ = write_point_count_ - first_write_point;
    }
  }
}

bool SimulatedDaemon::TryCall(absl::FunctionRef<void()> call) {
  call();
  if (!crash_image_) return true;
  RecoverFromImage(*std::move(crash_image_));
  return false;
}

void SimulatedDaemon::RetryCall(absl::FunctionRef<void()> call) {
  while (!TryCall(call)) {
  }
}

void SimulatedDaemon::RestartServer(bool is_upgrade) {
  if (is_upgrade) {
    EXPECT_OK(GetPool().state().CheckpointForShutdown());
  }
  RecoverFromImage(crash_image_ ? *std::move(crash_image_) : store_->CaptureImage());
}

v1::CreatePoolRequest SimulatedDaemon::MakePoolRequest(int shard_count,
                                                       const v1::PoolSpec& overrides) {
  v1::CreatePoolRequest request;
  request.set_name(kPoolName);
  request.set_id(kPoolId);
  v1::PoolSpec& spec = *request.mutable_spec();
  spec.mutable_shape()->set_layers(1);
  spec.mutable_shape()->set_kv_heads(2);
  spec.mutable_shape()->set_head_dim(16);
  spec.set_pages(kPageCount);
  spec.set_page_tokens(kPageTokens);
  spec.set_max_tokens(kPageCount * kPageTokens);
  spec.set_shards(shard_count);
  spec.MergeFrom(overrides);
  return request;
}

void SimulatedDaemon::CreatePool(int shard_count, const v1::PoolSpec& overrides) {
  RetryCall([&] { EXPECT_OK(pools_->CreatePool(MakePoolRequest(shard_count, overrides))); });
}

v1::ScheduleResponse SimulatedDaemon::SendRequest(const v1::ScheduleRequest& request) {
  v1::ScheduleResponse response;
  RetryCall([&] {
    response.Clear();
    response.set_number(request.number());
    GetPool().operations().ExecuteRequest(request, response);
  });
  return response;
}

std::vector<uint64_t> SimulatedDaemon::ListWorkerIds(ClientId owner) {
  std::vector<uint64_t> worker_ids;
  RetryCall([&] { worker_ids = GetPool().workers().ListWorkerIds(owner); });
  return worker_ids;
}

uint64_t SimulatedDaemon::AttachWorker(ClientId owner, int shard, v1::Launch launch_mode) {
  v1::WorkerInfo info;
  info.set_shard(shard);
  info.set_launch(launch_mode);
  info.set_max_sequences(4);
  info.set_max_step_tokens(kPageCount * kPageTokens);
  while (true) {
    std::unique_ptr<PlanRingWriter> ring = PlanRingWriter::Create(GetPool().info(), info).value();
    const uint64_t worker_id = ring->info().id();
    TryCall([&] { EXPECT_OK(GetPool().workers().AddWorker(owner, std::move(ring))); });
    if (!std::ranges::contains(ListWorkerIds(owner), worker_id)) continue;
    MapRing(worker_id);
    return worker_id;
  }
}

}  // namespace kvkeep
