#include "server/tiers/host_memory.h"

#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <filesystem>
#include <fstream>
#include <optional>
#include <string>
#include <vector>

#include "absl/synchronization/mutex.h"
#include "kernels/base/byte_size.h"
#include "kernels/base/status_macros.h"
#include "kernels/device/device.h"

namespace kvkeep {
namespace {

struct HostMemoryRegistry {
  absl::Mutex mutex;
  std::vector<int> fds ABSL_GUARDED_BY(mutex);
};

HostMemoryRegistry& GetHostMemoryRegistry() {
  static auto& registry = *new HostMemoryRegistry;
  return registry;
}

// Returns the number that follows `label` in the file at `path`, or its first number if `label` is
// empty.
std::optional<int64_t> ReadKernelNumber(const std::string& path, const std::string& label = {}) {
  std::ifstream file(path);
  for (std::string word; word != label && file >> word;) {
  }
  int64_t number = 0;
  return file >> number ? std::optional(number) : std::nullopt;
}

struct CgroupMemory {
  int64_t limit_bytes = 0;
  int64_t used_bytes = 0;  // Excludes the page cache, which the kernel can reclaim.
};

// Lists the memory limits of the process's cgroup (version 2) and of its ancestors.
std::vector<CgroupMemory> ListCgroupLimits() {
  std::vector<CgroupMemory> limits;
  std::ifstream groups("/proc/self/cgroup");
  for (std::string line; std::getline(groups, line);) {
    if (!line.starts_with("0::/")) continue;
    for (std::filesystem::path group = line.substr(3);; group = group.parent_path()) {
      const std::string prefix = "/sys/fs/cgroup" + group.string() + "/memory.";
      if (const std::optional<int64_t> limit = ReadKernelNumber(prefix + "max")) {
        limits.push_back({*limit, ReadKernelNumber(prefix + "stat", "anon").value_or(0) +
                                      ReadKernelNumber(prefix + "stat", "shmem").value_or(0)});
      }
      if (!group.has_relative_path()) break;
    }
  }
  return limits;
}

// Returns the number of bytes that can be pinned without triggering the OOM killer.
absl::StatusOr<int64_t> GetAvailableBytes() {
  const std::optional<int64_t> host_kib = ReadKernelNumber("/proc/meminfo", "MemAvailable:");
  if (!host_kib) return MakeErrnoError("reading MemAvailable from /proc/meminfo");
  int64_t bytes = *host_kib * 1024;
  for (const CgroupMemory& group : ListCgroupLimits()) {
    bytes = std::min(bytes, group.limit_bytes - group.used_bytes);
  }
  return bytes;
}

int64_t GetNonResidentBytes(int fd) {
  struct stat file = {};
  return fstat(fd, &file) == 0 ? std::max<int64_t>(file.st_size - file.st_blocks * 512, 0) : 0;
}

}  // namespace

int64_t GetMemoryLimitBytes() {
  int64_t bytes = sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE);
  for (const CgroupMemory& group : ListCgroupLimits()) bytes = std::min(bytes, group.limit_bytes);
  return bytes;
}

absl::StatusOr<std::unique_ptr<HostMemory>> HostMemory::Create(int64_t bytes) {
  HostMemoryRegistry& registry = GetHostMemoryRegistry();
  const absl::MutexLock lock(&registry.mutex);
  int64_t reserved_bytes = 0;
  for (const int fd : registry.fds) reserved_bytes += GetNonResidentBytes(fd);
  KVKEEP_ASSIGN_OR_RETURN(const int64_t available_bytes, GetAvailableBytes());
  if (bytes > available_bytes - reserved_bytes) {
    return ResourceExhausted(
        "the host tier needs %s, but only %s of host memory is available after %s reserved for "
        "other host tiers",
        FormatSize(bytes), FormatSize(std::max<int64_t>(available_bytes - reserved_bytes, 0)),
        FormatSize(reserved_bytes));
  }
  KVKEEP_ASSIGN_OR_RETURN(Fd fd, GetCpuDevice().CreateChunk(bytes));
  registry.fds.push_back(fd.get());
  return std::unique_ptr<HostMemory>(new HostMemory(std::move(fd)));
}

std::unique_ptr<HostMemory> HostMemory::AdoptDescriptor(Fd fd) {
  HostMemoryRegistry& registry = GetHostMemoryRegistry();
  const absl::MutexLock lock(&registry.mutex);
  registry.fds.push_back(fd.get());
  return std::unique_ptr<HostMemory>(new HostMemory(std::move(fd)));
}

HostMemory::~HostMemory() {
  HostMemoryRegistry& registry = GetHostMemoryRegistry();
  const absl::MutexLock lock(&registry.mutex);
  std::erase(registry.fds, fd_.get());
}

}  // namespace kvkeep
