#include "server/tiers/disk_tier.h"

#include <algorithm>
#include <utility>

#include "absl/cleanup/cleanup.h"
#include "kernels/base/status_macros.h"
#include "server/base/log.h"
#include "server/tiers/disk_backend.h"

namespace kvkeep {
namespace {

constexpr absl::Duration kReopenDelay = absl::Seconds(1);
// A concurrent OpenTier has its own timeouts, but the largest index takes minutes to load.
constexpr absl::Duration kConcurrentOpenTimeout = absl::Minutes(10);

}  // namespace

absl::Status RemoveUnlockedDiskFiles(const DiskTierLocation& location, absl::Duration timeout) {
  return DiskExecutor().RunJob(timeout, [location] { return location.RemoveUnlockedFiles(); });
}

DiskTier::DiskTier(Options options, const PoolPages& pages, DropLog& drop_log, Store& store)
    : options_(std::move(options)), pages_(pages), drop_log_(drop_log), store_(store) {}

DiskTier::~DiskTier() {
  StopTier();
  const absl::MutexLock lock(&mutex_);
  owned_tier_ = nullptr;
  executor_.ReleaseInBackground(std::move(files_));
}

void DiskTier::StopTier() {
  is_stopping_ = true;
  opener_.StopThreads();
  {
    const absl::MutexLock lock(&mutex_);
    const auto is_idle = [this] {
      mutex_.AssertReaderHeld();
      return !is_opening_;
    };
    mutex_.AwaitWithTimeout(absl::Condition(&is_idle), kDiskMetadataTimeout);
  }
  if (tier() != nullptr) tier()->StopWriter();
}

absl::Status DiskTier::OpenTier(CancelCheck is_cancelled) {
  const auto should_stop = [&] { return is_stopping_ || is_cancelled(); };
  const auto is_idle = [this] {
    mutex_.AssertReaderHeld();
    return !is_opening_;
  };
  {
    const absl::MutexLock lock(&mutex_);
    KVKEEP_RETURN_IF_ERROR(
        WaitUntil(mutex_, is_idle, absl::Now(), kConcurrentOpenTimeout, should_stop));
    if (tier() != nullptr) return absl::OkStatus();
    if (should_stop())
      return absl::CancelledError("opening " + location().GetDisplayName() + " was cancelled");
    is_opening_ = true;
  }
  const absl::Status open_status = OpenFiles(should_stop);
  absl::Status status = AnnotateStatus(open_status, location().GetDisplayName());
  open_status.ForEachPayload(
      [&](absl::string_view name, const absl::Cord& payload) { status.SetPayload(name, payload); });
  const absl::MutexLock lock(&mutex_);
  is_opening_ = false;
  if (absl::IsCancelled(status)) return status;
  if (!status.ok() && open_status_ != status) LogWarning("cannot open %s", status.message());
  open_status_ = status;
  return status;
}

absl::Status DiskTier::OpenFiles(CancelCheck is_cancelled) {
  KVKEEP_ASSIGN_OR_RETURN(DiskFiles::OpenResult open_result,
                          executor_.RunJobForValue<DiskFiles::OpenResult>(
                              kDiskMetadataTimeout,
                              [tier_location = location(),
                               slot_bytes = DiskFiles::ComputeSlotBytes(pages_.page_bytes()),
                               slot_count = options_.slot_count] {
                                return DiskFiles::Open(tier_location, slot_bytes, slot_count);
                              },
                              is_cancelled));
  std::shared_ptr<const DiskFiles> files = open_result.files;
  const uint64_t epoch = open_result.drop_epoch;
  if (!open_result.is_new) found_earlier_files_ = true;
  absl::Cleanup close_files = [&, is_empty = std::ranges::none_of(open_result.slot_table,
                                                                  &SlotEntry::entry_checksum)] {
    if (is_empty) {  // Empty files would only waste their reserved space.
      executor_.RunJob(
                   kDiskMetadataTimeout, [files] { return files->RemoveFiles(); }, is_cancelled)
          .IgnoreError();
    }
    executor_.ReleaseInBackground(std::move(files));
  };
  KVKEEP_ASSIGN_OR_RETURN(
      std::unique_ptr<StorageBackend> backend,
      CreateDiskBackend(pages_, location(), std::move(open_result), options_.slot_count));
  auto tier = std::make_unique<Tier>(std::move(backend), pages_.identity,
                                     pages_.geometry.page_count - 1, options_.eviction);
  KVKEEP_RETURN_IF_ERROR(tier->StartWriter());
  if (!options_.invalidation_entry_name.empty()) {
    tier->DropPages(std::nullopt, DropLog::kNoEpoch);
    KVKEEP_RETURN_IF_ERROR(tier->WaitForDrops(is_cancelled));
    store_.RemoveEntry(options_.invalidation_entry_name);
  }
  KVKEEP_RETURN_IF_ERROR(ApplyLoggedDropsAndPublish(tier, epoch, is_cancelled));
  std::move(close_files).Cancel();
  {
    const absl::MutexLock lock(&mutex_);
    files_ = std::move(files);
  }
  options_.on_open(*this->tier());
  return absl::OkStatus();
}

// A drop is logged before it increments `drop_count_`. A concurrent drop is therefore returned by
// CreateOrReadLog, or changes `drop_count_` and causes another iteration, or runs after `tier_` is
// set.
absl::Status DiskTier::ApplyLoggedDropsAndPublish(std::unique_ptr<Tier>& tier, uint64_t epoch,
                                                  CancelCheck is_cancelled) {
  for (std::optional<uint64_t> applied_count;;) {
    {
      const absl::MutexLock lock(&mutex_);
      if (std::exchange(applied_count, drop_count_) == drop_count_) {
        owned_tier_ = std::move(tier);
        tier_ = owned_tier_.get();
        return absl::OkStatus();
      }
    }
    KVKEEP_ASSIGN_OR_RETURN(const std::vector<DropLog::Drop> drops,
                            drop_log_.CreateOrReadLog(is_cancelled));
    for (const DropLog::Drop& drop : drops) {
      const int64_t page_count = drop.epoch > epoch ? tier->DropPages(drop.scope, drop.epoch) : 0;
      const absl::MutexLock lock(&mutex_);
      if (page_count > 0) last_logged_drop_ = {drop.epoch, page_count};
    }
  }
}

void DiskTier::OpenInBackground() {
  const bool is_started = opener_.SubmitTask([this] {
    // A previous server that is blocked in disk I/O holds the files' lock until that I/O has ended.
    absl::Status status;
    do {
      status = OpenTier(IsNeverCancelled);
    } while ((absl::IsDeadlineExceeded(status) || absl::IsAborted(status)) &&
             opener_.SleepUnlessStopped(kReopenDelay));
  });
  if (is_started) return;
  const absl::MutexLock lock(&mutex_);
  open_status_ = ResourceExhausted("cannot start a thread to open %s", location().GetDisplayName());
}

void DiskTier::WaitForFirstOpen(absl::Time deadline) {
  const absl::MutexLock lock(&mutex_);
  const auto has_ended = [this] {
    mutex_.AssertReaderHeld();
    return open_status_.has_value();
  };
  mutex_.AwaitWithDeadline(absl::Condition(&has_ended), deadline);
}

absl::Status DiskTier::DropPages(std::optional<ScopeTag> scope, uint64_t epoch, int64_t& page_count,
                                 CancelCheck is_cancelled) {
  {
    const absl::MutexLock lock(&mutex_);
    ++drop_count_;
  }
  absl::Status status = OpenTier(is_cancelled);
  if (tier() != nullptr) {
    page_count = tier()->DropPages(scope, epoch);
    status = tier()->WaitForDrops(is_cancelled);
    const absl::MutexLock lock(&mutex_);
    if (last_logged_drop_.first == epoch) page_count += last_logged_drop_.second;
  }
  if (status.ok() && epoch == DropLog::kNoEpoch && MayHaveAbsentFiles()) {
    return FailedPrecondition(
        "the previous server's files for %s are missing, and there is no drop log; set "
        "STATE_DIRECTORY to a writable directory",
        location().GetDisplayName());
  }
  // After a timeout or at a resource limit the files are intact, and the caller can retry.
  if (status.ok() || IsInterrupted(status) ||
      (tier() == nullptr && absl::IsResourceExhausted(status) && !IsDiskFull(status))) {
    return status;
  }
  const absl::Status removal_status = RemoveFiles(is_cancelled);
  if (removal_status.ok() || (absl::IsNotFound(removal_status) && epoch != DropLog::kNoEpoch)) {
    return absl::OkStatus();
  }
  return FailedPrecondition("%s; removing its files failed too: %s", status.message(),
                            removal_status.message());
}

absl::Status DiskTier::SyncPages(CancelCheck is_cancelled) {
  KVKEEP_RETURN_IF_ERROR(OpenTier(is_cancelled));
  KVKEEP_RETURN_IF_ERROR(CheckFilesNotRemoved());
  return tier()->SyncPages(is_cancelled);
}

absl::Status DiskTier::RemoveFiles(CancelCheck is_cancelled) {
  std::shared_ptr<const DiskFiles> files;
  {
    const absl::MutexLock lock(&mutex_);
    if (are_open_files_removed_) return absl::OkStatus();
    files = files_;
  }
  KVKEEP_RETURN_IF_ERROR(executor_.RunJob(
      kDiskMetadataTimeout,
      [files, tier_location = location()] {
        return files ? files->RemoveFiles() : tier_location.RemoveUnlockedFiles();
      },
      is_cancelled));
  const absl::MutexLock lock(&mutex_);
  are_open_files_removed_ |= files != nullptr;
  return absl::OkStatus();
}

absl::Status DiskTier::CheckFilesNotRemoved() const {
  const absl::MutexLock lock(&mutex_);
  if (!are_open_files_removed_) return absl::OkStatus();
  return FailedPrecondition(
      "%s could not record a drop and its files were removed, so its pages are lost when this "
      "server exits",
      location().GetDisplayName());
}

v1::TierStatus DiskTier::GetStatus() const {
  v1::TierStatus status;
  if (tier() != nullptr) {
    status = tier()->GetStatus();
    if (const absl::Status removal_status = CheckFilesNotRemoved(); !removal_status.ok()) {
      status.set_problem(std::string(removal_status.message()));
    }
    return status;
  }
  status.set_name("disk");
  status.set_page_bytes(pages_.page_bytes());
  const absl::MutexLock lock(&mutex_);
  status.set_problem(open_status_ ? std::string(open_status_->message())
                                  : location().GetDisplayName() + " is still being opened");
  return status;
}

}  // namespace kvkeep
