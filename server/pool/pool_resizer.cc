#include "server/pool/pool_resizer.h"

#include <algorithm>
#include <utility>
#include <vector>

#include "absl/time/clock.h"
#include "kernels/base/byte_size.h"
#include "server/base/log.h"
#include "server/pool/page_ref_guard.h"

namespace kvkeep {
namespace {

constexpr absl::Duration kMinResizePollPeriod = absl::Milliseconds(1);
constexpr absl::Duration kMaxResizePollPeriod = absl::Milliseconds(50);
// The period at which the loop retries a failed pass or an incomplete relocation.
constexpr absl::Duration kResizeRetryPeriod = absl::Seconds(1);

std::string GetResizeEntryName(const PoolConfig& config) { return config.entry_name + "/resize"; }

}  // namespace

absl::StatusOr<int32_t> PoolResizer::RecoverTargetCapacity(const PoolConfig& config,
                                                           StoreEntries& entries) {
  const std::string entry_name = GetResizeEntryName(config);
  if (!entries.contains(entry_name)) return config.descriptor.initial_capacity_pages();
  v1::StoredResize stored;
  KVKEEP_RETURN_IF_ERROR(TakeEntry(entries, entry_name, stored).status());
  return stored.target_pages();
}

PoolResizer::PoolResizer(const PoolConfig& config, JournaledState& state, PoolMemory& memory,
                         TakeoverTable* takeover_table, int32_t target_pages)
    : config_(config),
      state_(state),
      memory_(memory),
      takeover_table_(takeover_table),
      target_pages_(target_pages) {
  PoolMemory::MappingStatus mapping = memory_.GetMappingStatus(target_pages);
  const absl::MutexLock lock(&state_.state_mutex());
  PublishMappingStatus(std::move(mapping));
  PublishUsablePageCount(state_.pool_state().cache().GetStats().usable_pages);
}

absl::StatusOr<int32_t> PoolResizer::ParseTargetPages(const std::string& size,
                                                      int32_t page_count) const {
  const v1::PoolInfo& info = config_.info();
  if (!info.elastic()) {
    return FailedPrecondition("pool %s cannot be resized: it was created without a max_size",
                              info.name());
  }
  if (size.empty() == (page_count == 0)) {
    return InvalidArgument("a resize requires exactly one of `size` and `pages`; got %s",
                           size.empty() ? "neither" : "both");
  }
  int64_t target_pages = page_count;
  if (!size.empty()) {
    KVKEEP_ASSIGN_OR_RETURN(const Device::MemoryUsage usage,
                            memory_.shards()[0].executor.device().GetMemoryUsage());
    KVKEEP_ASSIGN_OR_RETURN(const int64_t bytes, ParseSize(size, usage.total_bytes));
    // The capacity excludes the padding page.
    target_pages = std::max<int64_t>(bytes / info.page_bytes() - 1, 0);
  }
  if (target_pages < info.groups() || target_pages >= info.pages()) {
    return OutOfRange("the capacity of pool %s must be from %d to %d pages (%s to %s); got %d",
                      info.name(), info.groups(), info.pages() - 1,
                      FormatSize((info.groups() + 1) * info.page_bytes()),
                      FormatSize(info.pages() * info.page_bytes()), target_pages);
  }
  return static_cast<int32_t>(target_pages);
}

absl::Status PoolResizer::RequestResize(const std::string& size, int32_t page_count) {
  const std::string& pool_name = config_.info().name();
  KVKEEP_ASSIGN_OR_RETURN(const int32_t target_pages, ParseTargetPages(size, page_count));
  const absl::MutexLock lock(&resize_mutex_);
  if (!resize_thread_.has_thread()) StartResizeLoop();
  if (!resize_thread_.has_thread()) {
    return ResourceExhausted("pool %s cannot start a thread to resize", pool_name);
  }
  const int32_t previous_target_pages = target_pages_;
  const absl::Status status = SetTargetCapacity(target_pages);
  if (status.ok()) {
    LogInfo("resizing pool %s to %d pages", pool_name, target_pages);
  } else if (target_pages > previous_target_pages) {
    // A growth fails before any page uses the new chunks, so it can be rolled back.
    SetTargetCapacity(previous_target_pages).IgnoreError();
  }
  StartResizeLoop();
  return AnnotateStatus(status, "pool " + pool_name);
}

absl::Status PoolResizer::SetTargetCapacity(int32_t page_count) {
  KVKEEP_RETURN_IF_ERROR(GetOpenCacheStats().status());
  v1::StoredResize stored;
  stored.set_target_pages(page_count);
  KVKEEP_RETURN_IF_ERROR(
      config_.store().PutEntry(GetResizeEntryName(config_), stored.SerializeAsString(), {}));
  target_pages_ = page_count;
  return RunResizePass(/*retries_relocation=*/false);
}

void PoolResizer::StartResizeLoop() {
  resize_thread_.SubmitTask([this] { RunResizeLoop(); });
}

// Workers cannot wake this thread, so it polls with exponential backoff while a resize is pending.
void PoolResizer::RunResizeLoop() {
  absl::Time last_relocation_time = absl::Now();
  for (absl::Duration poll_period = kMinResizePollPeriod;;
       poll_period = std::min(poll_period * 2, kMaxResizePollPeriod)) {
    // An indexed page that was not relocated, for lack of free pages or because of a crash, could
    // be hit forever and would then never be released.
    const bool retries_relocation = absl::Now() - last_relocation_time > kResizeRetryPeriod;
    if (retries_relocation) last_relocation_time = absl::Now();
    absl::Status status;
    {
      const absl::MutexLock lock(&resize_mutex_);
      status = RunResizePass(retries_relocation);
      const JournaledState::PollingGuard guard(state_);
      last_error_ = std::string(status.message());
      if (!state_.CheckOpen().ok() || (status.ok() && !GetResizeStatus().pending())) return;
    }
    if (!resize_thread_.SleepUnlessStopped(status.ok() ? poll_period : kResizeRetryPeriod)) return;
  }
}

absl::Status PoolResizer::RunResizePass(bool retries_relocation) {
  const int32_t target_pages = target_pages_;
  KVKEEP_ASSIGN_OR_RETURN(CacheStats stats, GetOpenCacheStats());
  const bool has_pages_above_target =
      target_pages == stats.usable_pages && target_pages < stats.pages.capacity;
  if (target_pages < stats.usable_pages || (retries_relocation && has_pages_above_target)) {
    KVKEEP_RETURN_IF_ERROR(SetCacheCapacity(target_pages));
    KVKEEP_ASSIGN_OR_RETURN(stats, GetOpenCacheStats());
  }

  absl::Status status =
      memory_.ResizeShards(target_pages, /*may_shrink=*/stats.pages.capacity == stats.usable_pages);
  PoolMemory::MappingStatus mapping = memory_.GetMappingStatus(target_pages);
  {
    const JournaledState::PollingGuard guard(state_);
    PublishMappingStatus(std::move(mapping));
    if (!status.ok() || target_pages <= stats.usable_pages ||
        state_.worker_set().CountStaleWorkers(state_.pool_state().worker_table(),
                                              /*include_retired=*/false) > 0) {
      return status;
    }
  }
  // A worker that is added in the meantime has mapped the published version, or is rejected.
  return SetCacheCapacity(target_pages);
}

absl::Status PoolResizer::SetCacheCapacity(int32_t page_count) {
  KVKEEP_ASSIGN_OR_RETURN(PageCopier copier, PageCopier::Create(memory_.pages()));
  v1::Record record;
  record.set_set_capacity(page_count);
  KVKEEP_ASSIGN_OR_RETURN(const Cache::PageRefSet sources, ApplyPageRefRecord(record));
  const PageRefGuard source_refs(state_, sources.id);
  PublishUsablePageCount(page_count);

  // Pages are relocated in batches, so that concurrent steps still find pages to allocate.
  int64_t batch_page_count = std::max(page_count / 8, 1);
  absl::Span<const PageId> remaining_pages = sources.pages;
  while (!remaining_pages.empty() && batch_page_count > 0) {
    // The batch is reversed, because the last page of a read is the first to be evicted.
    const absl::Span<const PageId> next_pages = remaining_pages.subspan(0, batch_page_count);
    const std::vector<PageId> batch(next_pages.rbegin(), next_pages.rend());
    record.Clear();
    record.mutable_acquire_pages()->mutable_pages()->Resize(static_cast<int>(batch.size()), 0);
    const absl::StatusOr<Cache::PageRefSet> destination = ApplyPageRefRecord(record);
    if (!destination.ok()) {
      batch_page_count =
          std::ssize(batch) - GetPageShortfall(destination.status()).value_or(std::ssize(batch));
      continue;
    }
    KVKEEP_RETURN_IF_ERROR(RelocatePages(batch, *destination, copier));
    remaining_pages.remove_prefix(batch.size());
  }
  return absl::OkStatus();
}

absl::Status PoolResizer::RelocatePages(absl::Span<const PageId> source_pages,
                                        const Cache::PageRefSet& destination, PageCopier& copier) {
  const PageRefGuard destination_refs(state_, destination.id);
  KVKEEP_RETURN_IF_ERROR(copier.CopyPagesOnDevice(source_pages, destination.pages));
  v1::Record record;
  v1::Record::RelocatePages& relocation = *record.mutable_relocate_pages();
  relocation.set_read(std::to_underlying(destination.id));
  for (const PageId page : source_pages) relocation.add_pages(ToPageNumber(page));
  const JournaledState::PollingGuard guard(state_);
  return state_.ApplyAndLog(record);
}

absl::StatusOr<Cache::PageRefSet> PoolResizer::ApplyPageRefRecord(const v1::Record& record) {
  const JournaledState::PollingGuard guard(state_);
  return state_.ApplyAndLog<Cache::PageRefSet>(record);
}

absl::StatusOr<CacheStats> PoolResizer::GetOpenCacheStats() {
  const JournaledState::PollingGuard guard(state_);
  KVKEEP_RETURN_IF_ERROR(state_.CheckOpen());
  return state_.pool_state().cache().GetStats();
}

void PoolResizer::PublishUsablePageCount(int32_t page_count) {
  if (takeover_table_ != nullptr) takeover_table_->header().usable_page_count = page_count;
}

void PoolResizer::PublishMappingStatus(PoolMemory::MappingStatus mapping) {
  allocated_shard_bytes_ = mapping.allocated_shard_bytes;
  mapped_capacity_pages_ = mapping.matches_capacity ? target_pages_.load() : 0;
  state_.worker_set().PublishMappingVersions(std::move(mapping.versions));
}

v1::ResizeStatus PoolResizer::GetResizeStatus() const {
  const CacheStats stats = state_.pool_state().cache().GetStats();
  v1::ResizeStatus status;
  status.set_target_pages(target_pages_);
  status.set_pending_pages(stats.pages.capacity - stats.usable_pages);
  status.set_pending_workers(state_.worker_set().CountStaleWorkers(
      state_.pool_state().worker_table(), /*include_retired=*/true));
  status.set_pending(stats.usable_pages != status.target_pages() ||
                     mapped_capacity_pages_ != status.target_pages() ||
                     status.pending_pages() > 0 || status.pending_workers() > 0);
  if (status.pending()) status.set_problem(last_error_);
  return status;
}

void PoolResizer::FillStatus(v1::PoolStatus& status) const {
  state_.state_mutex().AssertHeld();
  status.set_memory_bytes(allocated_shard_bytes_);
  if (config_.info().elastic()) *status.mutable_resize() = GetResizeStatus();
}

}  // namespace kvkeep
