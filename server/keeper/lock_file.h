// A POSIX record lock on a file. It is released when its process exits, and F_GETLK reports its
// holder.
#pragma once

#include <string>

#include "absl/status/status.h"
#include "kernels/base/fd.h"

namespace kvkeep {

// Returns whether `path` still refers to the same file as `fd`.
bool IsSameFile(const std::string& path, const Fd& fd);

class LockFile {
 public:
  explicit LockFile(std::string path) : path_(std::move(path)) {}

  // Returns false before AcquireLock, and after the file has been removed or replaced.
  bool IsHeld() const { return IsSameFile(path_, fd_); }
  // Creates the file if necessary. Returns kAlreadyExists, with the holder's pid, if it is locked.
  absl::Status AcquireLock();

 private:
  std::string path_;
  Fd fd_;
};

}  // namespace kvkeep
