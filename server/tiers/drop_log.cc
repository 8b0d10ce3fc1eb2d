#include "server/tiers/drop_log.h"

#include <sys/file.h>
#include <sys/stat.h>
#include <xxhash.h>

#include <cstdlib>
#include <filesystem>

#include "absl/strings/escaping.h"
#include "absl/strings/str_cat.h"
#include "kernels/base/quote.h"
#include "server/base/log.h"
#include "server/tiers/disk_files.h"
#include "server/tiers/file_io.h"

namespace kvkeep {
namespace {

constexpr char kDropLogName[] = "the drop log";
// A full log is compacted to one drop of all scopes, which affects only files that missed a drop.
constexpr int64_t kMaxDropRecords = 1 << 16;

// The on-disk record, little-endian. docs/design/formats.md describes the format.
struct DropRecord {
  uint64_t epoch : 63 = 0;
  uint64_t all_scopes : 1 = false;
  ScopeTag scope = {};
};

static_assert(sizeof(DropRecord) == 16);

bool IsLogAbsent(const std::string& path) {
  struct stat file = {};
  return stat(path.c_str(), &file) != 0 && (errno == ENOENT || errno == ENOTDIR || errno == EACCES);
}

// Ignores a partial record at the end of the file, which was never acknowledged.
absl::StatusOr<int64_t> CountDropRecords(const Fd& fd) {
  struct stat file = {};
  if (!fd.valid() || fstat(fd.get(), &file) != 0) return MakeErrnoError(kDropLogName);
  return file.st_size / sizeof(DropRecord);
}

absl::StatusOr<std::vector<DropRecord>> ReadDropRecords(const Fd& fd, int64_t begin, int64_t end) {
  std::vector<DropRecord> records(end - begin);
  KVKEEP_RETURN_IF_ERROR(
      TransferFileBytes(pread, fd, kDropLogName, reinterpret_cast<char*>(records.data()),
                        records.size() * sizeof(DropRecord), begin * sizeof(DropRecord)));
  return records;
}

absl::Status WriteDropRecord(const Fd& fd, int64_t index, const DropRecord& record) {
  KVKEEP_RETURN_IF_ERROR(TransferFileBytes(pwrite, fd, kDropLogName,
                                           reinterpret_cast<const char*>(&record), sizeof(record),
                                           index * sizeof(record)));
  return SyncFileData(fd);
}

absl::Status CreateDropLog(const std::string& directory, const std::string& path) {
  std::error_code error;
  std::filesystem::create_directories(directory, error);
  if (error) return absl::ErrnoToStatus(error.value(), "mkdir");
  const Fd fd(open(path.c_str(), O_RDWR | O_CREAT | O_NOFOLLOW | O_CLOEXEC, 0600));
  return fd.valid() ? SyncDirectory(directory) : MakeErrnoError("open");
}

absl::StatusOr<std::vector<DropLog::Drop>> ReadDrops(const std::string& directory,
                                                     const std::string& path) {
  std::vector<DropLog::Drop> drops;
  if (IsLogAbsent(path)) {
    const absl::Status create_status = CreateDropLog(directory, path);
    if (absl::IsResourceExhausted(create_status))
      return AnnotateStatus(create_status, kDropLogName);
    if (!create_status.ok()) {
      LogWarning("cannot create the drop log %s (%s); set STATE_DIRECTORY to a writable directory",
                 EscapePath(path), create_status.message());
    }
    return drops;
  }
  const Fd fd(open(path.c_str(), O_RDONLY | O_NOFOLLOW | O_CLOEXEC));
  KVKEEP_ASSIGN_OR_RETURN(const int64_t record_count, CountDropRecords(fd));
  KVKEEP_ASSIGN_OR_RETURN(const auto records,
                          ReadDropRecords(fd, 0, std::min(record_count, kMaxDropRecords)));
  for (const DropRecord& record : records) {
    drops.push_back({record.epoch, record.all_scopes ? std::nullopt : std::optional(record.scope)});
  }
  return drops;
}

absl::StatusOr<uint64_t> AppendDropRecord(const std::string& path, std::optional<ScopeTag> scope) {
  if (IsLogAbsent(path)) return DropLog::kNoEpoch;
  const Fd fd(open(path.c_str(), O_RDWR | O_NOFOLLOW | O_CLOEXEC));
  // A delayed write of a previous server that is blocked in disk I/O must not overwrite this
  // record.
  if (fd.valid()) TEMP_FAILURE_RETRY(flock(fd.get(), LOCK_EX));
  KVKEEP_ASSIGN_OR_RETURN(int64_t record_count, CountDropRecords(fd));
  KVKEEP_ASSIGN_OR_RETURN(
      const auto last_records,
      ReadDropRecords(fd, std::max<int64_t>(record_count - 1, 0), record_count));
  const uint64_t last_epoch =
      last_records.empty() ? DropLog::kNoEpoch : uint64_t{last_records[0].epoch};
  if (record_count >= kMaxDropRecords) {
    KVKEEP_RETURN_IF_ERROR(WriteDropRecord(fd, 0, {.epoch = last_epoch, .all_scopes = true}));
    record_count = 1;
    if (ftruncate(fd.get(), sizeof(DropRecord)) != 0) return MakeErrnoError(kDropLogName);
  }
  // Using the clock keeps epochs increasing when files come from another daemon or the log is lost.
  const uint64_t epoch = std::max<uint64_t>(last_epoch + 1, absl::GetCurrentTimeNanos());
  KVKEEP_RETURN_IF_ERROR(
      WriteDropRecord(fd, record_count, {epoch, !scope, scope.value_or(ScopeTag{})}));
  return epoch;
}

// Adds kDropLogName to the message of a timeout or a cancellation. Other error messages already
// contain the name.
template <typename Value>
absl::StatusOr<Value> AnnotateInterruption(absl::StatusOr<Value> result) {
  if (IsInterrupted(result.status())) return AnnotateStatus(result.status(), kDropLogName);
  return result;
}

}  // namespace

std::string GetDropLogDirectory(const std::string& runtime_dir) {
  const std::string normalized_runtime_dir =
      (std::filesystem::path(runtime_dir) / "").lexically_normal().parent_path().string();
  for (const auto& [variable, suffix] : {std::pair("STATE_DIRECTORY", ""),
                                         {"CACHE_DIRECTORY", ""},
                                         {"XDG_STATE_HOME", "/kvkeep"},
                                         {"HOME", "/.local/state/kvkeep"}}) {
    const char* const value = std::getenv(variable);
    if (value == nullptr || value[0] != '/') continue;
    return absl::StrCat(
        value, suffix, "/drops-",
        absl::Hex(XXH3_64bits(normalized_runtime_dir.data(), normalized_runtime_dir.size()),
                  absl::kZeroPad16));
  }
  return "";
}

DropLog::DropLog(std::string directory, const std::string& pool_name)
    : directory_(std::move(directory)), path_(absl::StrCat(directory_, "/", pool_name, ".drops")) {}

absl::StatusOr<std::vector<DropLog::Drop>> DropLog::CreateOrReadLog(CancelCheck is_cancelled) {
  if (directory_.empty()) return std::vector<Drop>();
  return AnnotateInterruption(executor_.RunJobForValue<std::vector<Drop>>(
      kDiskMetadataTimeout,
      [directory = directory_, path = path_] { return ReadDrops(directory, path); }, is_cancelled));
}

absl::StatusOr<absl::Time> DropLog::FindEarlierDropTime(ScopeTag scope, CancelCheck is_cancelled) {
  while (true) {
    {
      const absl::MutexLock lock(&mutex_);
      if (earlier_epochs_) {
        const auto entry = earlier_epochs_->find(scope);
        if (entry == earlier_epochs_->end()) return absl::InfinitePast();
        return absl::FromUnixNanos(static_cast<int64_t>(entry->second));
      }
    }
    KVKEEP_ASSIGN_OR_RETURN(const std::vector<Drop> drops, CreateOrReadLog(is_cancelled));
    const absl::MutexLock lock(&mutex_);
    earlier_epochs_.emplace();
    for (const Drop& drop : drops) {
      if (drop.scope) (*earlier_epochs_)[*drop.scope] = drop.epoch;
    }
  }
}

absl::StatusOr<uint64_t> DropLog::AppendDrop(std::optional<ScopeTag> scope,
                                             CancelCheck is_cancelled) {
  if (directory_.empty()) return kNoEpoch;
  return AnnotateInterruption(executor_.RunJobForValue<uint64_t>(
      kDiskMetadataTimeout, [path = path_, scope] { return AppendDropRecord(path, scope); },
      is_cancelled));
}

}  // namespace kvkeep
