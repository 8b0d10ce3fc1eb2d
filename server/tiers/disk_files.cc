#include "server/tiers/disk_files.h"

#include <fcntl.h>
#include <linux/fs.h>
#include <sys/file.h>
#include <sys/ioctl.h>
#include <sys/stat.h>
#include <sys/statvfs.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <filesystem>

#include "absl/strings/cord.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/strip.h"
#include "kernels/base/quote.h"
#include "kernels/base/status_macros.h"
#include "kernels/device/device.h"
#include "server/keeper/lock_file.h"
#include "server/tiers/file_io.h"

namespace kvkeep {
namespace {

constexpr int64_t kBlockBytes = 4096;
constexpr int64_t kAllocationStepBytes = 1 << 30;
constexpr char kMagic[] = "kvkeep disk tier, format ";
constexpr char kDiskFullPayload[] = "kvkeep/disk-full";
constexpr char kIndexName[] = "index file";
constexpr char kPagesName[] = "pages file";
// The timeout for locking the index file. A deleted pool of this process holds the lock until it
// has closed its files, which it does asynchronously.
constexpr absl::Duration kLockTimeout = absl::Milliseconds(500);

struct IndexHeader {
  std::array<char, 56> text = {};
  uint64_t drop_epoch = 0;
};

static_assert(sizeof(IndexHeader) == sizeof(SlotEntry));

std::string GetTierFilePath(const DiskTierLocation& location, const char* extension) {
  return absl::StrCat(location.directory, "/kvkeep-", location.pool_name, ".", extension);
}

absl::Status MakeDiskFullError() {
  absl::Status status =
      absl::ResourceExhaustedError("cannot allocate the tier's files: the disk is full");
  status.SetPayload(kDiskFullPayload, absl::Cord());
  return status;
}

absl::Status MakeAllocationError(absl::string_view operation) {
  return errno == ENOSPC || errno == EDQUOT ? MakeDiskFullError() : MakeErrnoError(operation);
}

absl::StatusOr<Fd> OpenPrivateFile(const std::string& path) {
  const std::string name = EscapePath(path);
  Fd fd(open(path.c_str(), O_RDWR | O_CREAT | O_NOFOLLOW | O_CLOEXEC, 0600));
  struct stat file = {};
  if (!fd.valid() || fstat(fd.get(), &file) != 0) return MakeAllocationError(name);
  if (!S_ISREG(file.st_mode) || file.st_uid != geteuid() || file.st_nlink != 1) {
    return PermissionDenied(
        "%s must be a regular file with owner %d and 1 hard link; got mode %o, owner %d and %d "
        "links",
        name, geteuid(), file.st_mode, file.st_uid, file.st_nlink);
  }
  if (fchmod(fd.get(), 0600) != 0) return MakeErrnoError(name);
  return fd;
}

// With copy-on-write, overwriting a slot allocates new space, which invalidates the reservation.
// btrfs accepts the flag only for an empty file, and most other file systems reject it.
void DisableCopyOnWrite(const Fd& fd) {
  int flags = 0;
  if (ioctl(fd.get(), FS_IOC_GETFLAGS, &flags) != 0) return;
  flags |= FS_NOCOW_FL;
  ioctl(fd.get(), FS_IOC_SETFLAGS, &flags);
}

absl::Status LockIndexFile(const Fd& index) {
  const absl::Time deadline = absl::Now() + kLockTimeout;
  while (flock(index.get(), LOCK_EX | LOCK_NB) != 0) {
    if (errno != EWOULDBLOCK) return MakeErrnoError("locking the index file");
    if (absl::Now() > deadline) {
      return Aborted(
          "the index file is locked by another daemon with a pool of this name, or by a server "
          "that has not exited");
    }
    absl::SleepFor(absl::Milliseconds(5));
  }
  return absl::OkStatus();
}

// Sets the file's size and preallocates it, so that later writes cannot fail for lack of space.
// Preallocation is skipped on file systems that do not support it.
absl::Status ReserveFileSpace(const Fd& fd, int64_t bytes) {
  if (ftruncate(fd.get(), bytes) != 0) {
    return MakeAllocationError(absl::StrFormat("resizing a file to %d bytes", bytes));
  }
  for (int64_t offset = 0; offset < bytes; offset += kAllocationStepBytes) {
    if (fallocate(fd.get(), 0, offset, std::min(kAllocationStepBytes, bytes - offset)) != 0) break;
    DiskExecutor::ReportProgress();
  }
  return absl::OkStatus();
}

// The index file is unlinked last, because the file lock is held on it.
absl::Status UnlinkFiles(const DiskTierLocation& location) {
  for (const char* extension : {"pages", "index"}) {
    if (unlink(GetTierFilePath(location, extension).c_str()) != 0 && errno != ENOENT) {
      return MakeErrnoError(absl::StrCat("removing the ", extension, " file"));
    }
    DiskExecutor::ReportProgress();
  }
  return SyncDirectory(location.directory);
}

}  // namespace

std::string DiskTierLocation::GetDisplayName() const {
  return absl::StrCat("the disk tier of pool ", pool_name, " in ", EscapePath(directory));
}

absl::Status DiskTierLocation::RedactPath(const absl::Status& status) const {
  if (status.ok() || directory.empty()) return status;
  return {status.code(),
          absl::StrReplaceAll(status.message(), {{EscapePath(directory), "<disk_dir>"}})};
}

absl::StatusOr<int64_t> DiskTierLocation::GetFileSystemBytes() const {
  struct statvfs file_system = {};
  for (std::filesystem::path path = directory; statvfs(path.c_str(), &file_system) != 0;
       path = path.parent_path()) {
    if (errno != ENOENT) {
      return FailedPrecondition("%s", MakeErrnoError(GetDisplayName()).message());
    }
  }
  return static_cast<int64_t>(file_system.f_blocks * file_system.f_frsize);
}

absl::Status DiskTierLocation::RemoveUnlockedFiles() const {
  const Fd index(open(GetTierFilePath(*this, "index").c_str(), O_RDWR | O_NOFOLLOW | O_CLOEXEC));
  if (index.valid()) {
    KVKEEP_RETURN_IF_ERROR(LockIndexFile(index));
  } else if (errno != ENOENT && errno != ENOTDIR) {
    return MakeErrnoError(kIndexName);
  } else if (std::error_code error; !std::filesystem::is_directory(directory, error)) {
    return NotFound("disk_dir does not exist");
  }
  return UnlinkFiles(*this);
}

bool IsDiskFull(const absl::Status& status) {
  return status.GetPayload(kDiskFullPayload).has_value();
}

int64_t DiskFiles::ComputeSlotBytes(int64_t page_bytes) { return RoundUp(page_bytes, kBlockBytes); }

absl::StatusOr<DiskFiles::OpenResult> DiskFiles::Open(const DiskTierLocation& location,
                                                      int64_t slot_bytes, int32_t slot_count) {
  std::error_code error;
  std::filesystem::create_directories(location.directory, error);
  if (error) return FailedPrecondition("cannot create the directory disk_dir: %s", error.message());
  const std::shared_ptr<DiskFiles> files(new DiskFiles(location, slot_bytes));
  KVKEEP_ASSIGN_OR_RETURN(files->index_file_, OpenPrivateFile(GetTierFilePath(location, "index")));
  KVKEEP_RETURN_IF_ERROR(LockIndexFile(files->index_file_));
  KVKEEP_ASSIGN_OR_RETURN(const std::optional<uint64_t> drop_epoch, files->ReadHeader());
  KVKEEP_ASSIGN_OR_RETURN(files->pages_file_, OpenPrivateFile(GetTierFilePath(location, "pages")));
  fcntl(files->pages_file_.get(), F_SETFL, O_DIRECT);  // On failure, I/O uses the page cache.
  for (const Fd* const fd : {&files->index_file_, &files->pages_file_}) {
    if (!drop_epoch && ftruncate(fd->get(), 0) != 0) {
      return MakeErrnoError("truncating a tier file");
    }
    if (lseek(fd->get(), 0, SEEK_END) == 0) DisableCopyOnWrite(*fd);
  }
  KVKEEP_ASSIGN_OR_RETURN(slot_count, files->ResizeFiles(slot_count));

  OpenResult result = {files, std::vector<SlotEntry>(slot_count), drop_epoch.value_or(0),
                       !drop_epoch};
  if (drop_epoch) {
    KVKEEP_RETURN_IF_ERROR(TransferFileBytes(pread, files->index_file_, kIndexName,
                                             reinterpret_cast<char*>(result.slot_table.data()),
                                             slot_count * sizeof(SlotEntry), sizeof(IndexHeader)));
  } else {
    KVKEEP_RETURN_IF_ERROR(files->WriteHeader(/*drop_epoch=*/0));
    KVKEEP_RETURN_IF_ERROR(SyncFileData(files->index_file_));
    KVKEEP_RETURN_IF_ERROR(SyncDirectory(location.directory));
  }
  return result;
}

absl::StatusOr<std::optional<uint64_t>> DiskFiles::ReadHeader() const {
  IndexHeader header;
  KVKEEP_RETURN_IF_ERROR(TransferFileBytes(pread, index_file_, kIndexName,
                                           reinterpret_cast<char*>(&header), sizeof(header), 0));
  header.text.back() = '\0';
  absl::string_view text = header.text.data();
  int format = 0;
  if (!absl::ConsumePrefix(&text, kMagic) || !absl::SimpleAtoi(text, &format) || format < kFormat) {
    return std::nullopt;
  }
  if (format == kFormat) return header.drop_epoch;
  return FailedPrecondition("the files have format %d, but this kvkeepd reads formats up to %d",
                            format, kFormat);
}

absl::Status DiskFiles::WriteHeader(uint64_t drop_epoch) const {
  IndexHeader header = {.drop_epoch = drop_epoch};
  absl::StrCat(kMagic, kFormat, "\n").copy(header.text.data(), header.text.size());
  return TransferFileBytes(pwrite, index_file_, kIndexName, reinterpret_cast<const char*>(&header),
                           sizeof(header), 0);
}

absl::StatusOr<int32_t> DiskFiles::ResizeFiles(int32_t slot_count) const {
  struct stat file = {};
  struct statvfs file_system = {};
  if (fstat(pages_file_.get(), &file) != 0 || fstatvfs(pages_file_.get(), &file_system) != 0) {
    return MakeErrnoError(kPagesName);
  }
  // 5% of the free space is left for other users of the file system.
  const int64_t usable_free_bytes =
      static_cast<int64_t>(file_system.f_bavail * file_system.f_frsize) / 20 * 19;
  const int64_t max_slot_count = file.st_blocks * 512 / slot_bytes_ +
                                 usable_free_bytes / (slot_bytes_ + int64_t{sizeof(SlotEntry)});
  if (max_slot_count == 0) return MakeDiskFullError();
  slot_count = static_cast<int32_t>(std::min<int64_t>(slot_count, max_slot_count));
  KVKEEP_RETURN_IF_ERROR(
      ReserveFileSpace(index_file_, sizeof(IndexHeader) + slot_count * sizeof(SlotEntry)));
  KVKEEP_RETURN_IF_ERROR(ReserveFileSpace(pages_file_, slot_count * slot_bytes_));
  return slot_count;
}

absl::Status DiskFiles::WriteEntries(const EntryRun& run) const {
  return TransferFileBytes(pwrite, index_file_, kIndexName,
                           reinterpret_cast<const char*>(run.entries.data()),
                           run.entries.size() * sizeof(SlotEntry),
                           sizeof(IndexHeader) + run.first_slot * sizeof(SlotEntry));
}

absl::Status DiskFiles::DiscardSlots(int32_t first_slot, int64_t slot_count) const {
  const int64_t offset = first_slot * slot_bytes_;
  const int64_t bytes = slot_count * slot_bytes_;
  const auto allocate = [&](int mode) {
    return TEMP_FAILURE_RETRY(
               fallocate(pages_file_.get(), mode | FALLOC_FL_KEEP_SIZE, offset, bytes)) == 0;
  };
  DiskExecutor::ReportProgress();
  if (allocate(FALLOC_FL_ZERO_RANGE)) return absl::OkStatus();
  if (allocate(FALLOC_FL_PUNCH_HOLE)) {
    allocate(/*mode=*/0);
    return absl::OkStatus();
  }
  // AllocateMemory aligns `zeros` as O_DIRECT requires.
  KVKEEP_ASSIGN_OR_RETURN(const DeviceResource zeros, GetCpuDevice().AllocateMemory(slot_bytes_));
  for (int64_t written_bytes = 0; written_bytes < bytes; written_bytes += slot_bytes_) {
    KVKEEP_RETURN_IF_ERROR(TransferFileBytes(pwrite, pages_file_, kPagesName, zeros.as<char>(),
                                             slot_bytes_, offset + written_bytes));
  }
  return absl::OkStatus();
}

absl::Status DiskFiles::SyncFiles() const {
  KVKEEP_RETURN_IF_ERROR(SyncFileData(index_file_));
  return SyncFileData(pages_file_);
}

absl::Status DiskFiles::CheckFilesLinked() const {
  for (const Fd* const fd : {&index_file_, &pages_file_}) {
    if (struct stat file = {}; fstat(fd->get(), &file) == 0 && file.st_nlink == 0) {
      return FailedPrecondition(
          "the index or pages file has been removed; a restart creates new, empty files");
    }
  }
  return absl::OkStatus();
}

absl::Status DiskFiles::RemoveFiles() const {
  if (IsSameFile(GetTierFilePath(location_, "index"), index_file_)) {
    KVKEEP_RETURN_IF_ERROR(UnlinkFiles(location_));
  } else if (const absl::Status removal_status = location_.RemoveUnlockedFiles();
             !absl::IsAborted(removal_status) && !absl::IsNotFound(removal_status)) {
    KVKEEP_RETURN_IF_ERROR(removal_status);
  }
  for (const Fd* const fd : {&index_file_, &pages_file_}) {
    if (struct stat file = {}; fstat(fd->get(), &file) == 0 && file.st_nlink == 0) continue;
    if (ftruncate(fd->get(), 0) != 0) return MakeErrnoError("truncating a renamed tier file");
    KVKEEP_RETURN_IF_ERROR(SyncFileData(*fd));
  }
  return absl::OkStatus();
}

}  // namespace kvkeep
