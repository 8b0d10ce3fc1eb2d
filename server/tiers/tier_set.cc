#include "server/tiers/tier_set.h"

#include <algorithm>

#include "kernels/base/byte_size.h"
#include "kernels/base/quote.h"
#include "kernels/base/status_macros.h"
#include "server/base/log.h"
#include "server/tiers/host_backend.h"

namespace kvkeep {
namespace {

constexpr int64_t kMaxTierPages = 1 << 26;  // A TierIndex of this size uses about 10 GB.

// Maps errno-derived codes to kFailedPrecondition. A client would interpret the original codes as
// an invalid request or an unavailable daemon.
absl::Status ToCallerError(const absl::Status& status) {
  if (status.ok() || IsInterrupted(status) || absl::IsResourceExhausted(status)) return status;
  return absl::FailedPreconditionError(status.message());
}

absl::StatusOr<int64_t> QueryFileSystemBytes(const DiskTierLocation& location) {
  absl::StatusOr<int64_t> bytes = DiskExecutor().RunJobForValue<int64_t>(
      kDiskReadTimeout, [location] { return location.GetFileSystemBytes(); });
  return IsInterrupted(bytes.status()) ? AnnotateStatus(bytes.status(), location.GetDisplayName())
                                       : bytes;
}

absl::StatusOr<int32_t> ParseTierPageCount(const char* field, const std::string& size,
                                           const char* resource_name, int64_t total_bytes,
                                           int64_t slot_bytes) {
  const absl::StatusOr<int64_t> bytes = ParseSize(size, total_bytes);
  KVKEEP_RETURN_IF_ERROR(AnnotateStatus(bytes.status(), field));
  if (*bytes > total_bytes) {
    return ResourceExhausted("%s is %s, more than the %s of %s", field, FormatSize(*bytes),
                             FormatSize(total_bytes), resource_name);
  }
  const int64_t page_count = *bytes / slot_bytes;
  if (page_count < 1 || page_count > kMaxTierPages) {
    return InvalidArgument("%s is %s, which is %d pages of %s; a tier has 1 to %d pages", field,
                           FormatSize(*bytes), page_count, FormatSize(slot_bytes), kMaxTierPages);
  }
  return static_cast<int32_t>(page_count);
}

}  // namespace

absl::Status ResolveTierSizes(const v1::PoolSpec& spec, std::optional<int64_t> capacity_bytes,
                              v1::StoredPool& pool) {
  const int64_t page_bytes = pool.info().page_bytes() * pool.info().devices_size();
  if (!spec.host_size().empty()) {
    KVKEEP_ASSIGN_OR_RETURN(const Device::MemoryUsage memory_usage,
                            GetCpuDevice().GetMemoryUsage());
    KVKEEP_ASSIGN_OR_RETURN(
        const int32_t page_count,
        ParseTierPageCount("host_size", spec.host_size(), "host memory",
                           capacity_bytes.value_or(memory_usage.total_bytes), page_bytes));
    pool.set_host_pages(page_count);
  }
  if (spec.disk_dir().empty() != spec.disk_size().empty()) {
    return InvalidArgument("a disk tier needs both disk_dir and disk_size; only %s is set",
                           spec.disk_dir().empty() ? "disk_size" : "disk_dir");
  }
  if (spec.disk_dir().empty()) return absl::OkStatus();
  if (spec.disk_dir()[0] != '/' || spec.disk_dir().contains('\0')) {
    return InvalidArgument("disk_dir is \"%s\", not an absolute path", EscapePath(spec.disk_dir()));
  }
  const DiskTierLocation location = {spec.disk_dir(), pool.info().name()};
  KVKEEP_ASSIGN_OR_RETURN(const int64_t file_system_bytes,
                          capacity_bytes ? *capacity_bytes : QueryFileSystemBytes(location));
  KVKEEP_ASSIGN_OR_RETURN(
      const int32_t page_count,
      ParseTierPageCount("disk_size", spec.disk_size(), "its file system", file_system_bytes,
                         DiskFiles::ComputeSlotBytes(page_bytes)));
  pool.set_disk_dir(spec.disk_dir());
  pool.set_disk_pages(page_count);
  return absl::OkStatus();
}

absl::StatusOr<std::unique_ptr<TierSet>> TierSet::Create(const Options& options,
                                                         StoreEntries* entries) {
  const v1::StoredPool& descriptor = options.descriptor;
  for (const int32_t count : {descriptor.host_pages(), descriptor.disk_pages()}) {
    if (count < 0 || count > kMaxTierPages) {
      return absl::DataLossError(absl::StrFormat(
          "the stored tier size is corrupt: got %d pages, expected 0 to %d", count, kMaxTierPages));
    }
  }
  std::unique_ptr<TierSet> tiers(new TierSet(options));
  if (descriptor.host_pages() > 0) {
    const std::string name = options.entry_name + "/host";
    const absl::Status open_status =
        tiers->OpenHostTier(options, name, entries ? std::move((*entries)[name]) : StoreEntry());
    if (entries == nullptr) KVKEEP_RETURN_IF_ERROR(open_status);
    if (!open_status.ok()) {
      // Drops are not applied to a host tier that failed to open, so a later server must not
      // recover its memory.
      options.store.RemoveEntry(name);
      LogWarning("pool %s continues without its host tier: %s", descriptor.info().name(),
                 open_status.message());
      tiers->host_error_ = open_status;
    }
  }
  if (descriptor.disk_pages() > 0) {
    const std::string invalidation_name = options.entry_name + "/disk-void";
    tiers->disk_.emplace(
        DiskTier::Options{
            .location = {descriptor.disk_dir(), descriptor.info().name()},
            .slot_count = descriptor.disk_pages(),
            .eviction = options.eviction,
            .invalidation_entry_name =
                entries != nullptr && entries->contains(invalidation_name) ? invalidation_name : "",
            .is_recovered = entries != nullptr,
            .on_open = options.on_disk_open},
        options.pages, tiers->drop_log_, options.store);
    if (entries == nullptr) {
      const absl::Status open_status = tiers->disk_->OpenTier(IsNeverCancelled);
      if (!IsDiskFull(open_status)) KVKEEP_RETURN_IF_ERROR(ToCallerError(open_status));
    }
  }
  return tiers;
}

TierSet::TierSet(const Options& options)
    : page_bytes_(options.pages.page_bytes()),
      has_peers_(options.has_peers),
      drop_log_(options.drop_log_directory, options.descriptor.info().name()) {}

absl::Status TierSet::OpenHostTier(const Options& options, const std::string& entry_name,
                                   StoreEntry entry) {
  KVKEEP_ASSIGN_OR_RETURN(std::unique_ptr<StorageBackend> backend,
                          OpenHostBackend(options.pages, options.descriptor.host_pages(),
                                          std::move(entry), options.store, entry_name));
  auto tier = std::make_unique<Tier>(std::move(backend), options.pages.identity,
                                     options.pages.geometry.page_count - 1, options.eviction);
  KVKEEP_RETURN_IF_ERROR(tier->StartWriter());
  host_ = std::move(tier);
  return absl::OkStatus();
}

bool TierSet::ContainsKey(const PageKey& key) const {
  return (host_ && host_->ContainsKey(key)) ||
         (disk_ && disk_->tier() && disk_->tier()->ContainsKey(key));
}

void TierSet::LoadPages(absl::Span<PageLoad> pages, CancelCheck is_cancelled) {
  if (host_) host_->LoadPages(pages, is_cancelled);
  if (disk_ && disk_->tier()) disk_->tier()->LoadPages(pages, is_cancelled);
}

absl::StatusOr<uint64_t> TierSet::LogDrop(std::optional<ScopeTag> scope, CancelCheck is_cancelled) {
  if (has_peers_ && scope) {  // Creates the log if the pool has no disk tier.
    KVKEEP_RETURN_IF_ERROR(
        ToCallerError(drop_log_.FindEarlierDropTime(*scope, is_cancelled).status()));
  }
  absl::StatusOr<uint64_t> epoch = drop_log_.AppendDrop(scope, is_cancelled);
  return epoch.ok() ? epoch : ToCallerError(epoch.status());
}

absl::Status TierSet::DropPages(std::optional<ScopeTag> scope, uint64_t epoch, int64_t& page_count,
                                CancelCheck is_cancelled) {
  const int64_t host_page_count = host_ ? host_->DropPages(scope, epoch) : 0;
  int64_t disk_page_count = 0;
  absl::Status status;
  if (disk_) {
    status =
        disk_->location().RedactPath(disk_->DropPages(scope, epoch, disk_page_count, is_cancelled));
  }
  if (host_) status.Update(host_->WaitForDrops(is_cancelled));
  page_count = std::max(host_page_count, disk_page_count);
  return ToCallerError(status);
}

absl::Status TierSet::SyncTiers(CancelCheck is_cancelled) {
  absl::Status status = host_ ? host_->SyncPages(is_cancelled) : host_error_;
  if (disk_) status.Update(disk_->location().RedactPath(disk_->SyncPages(is_cancelled)));
  return ToCallerError(status);
}

void TierSet::StopTiers() {
  if (host_) host_->StopWriter();
  if (disk_) disk_->StopTier();
}

absl::Status TierSet::DeleteFiles() {
  StopTiers();
  if (!disk_) return absl::OkStatus();
  const absl::Status removal_status = disk_->RemoveFiles(IsNeverCancelled);
  // Logging a drop of all scopes invalidates the pages in any remaining files, including files on
  // an unmounted disk.
  if (!removal_status.ok() || disk_->MayHaveAbsentFiles()) {
    LogDrop(std::nullopt, IsNeverCancelled).IgnoreError();
  }
  if (removal_status.ok()) return removal_status;
  return ToCallerError(
      AnnotateStatus(removal_status, "cannot remove " + disk_->location().GetDisplayName()));
}

void TierSet::DeleteFilesIfEmpty() {
  if (disk_ && disk_->tier() && disk_->GetStatus().stored() == 0) DeleteFiles().IgnoreError();
}

void TierSet::FillStatus(v1::PoolStatus& status) const {
  if (host_) {
    *status.add_tiers() = host_->GetStatus();
  } else if (!host_error_.ok()) {
    v1::TierStatus& host = *status.add_tiers();
    host.set_name("host");
    host.set_page_bytes(page_bytes_);
    host.set_problem(std::string(host_error_.message()));
  }
  if (disk_) *status.add_tiers() = disk_->GetStatus();
}

}  // namespace kvkeep
