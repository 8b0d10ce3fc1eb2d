#include "server/state/sequence_budget.h"

#include <sys/resource.h>

#include <algorithm>
#include <atomic>
#include <utility>

#include "kernels/base/byte_size.h"
#include "kernels/base/status_macros.h"

namespace kvkeep {
namespace {

constexpr int64_t kMaxLimitBytes = int64_t{1} << 30;
// The limit leaves memory for journal compaction, which needs a second copy of the sequences and a
// snapshot of them.
constexpr int64_t kProcessMemoryDivisor = 8;

std::atomic<int64_t> total_usage_bytes = 0;

int64_t ComputeLimitBytes(uint64_t process_bytes) {
  for (const auto resource : {RLIMIT_DATA, RLIMIT_AS}) {
    if (rlimit limit = {}; getrlimit(resource, &limit) == 0) {
      process_bytes = std::min<uint64_t>(process_bytes, limit.rlim_cur);
    }
  }
  return std::min<int64_t>(process_bytes / kProcessMemoryDivisor, kMaxLimitBytes);
}

}  // namespace

SequenceBudget::SequenceBudget(int64_t host_memory_limit_bytes)
    : limit_bytes_(ComputeLimitBytes(host_memory_limit_bytes)) {}
void SequenceBudget::SetUsage(int64_t bytes) {
  if (bytes != usage_bytes_) total_usage_bytes += bytes - std::exchange(usage_bytes_, bytes);
}

absl::Status SequenceBudget::CheckGrowth(int64_t client_bytes, int64_t added_bytes) const {
  const int64_t free_bytes = std::max<int64_t>(limit_bytes_ - total_usage_bytes - added_bytes, 0);
  if (client_bytes + added_bytes < free_bytes) return absl::OkStatus();
  return ResourceExhausted(
      "this client's prompts and sequences would use %s of server memory, with %s free of the "
      "limit of %s; a client may use no more than remains free, so release sequences first",
      FormatSize(client_bytes + added_bytes), FormatSize(free_bytes), FormatSize(limit_bytes_));
}

}  // namespace kvkeep
