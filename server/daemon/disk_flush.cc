#include "server/daemon/disk_flush.h"

#include <future>
#include <map>

#include "kernels/base/thread.h"
#include "server/base/log.h"
#include "server/registry/pool_registry.h"

namespace kvkeep {
namespace {

// FlushOnlyState is never destroyed, because its members' destructors would block on a stalled
// disk.
struct FlushOnlyState {
  // Maps each device's unique name to its executor.
  std::map<std::string, std::unique_ptr<DeviceExecutor>> executors;
  std::vector<std::unique_ptr<PoolRegistry>> registries;
};

absl::StatusOr<std::vector<DeviceExecutor*>> OpenShardDevices(const StoreEntries& pool_entries,
                                                              FlushOnlyState& state) {
  std::vector<DeviceExecutor*> executors;
  for (const auto& [name, entry] : pool_entries) {
    v1::StoredMemory memory;
    if (!name.contains("/shard/") || !memory.ParseFromString(entry.value)) continue;
    std::unique_ptr<DeviceExecutor>& executor = state.executors[memory.device()];
    if (executor == nullptr) {
      KVKEEP_ASSIGN_OR_RETURN(Device* const device, Device::OpenByUniqueName(memory.device()));
      KVKEEP_ASSIGN_OR_RETURN(executor, DeviceExecutor::Create(device->id()));
    }
    executors.push_back(executor.get());
  }
  return executors;
}

// Returns the recovered pool, or no pool if it is corrupt or was being deleted.
absl::StatusOr<std::vector<std::shared_ptr<Pool>>> RecoverPoolToFlush(StoreEntries pool_entries,
                                                                      PoolDependencies dependencies,
                                                                      FlushOnlyState& state) {
  KVKEEP_ASSIGN_OR_RETURN(dependencies.executors, OpenShardDevices(pool_entries, state));
  PoolRegistry& pools =
      *state.registries.emplace_back(std::make_unique<PoolRegistry>(std::move(dependencies)));
  KVKEEP_RETURN_IF_ERROR(pools.RecoverPools(pool_entries, /*after_crash=*/false));
  return pools.ListPools();
}

}  // namespace

FlushOutcome FlushDiskTiers(const std::vector<std::shared_ptr<Pool>>& pools,
                            absl::FunctionRef<void()> on_tick) {
  std::vector<std::future<bool>> results;
  for (const std::shared_ptr<Pool>& pool : pools) {
    if (pool->descriptor().disk_pages() == 0) continue;
    const auto task = std::make_shared<std::packaged_task<bool()>>([pool] {
      const absl::Status status = pool->FlushDiskTier();
      if (status.ok()) return true;
      LogWarning("pool %s: cannot write the disk backlog: %s", pool->info().name(),
                 status.message());
      return false;
    });
    results.push_back(task->get_future());
    absl::StatusOr<std::thread> thread = StartThread([task] { (*task)(); });
    thread.ok() ? thread->detach() : (*task)();
  }
  FlushOutcome outcome = FlushOutcome::kComplete;
  for (std::future<bool>& result : results) {
    while (result.wait_for(absl::ToChronoMilliseconds(kTickPeriod)) != std::future_status::ready) {
      on_tick();
    }
    if (!result.get()) outcome = FlushOutcome::kFailed;
  }
  return outcome;
}

FlushOutcome RecoverAndFlushDiskTiers(StoreEntries& entries, const PoolDependencies& dependencies) {
  static auto& state = *new FlushOnlyState;
  std::map<std::string, std::string> pool_names;  // The key is the keeper entry's name.
  for (const auto& [name, entry] : entries) {
    v1::StoredPool stored;
    if (name.starts_with("pool/") && std::ranges::count(name, '/') == 1 &&
        stored.ParseFromString(entry.value) && stored.disk_pages() > 0) {
      pool_names[name] = stored.info().name();
    }
  }
  std::vector<std::shared_ptr<Pool>> pools;
  bool all_recovered = true;
  for (const auto& [entry_name, pool_name] : pool_names) {
    const auto recovered =
        RecoverPoolToFlush(ExtractTree(entries, entry_name), dependencies, state);
    if (recovered.ok()) {
      pools.append_range(*recovered);
      continue;
    }
    LogWarning("pool %s: cannot recover the pool to write its disk backlog: %s", pool_name,
               recovered.status().message());
    all_recovered = false;
  }
  const FlushOutcome outcome = FlushDiskTiers(pools, [] {});
  return all_recovered ? outcome : FlushOutcome::kPending;
}

}  // namespace kvkeep
