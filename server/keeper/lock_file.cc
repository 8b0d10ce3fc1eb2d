#include "server/keeper/lock_file.h"

#include <fcntl.h>
#include <sys/stat.h>

#include "kernels/base/quote.h"
#include "kernels/base/status_macros.h"

namespace kvkeep {

bool IsSameFile(const std::string& path, const Fd& fd) {
  struct stat path_info = {};
  struct stat descriptor_info = {};
  return lstat(path.c_str(), &path_info) == 0 && fstat(fd.get(), &descriptor_info) == 0 &&
         path_info.st_dev == descriptor_info.st_dev && path_info.st_ino == descriptor_info.st_ino;
}

absl::Status LockFile::AcquireLock() {
  if (IsHeld()) return absl::OkStatus();
  const std::string name = EscapePath(path_);
  Fd fd(open(path_.c_str(), O_RDWR | O_CREAT | O_CLOEXEC | O_NOFOLLOW, 0600));
  if (!fd.valid()) return MakeErrnoError("cannot write " + name);
  struct flock range = {.l_type = F_WRLCK, .l_whence = SEEK_SET};
  if (fcntl(fd.get(), F_SETLK, &range) == 0) {
    fd_ = std::move(fd);
    return absl::OkStatus();
  }
  if ((errno != EAGAIN && errno != EACCES) || fcntl(fd.get(), F_GETLK, &range) != 0) {
    return MakeErrnoError("cannot lock " + name);
  }
  return AlreadyExists("pid %d", range.l_pid);
}

}  // namespace kvkeep
