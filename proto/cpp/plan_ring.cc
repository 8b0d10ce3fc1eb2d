#include "proto/cpp/plan_ring.h"

#include <linux/futex.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <climits>

namespace kvkeep {

// PlanRing uses futexes directly, because std::atomic's wait and notify do not work across
// processes.
void PlanRing::PublishPlans(uint32_t count) {
  published_count = count;
  if (waiter_count != 0)
    syscall(SYS_futex, &published_count, FUTEX_WAKE, INT_MAX, nullptr, nullptr, 0);
}

void PlanRing::WaitForPlan(uint32_t last_value, absl::Duration timeout) {
  const timespec futex_timeout = absl::ToTimespec(timeout);
  ++waiter_count;
  syscall(SYS_futex, &published_count, FUTEX_WAIT, last_value, &futex_timeout, nullptr, 0);
  --waiter_count;
}

void PlanRing::NotifyMappingVersion() {
  syscall(SYS_futex, &requested_mapping_version, FUTEX_WAKE, INT_MAX, nullptr, nullptr, 0);
}

void PlanRing::WaitForMappingVersion(uint32_t last_value) {
  syscall(SYS_futex, &requested_mapping_version, FUTEX_WAIT, last_value, nullptr, nullptr, 0);
}

}  // namespace kvkeep
