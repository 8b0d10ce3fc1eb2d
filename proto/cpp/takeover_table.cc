#include "proto/cpp/takeover_table.h"

#include <fcntl.h>
#include <sys/stat.h>

#include <algorithm>
#include <utility>

#include "absl/strings/str_cat.h"
#include "kernels/base/status_macros.h"

namespace kvkeep {
namespace {

constexpr int64_t kDaemonLockOffset = 0;
constexpr int64_t kWorkerLockOffsetCount = int64_t{1} << 62;

int64_t GetWorkerLockOffset(uint64_t worker_id) {
  return 1 + static_cast<int64_t>(worker_id % kWorkerLockOffsetCount);
}

int64_t ComputeTakeoverTableBytes(int32_t page_count) {
  return sizeof(TakeoverTable::Header) + int64_t{page_count} * sizeof(uint64_t);
}

absl::Status LockFileByte(const Fd& file, int64_t offset) {
  struct flock lock = {.l_type = F_RDLCK, .l_whence = SEEK_SET, .l_start = offset, .l_len = 1};
  if (fcntl(file.get(), F_OFD_SETLK, &lock) == 0) return absl::OkStatus();
  return MakeErrnoError("locking the takeover table");
}

// Returns whether another description locks any byte in [begin, end).
bool IsFileRangeLocked(const Fd& file, int64_t begin, int64_t end) {
  if (begin >= end) return false;
  struct flock lock = {
      .l_type = F_WRLCK, .l_whence = SEEK_SET, .l_start = begin, .l_len = end - begin};
  return fcntl(file.get(), F_OFD_GETLK, &lock) != 0 || lock.l_type != F_UNLCK;
}

}  // namespace

absl::StatusOr<TakeoverTable> TakeoverTable::Create(int32_t page_count) {
  KVKEEP_ASSIGN_OR_RETURN(Fd file,
                          GetCpuDevice().CreateChunk(ComputeTakeoverTableBytes(page_count)));
  KVKEEP_RETURN_IF_ERROR(LockFileByte(file, kDaemonLockOffset));
  return Map(std::move(file), page_count);
}

absl::StatusOr<TakeoverTable> TakeoverTable::Map(Fd file, int32_t page_count) {
  const int64_t bytes = ComputeTakeoverTableBytes(page_count);
  struct stat attributes = {};
  if (fstat(file.get(), &attributes) != 0 || attributes.st_size < bytes) {
    return DataLoss("the takeover table is missing or too small: %d bytes; expected %d",
                    attributes.st_size, bytes);
  }
  KVKEEP_ASSIGN_OR_RETURN(DeviceResource mapping,
                          GetCpuDevice().MapChunks({&file, 1}, bytes, bytes));
  return TakeoverTable(std::move(file), std::move(mapping), page_count);
}

absl::Status TakeoverTable::LockWorker(const Fd& file, uint64_t worker_id) {
  return LockFileByte(file, GetWorkerLockOffset(worker_id));
}

absl::Span<std::atomic<uint64_t>> TakeoverTable::holder_masks() const {
  return {reinterpret_cast<std::atomic<uint64_t>*>(&header() + 1),
          static_cast<size_t>(page_count_)};
}

absl::StatusOr<Fd> TakeoverTable::OpenForClient() const {
  Fd file(open(absl::StrCat("/proc/self/fd/", file_.get()).c_str(), O_RDWR | O_CLOEXEC));
  if (!file.valid()) return MakeErrnoError("opening the takeover table for a client");
  return file;
}

bool TakeoverTable::IsDaemonAttached() const {
  return IsFileRangeLocked(file_, kDaemonLockOffset, kDaemonLockOffset + 1);
}

bool TakeoverTable::IsWorkerAttached(uint64_t worker_id) const {
  const int64_t offset = GetWorkerLockOffset(worker_id);
  return IsFileRangeLocked(file_, offset, offset + 1);
}

bool TakeoverTable::HasOtherWorkers(std::vector<uint64_t> worker_ids) const {
  std::ranges::sort(worker_ids, {}, GetWorkerLockOffset);
  int64_t gap_begin = 1;
  for (const uint64_t worker_id : worker_ids) {
    if (IsFileRangeLocked(file_, gap_begin, GetWorkerLockOffset(worker_id))) return true;
    gap_begin = GetWorkerLockOffset(worker_id) + 1;
  }
  return IsFileRangeLocked(file_, gap_begin, 1 + kWorkerLockOffsetCount);
}

}  // namespace kvkeep
