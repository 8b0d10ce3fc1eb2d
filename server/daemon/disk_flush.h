// Writes the pending pages of all disk tiers when the daemon stops.
#pragma once

#include <memory>
#include <vector>

#include "absl/functional/function_ref.h"
#include "server/keeper/status_page.h"
#include "server/pool/pool.h"

namespace kvkeep {

// Flushes `pools` concurrently, so that a stalled disk does not delay the other pools, and logs
// each failure. Calls `on_tick` about every kTickPeriod while waiting.
FlushOutcome FlushDiskTiers(const std::vector<std::shared_ptr<Pool>>& pools,
                            absl::FunctionRef<void()> on_tick);

// Recovers the pools in `entries` that have a disk tier, and flushes them. It is used when the
// daemon stops while no server is running. It needs no configuration, because it opens the devices
// that the pools name and ignores `dependencies.executors`. Returns kPending if a pool cannot be
// recovered, as in a container with no GPU. The process must exit afterwards.
FlushOutcome RecoverAndFlushDiskTiers(StoreEntries& entries, const PoolDependencies& dependencies);

}  // namespace kvkeep
