#include "kernels/base/fd.h"

#include <fcntl.h>
#include <unistd.h>

#include <cerrno>

namespace kvkeep {

Fd::~Fd() {
  if (valid()) close(fd_);
}

Fd Fd::Duplicate() const { return Fd(fcntl(fd_, F_DUPFD_CLOEXEC, 0)); }

absl::Status MakeErrnoError(absl::string_view operation) {
  return absl::ErrnoToStatus(errno, operation);
}

}  // namespace kvkeep
