#include "server/state/plan_ring_writer.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>

#include <algorithm>
#include <cstdlib>

#include "absl/strings/str_cat.h"
#include "kernels/base/random_id.h"
#include "kernels/base/status_macros.h"
#include "kernels/ops/error_flag.h"
#include "server/keeper/store.h"

namespace kvkeep {
namespace {

constexpr int64_t kMaxSequences = 1 << 16;
constexpr int64_t kMaxStepTokens = 1 << 24;
constexpr int64_t kMaxTableEntries = 1 << 28;
// The total number of page table entries (64 MiB) from which the default max_sequences is derived.
constexpr int64_t kDefaultTableEntries = 16 << 20;

// Replaces each limit of `worker` that is 0 with its default, and validates the limits.
absl::Status ResolveWorkerLimits(const v1::PoolInfo& pool, v1::WorkerInfo& worker) {
  if (pool.opaque()) {  // The worker receives no plans, so its ring has the minimum size.
    worker.set_max_sequences(1);
    worker.set_max_step_tokens(1);
    worker.set_max_table_pages(1);
    return absl::OkStatus();
  }
  // The 3 extra pages are a partial page at each end of a window, and a partial page of the
  // attention sink.
  const int64_t max_table_pages =
      std::min<int64_t>(pool.max_tokens() / pool.page_tokens() + 3, pool.pages());
  if (worker.max_table_pages() == 0) worker.set_max_table_pages(max_table_pages);
  const int64_t entries_per_sequence = int64_t{worker.max_table_pages()} * pool.groups();
  if (worker.max_sequences() == 0 && entries_per_sequence > 0) {
    worker.set_max_sequences(
        std::clamp<int64_t>(kDefaultTableEntries / entries_per_sequence, 256, 8192));
  }
  if (worker.max_step_tokens() == 0) {
    worker.set_max_step_tokens(std::clamp(pool.max_tokens(), 1 << 17, 1 << 20));
  }
  if (worker.max_sequences() < 1 || worker.max_sequences() > kMaxSequences ||
      worker.max_step_tokens() < 1 || worker.max_step_tokens() > kMaxStepTokens ||
      entries_per_sequence < 1 ||
      entries_per_sequence * worker.max_sequences() > kMaxTableEntries) {
    return InvalidArgument(
        "max_sequences is %d, max_step_tokens %d and max_table_pages %d; a worker supports 1 to %d "
        "sequences, 1 to %d tokens, and page tables of up to %d entries in total",
        worker.max_sequences(), worker.max_step_tokens(), worker.max_table_pages(), kMaxSequences,
        kMaxStepTokens, kMaxTableEntries);
  }
  return absl::OkStatus();
}

// In the largest plan, every sequence replaces its whole page table, zeroes all its pages and moves
// the rows of a full token tree.
int64_t ComputeMaxPlanBytes(const v1::PoolInfo& pool, const v1::WorkerInfo& worker) {
  const int64_t words_per_sequence = 3 * int64_t{worker.max_table_pages()} + 2048;
  return sizeof(int32_t) * (worker.max_sequences() * words_per_sequence * pool.groups() +
                            int64_t{worker.max_step_tokens()} * (pool.groups() + 6));
}

}  // namespace

absl::Status MakeWorkerDetachedError(uint64_t worker_id) {
  return Aborted("worker %d detached before it had finished the step", worker_id);
}

absl::StatusOr<std::unique_ptr<PlanRingWriter>> PlanRingWriter::Create(
    const v1::PoolInfo& pool_info, v1::WorkerInfo worker_info) {
  if (worker_info.shard() < 0 || worker_info.shard() >= pool_info.devices_size()) {
    return OutOfRange("shard %d is out of range: pool %s has %d shards", worker_info.shard(),
                      pool_info.name(), pool_info.devices_size());
  }
  KVKEEP_RETURN_IF_ERROR(ResolveWorkerLimits(pool_info, worker_info));
  if (worker_info.launch() != v1::LAUNCH_DAEMON) worker_info.set_launch(v1::LAUNCH_WORKER);
  worker_info.set_id(GenerateRandomId());

  auto writer = std::make_unique<PlanRingWriter>();
  writer->info_ = std::move(worker_info);
  // The file is sparse: only the part that plans have reached uses memory.
  const int64_t ring_bytes =
      RoundUp(PlanRing::kHeaderBytes + 3 * ComputeMaxPlanBytes(pool_info, writer->info_),
              GetCpuDevice().chunk_granularity());
  KVKEEP_ASSIGN_OR_RETURN(writer->fd_, GetCpuDevice().CreateChunk(ring_bytes));
  KVKEEP_RETURN_IF_ERROR(writer->MapRing(pool_info));
  return writer;
}

absl::StatusOr<std::unique_ptr<PlanRingWriter>> PlanRingWriter::RecoverRing(
    const v1::PoolInfo& pool_info, const v1::WorkerInfo& worker_info, Fd ring_fd,
    uint32_t plan_count, const std::map<uint32_t, uint64_t>& pending_steps) {
  auto writer = std::make_unique<PlanRingWriter>();
  writer->info_ = worker_info;
  KVKEEP_RETURN_IF_ERROR(ResolveWorkerLimits(pool_info, writer->info_));
  writer->fd_ = std::move(ring_fd);
  KVKEEP_RETURN_IF_ERROR(writer->MapRing(pool_info));
  // The writer tracks every plan from the oldest one that is unconsumed or pending.
  uint32_t tracked_count =
      std::min(plan_count - writer->ring().consumed_count, PlanRing::kEntryCount);
  for (const auto& [plan_number, step_id] : pending_steps) {
    tracked_count = std::max(tracked_count, plan_count - plan_number);
  }
  if (tracked_count > PlanRing::kEntryCount) {
    return DataLoss("worker %d has %d pending plans; its ring has %d entries", worker_info.id(),
                    tracked_count, PlanRing::kEntryCount);
  }
  writer->first_plan_number_ = plan_count - tracked_count;
  for (uint32_t number = writer->first_plan_number_; number != plan_count; ++number) {
    const PlanRing::Entry& entry = writer->ring().entry(number);
    const int64_t offset = std::clamp(entry.offset, PlanRing::kHeaderBytes, writer->ring_bytes());
    const auto pending = pending_steps.find(number);
    const bool is_complete = pending == pending_steps.end();
    writer->sent_plans_.push_back(
        {.step_id = is_complete ? 0 : pending->second,
         .offset = offset,
         .bytes = std::clamp<int64_t>(entry.bytes, 0, writer->ring_bytes() - offset),
         .is_complete = is_complete});
  }
  writer->PublishPlans();
  return writer;
}

absl::Status PlanRingWriter::MapRing(const v1::PoolInfo& pool_info) {
  max_plan_bytes_ = ComputeMaxPlanBytes(pool_info, info_);
  const int64_t min_bytes = PlanRing::kHeaderBytes + max_plan_bytes_;
  struct stat file = {};
  if (fstat(fd_.get(), &file) != 0 || file.st_size < min_bytes) {
    return DataLoss("the ring of worker %d is missing or too small: %d bytes; expected at least %d",
                    info_.id(), file.st_size, min_bytes);
  }
  KVKEEP_ASSIGN_OR_RETURN(mapping_,
                          GetCpuDevice().MapChunks({&fd_, 1}, file.st_size, file.st_size));
  return absl::OkStatus();
}

absl::StatusOr<Fd> PlanRingWriter::OpenRingForWorker() const {
  // A flock belongs to an open file description, which dup would share with the daemon.
  Fd ring_fd(open(absl::StrCat("/proc/self/fd/", fd_.get()).c_str(), O_RDWR | O_CLOEXEC));
  if (!ring_fd.valid() || flock(ring_fd.get(), LOCK_SH | LOCK_NB) != 0) {
    return MakeErrnoError("opening a plan ring for a worker");
  }
  return ring_fd;
}

bool PlanRingWriter::CanWorkOutliveProcess() const {
  return info_.uses_mps() || flock(fd_.get(), LOCK_EX | LOCK_NB) != 0;
}

std::optional<int64_t> PlanRingWriter::FindFreeOffset(int64_t bytes) const {
  int64_t used_begin = ring_bytes();
  int64_t used_end = PlanRing::kHeaderBytes;
  for (size_t i = consumed_count_; i < sent_plans_.size(); ++i) {
    used_begin = std::min(used_begin, sent_plans_[i].offset);
    used_end = std::max(used_end, sent_plans_[i].offset + sent_plans_[i].bytes);
  }
  // The lowest offset is preferred, which keeps the ring's working set small.
  if (PlanRing::kHeaderBytes + bytes <= used_begin) return PlanRing::kHeaderBytes;
  if (used_end + bytes <= ring_bytes()) return used_end;
  return std::nullopt;
}

absl::Status PlanRingWriter::CheckCapacity() {
  consumed_count_ =
      std::min<uint32_t>(ring().consumed_count - first_plan_number_, sent_plans_.size());
  while (consumed_count_ > 0 && completed_count_ > 0) {
    sent_plans_.pop_front();
    --consumed_count_;
    --completed_count_;
    ++first_plan_number_;
  }
  if (sent_plans_.size() < PlanRing::kEntryCount && FindFreeOffset(max_plan_bytes_)) {
    return absl::OkStatus();
  }
  return ResourceExhausted("the plan ring is full: worker %d has %d earlier steps to run or skip",
                           info_.id(), sent_plans_.size());
}

void PlanRingWriter::WritePlan(const v1::Plan& plan) {
  const int64_t bytes = plan.ByteSizeLong();
  const std::optional<int64_t> offset = FindFreeOffset(bytes);
  if (!offset) std::abort();  // ComputeMaxPlanBytes has underestimated the plan's size.
  RunWritePointHook();
  plan.SerializeWithCachedSizesToArray(mapping_.as<uint8_t>() + *offset);
  PlanRing::Entry& entry = ring().entry(first_plan_number_ + sent_plans_.size());
  sent_plans_.push_back({plan.step(), *offset, bytes});
  entry.step = plan.step();
  entry.offset = *offset;
  entry.bytes = bytes;
  entry.error_flag.store(0, std::memory_order_relaxed);
  entry.state.store(kPending, std::memory_order_relaxed);
}

void PlanRingWriter::PublishPlans() {
  RunWritePointHook();
  ring().PublishPlans(first_plan_number_ + sent_plans_.size());
}

bool PlanRingWriter::TryCancelPlan(uint32_t plan_number) {
  const uint32_t index = plan_number - first_plan_number_;
  RunWritePointHook();
  if (index >= sent_plans_.size() || sent_plans_[index].is_complete) return false;
  int32_t state = kPending;
  // A previous server may have cancelled the plan and crashed before it journaled the cancellation.
  if (!ring().entry(plan_number).state.compare_exchange_strong(state, kCancelled) &&
      state != kCancelled) {
    return false;
  }
  sent_plans_[index].is_complete = true;
  return true;
}

std::optional<PlanRingWriter::Completion> PlanRingWriter::TakeCompletion(bool has_process_exited) {
  while (completed_count_ < sent_plans_.size() && sent_plans_[completed_count_].is_complete) {
    ++completed_count_;
  }
  if (completed_count_ == sent_plans_.size()) return std::nullopt;
  const PlanRing::Entry& entry = ring().entry(first_plan_number_ + completed_count_);
  const int32_t state = entry.state;
  if (!IsTerminalState(state) && (!has_process_exited || CanWorkOutliveProcess())) {
    return std::nullopt;
  }
  SentPlan& plan = sent_plans_[completed_count_++];
  plan.is_complete = true;
  absl::Status status = ErrorFlagStatus(entry.error_flag);
  if ((status.ok() || IsUnrotatedKeysError(status)) && state != kFinished) {
    status = IsTerminalState(state) ? Aborted("worker %d reported a failure", info_.id())
                                    : MakeWorkerDetachedError(info_.id());
  }
  return Completion{plan.step_id, info_.id(), std::move(status)};
}

void PlanRingWriter::RequestMappingVersion(uint32_t version) {
  ring().requested_mapping_version = version;
  if (GetMappedVersion() < version) ring().NotifyMappingVersion();
}

void PlanRingWriter::CloseRing() {
  RunWritePointHook();
  ring().closed = 1;
  PublishPlans();
}

void PlanRingWriter::CloseRing(const Fd& ring_fd) {
  const auto header = GetCpuDevice().MapChunks({&ring_fd, 1}, sizeof(PlanRing), sizeof(PlanRing));
  RunWritePointHook();
  if (header.ok()) header->as<PlanRing>()->closed = 1;
}

}  // namespace kvkeep
