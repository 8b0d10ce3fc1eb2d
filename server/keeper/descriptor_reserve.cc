#include "server/keeper/descriptor_reserve.h"

#include <fcntl.h>
#include <sys/resource.h>

#include <algorithm>

#include "kernels/base/status_macros.h"

namespace kvkeep {

int64_t GetDescriptorLimit() {
  rlimit limit = {};
  getrlimit(RLIMIT_NOFILE, &limit);
  return std::min<rlim_t>(limit.rlim_cur, INT32_MAX);
}

// The kernel assigns the lowest free descriptor number, so a descending scan from RLIMIT_NOFILE is
// short unless nearly all descriptors are in use.
int CountFreeDescriptors(int max_count) {
  int count = 0;
  for (int fd = GetDescriptorLimit() - 1; fd >= 0 && count < max_count; --fd) {
    count += fcntl(fd, F_GETFD) < 0;
  }
  return count;
}

absl::Status CheckDescriptorReserve(const std::string& name, size_t old_count, size_t new_count) {
  if (new_count <= old_count || name.ends_with("/snapshot") ||
      CountFreeDescriptors(kReconnectReserve) == kReconnectReserve) {
    return absl::OkStatus();
  }
  return ResourceExhausted("the daemon has reached its limit of %d open files (ulimit -n)",
                           GetDescriptorLimit());
}

}  // namespace kvkeep
