// Blocking file operations shared by DiskFiles and DropLog.
#pragma once

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstdint>
#include <string>

#include "kernels/base/fd.h"
#include "server/tiers/disk_executor.h"

namespace kvkeep {

// Transfers `bytes` bytes at `offset` with `system_call`, which is pread or pwrite. A read stops at
// the end of the file. Error messages start with `file_name`.
template <typename Call, typename Byte>
absl::Status TransferFileBytes(Call system_call, const Fd& fd, const char* file_name, Byte* data,
                               int64_t bytes, int64_t offset) {
  constexpr int64_t kMaxCallBytes = 16 << 20;
  for (int64_t transferred_bytes = 0; transferred_bytes < bytes;) {
    const ssize_t count = TEMP_FAILURE_RETRY(system_call(
        fd.get(), data + transferred_bytes, std::min(bytes - transferred_bytes, kMaxCallBytes),
        offset + transferred_bytes));
    if (count < 0) return MakeErrnoError(file_name);
    if (count == 0) break;
    transferred_bytes += count;
    DiskExecutor::ReportProgress();
  }
  return absl::OkStatus();
}

inline absl::Status SyncFileData(const Fd& fd) {
  if (fdatasync(fd.get()) != 0) return MakeErrnoError("fdatasync");
  DiskExecutor::ReportProgress();
  return absl::OkStatus();
}

inline absl::Status SyncDirectory(const std::string& path) {
  const Fd directory(open(path.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC));
  return directory.valid() && fsync(directory.get()) == 0 ? absl::OkStatus()
                                                          : MakeErrnoError("fsync");
}

}  // namespace kvkeep
