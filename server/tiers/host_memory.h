// Allocates the shared memory of host tiers, after checking the host's available memory.
#pragma once

#include <cstdint>
#include <memory>

#include "absl/status/statusor.h"
#include "kernels/base/fd.h"

namespace kvkeep {

// Returns the minimum of the host's memory and the limits of the process's cgroup and its
// ancestors.
int64_t GetMemoryLimitBytes();

// Owns a memfd, which consumes memory only as it is written or pinned. While this object exists,
// its non-resident part is subtracted from the memory available to later calls of Create.
class HostMemory {
 public:
  // Returns kResourceExhausted if the host, the process's cgroup or one of its ancestors has less
  // than `bytes` available.
  static absl::StatusOr<std::unique_ptr<HostMemory>> Create(int64_t bytes);
  // Takes ownership of `fd`, which a previous server created.
  static std::unique_ptr<HostMemory> AdoptDescriptor(Fd fd);
  ~HostMemory();

  const Fd& fd() const { return fd_; }

 private:
  explicit HostMemory(Fd fd) : fd_(std::move(fd)) {}

  const Fd fd_;
};

}  // namespace kvkeep
