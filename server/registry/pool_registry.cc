#include "server/registry/pool_registry.h"

#include <algorithm>

#include "absl/cleanup/cleanup.h"
#include "kernels/base/byte_size.h"
#include "kernels/base/quote.h"
#include "kernels/base/random_id.h"
#include "kernels/base/status_macros.h"
#include "server/auth/permissions.h"
#include "server/base/log.h"
#include "server/config/pool_limits.h"
#include "server/pool/pool_factory.h"
#include "server/state/proto_conversions.h"

namespace kvkeep {
namespace {

constexpr int kMaxRecoveryCrashes = 3;
// The total time that a recovery waits for disk tiers. A slower tier is attached to its pool later.
constexpr absl::Duration kRecoveryDiskTimeout = absl::Seconds(2);
constexpr absl::Duration kNameLockTimeout = absl::Minutes(2);

}  // namespace

absl::StatusOr<std::shared_ptr<Pool>> PoolRegistry::RecoverPool(const std::string& name,
                                                                StoreEntries& tree,
                                                                bool after_crash) const {
  const std::string marker_name = name + "/recovering";
  v1::StoredRecovery recovery;
  if (TakeEntry(tree, marker_name, recovery).ok() && after_crash) {
    recovery.set_crashes(recovery.crashes() + 1);
  }
  if (recovery.crashes() >= kMaxRecoveryCrashes) {
    return absl::DataLossError(absl::StrFormat(
        "%d consecutive servers crashed while recovering the pool", recovery.crashes()));
  }
  dependencies_.store->PutEntry(marker_name, recovery.SerializeAsString(), {}).IgnoreError();
  absl::StatusOr<std::shared_ptr<Pool>> pool = PoolFactory::RecoverPool(name, tree, dependencies_);
  dependencies_.store->RemoveEntry(marker_name);
  return pool;
}

absl::Status PoolRegistry::RecoverPools(StoreEntries& entries, bool after_crash) {
  std::vector<std::shared_ptr<Pool>> pools;
  for (StoreEntries pool_entries = ExtractTree(entries, "pool"); !pool_entries.empty();) {
    const std::string& first_name = pool_entries.begin()->first;
    const std::string name = first_name.substr(0, first_name.find('/', first_name.find('/') + 1));
    StoreEntries tree = ExtractTree(pool_entries, name);
    // The descriptor is missing if a server crashed while creating the pool.
    const bool has_descriptor = tree.contains(name);
    absl::StatusOr<std::shared_ptr<Pool>> pool = RecoverPool(name, tree, after_crash);
    if (pool.ok()) {
      const v1::PoolStats stats = (*pool)->GetStatus().stats();
      LogInfo("recovered pool %s: %d sequences, %d pages held and %d cached, %d leased",
              (*pool)->info().name(), stats.sequences(), stats.held(), stats.cached(),
              stats.leased_pages());
      pools.push_back(*std::move(pool));
      continue;
    }
    // kFailedPrecondition and kResourceExhausted mean that this server lacks a device or memory;
    // the stored state may be valid.
    if (absl::IsFailedPrecondition(pool.status()) || absl::IsResourceExhausted(pool.status())) {
      return pool.status();
    }
    if (has_descriptor) LogWarning("dropped %s: %s", name, pool.status().message());
    for (const auto& [ring, entry] : ExtractTree(tree, name + "/worker")) {
      if (!entry.fds.empty()) PlanRingWriter::CloseRing(entry.fds[0]);
    }
    dependencies_.store->RemoveEntry(name);
  }
  const absl::Time disk_deadline = absl::Now() + kRecoveryDiskTimeout;
  for (const auto& pool : pools) pool->WaitForDiskTier(disk_deadline);
  std::ranges::sort(pools, {}, &Pool::created_unix_nanos);
  const absl::MutexLock lock(&mutex_);
  pools_ = std::move(pools);
  return absl::OkStatus();
}

absl::StatusOr<DeviceExecutor*> PoolRegistry::FindExecutor(const std::string& device) const {
  for (DeviceExecutor* executor : dependencies_.executors) {
    if (device.empty() || executor->device().unique_name() == device) return executor;
  }
  return InvalidArgument("the daemon uses device %s, not the requested device %s",
                         GetName(dependencies_.executors[0]->device().id()), Quote(device));
}

absl::Status PoolRegistry::LockName(const std::string& name, uint64_t created_id) {
  const absl::MutexLock lock(&mutex_);
  const auto is_free = [&]() ABSL_SHARED_LOCKS_REQUIRED(mutex_) {
    return std::ranges::none_of(locked_names_, [&](const auto& locked_name) {
      return locked_name.first == name || (created_id != 0 && locked_name.second == created_id);
    });
  };
  if (!mutex_.AwaitWithTimeout(absl::Condition(&is_free), kNameLockTimeout)) {
    return DeadlineExceeded(
        "timed out after %s waiting for another creation or deletion of pool %s",
        absl::FormatDuration(kNameLockTimeout), Quote(name));
  }
  locked_names_[name] = created_id;
  return absl::OkStatus();
}

void PoolRegistry::UnlockName(const std::string& name) {
  const absl::MutexLock lock(&mutex_);
  locked_names_.erase(name);
}

absl::Status PoolRegistry::CheckCanCreatePool(uint64_t id) {
  if (FindPool(id).ok()) return AlreadyExists("there is already a pool with id %d", id);
  const absl::MutexLock lock(&mutex_);
  const size_t creation_count =  // The count includes this creation.
      std::ranges::count_if(locked_names_,
                            [](const auto& locked_name) { return locked_name.second != 0; });
  if (pools_.size() + creation_count <= kMaxPoolCount) return absl::OkStatus();
  return ResourceExhausted("the daemon has reached the limit of %d pools", kMaxPoolCount);
}

absl::StatusOr<std::shared_ptr<Pool>> PoolRegistry::CreatePool(
    const v1::CreatePoolRequest& request) {
  const std::string& name = request.name();
  const uint64_t id = request.id() != 0 ? request.id() : GenerateRandomId();
  KVKEEP_RETURN_IF_ERROR(CheckPoolName(name));
  KVKEEP_RETURN_IF_ERROR(LockName(name, id));
  const absl::Cleanup unlock_name = [&] { UnlockName(name); };
  if (absl::StatusOr<std::shared_ptr<Pool>> existing = FindPool(name); existing.ok()) {
    if ((*existing)->info().id() == id) return existing;
    return AlreadyExists("there is already a pool named %s", name);
  }
  KVKEEP_RETURN_IF_ERROR(CheckCanCreatePool(id));
  KVKEEP_ASSIGN_OR_RETURN(const std::vector<DeviceExecutor*> executors,
                          PoolFactory::SelectExecutors(dependencies_, request.spec()));
  KVKEEP_ASSIGN_OR_RETURN(const Device::MemoryUsage memory_usage,
                          executors[0]->device().GetMemoryUsage());
  KVKEEP_ASSIGN_OR_RETURN(const PoolSpec spec,
                          ParsePoolSpec(request.spec(), memory_usage.total_bytes));
  absl::StatusOr<std::shared_ptr<Pool>> pool =
      PoolFactory::CreatePool(name, id, spec, dependencies_, request.spec());
  KVKEEP_RETURN_IF_ERROR(AnnotateStatus(pool.status(), "pool " + name));
  const v1::PoolStatus status = (*pool)->GetStatus();
  const v1::PoolInfo& info = status.info();
  LogInfo("created pool %s: %d %s, %s", name, status.stats().capacity(),
          info.opaque() ? absl::StrFormat("opaque pages of %d bytes", info.page_bytes())
                        : absl::StrFormat("pages of %d tokens", info.page_tokens()),
          FormatSize(spec.shards * status.memory_bytes()));
  const absl::MutexLock lock(&mutex_);
  return pools_.emplace_back(*std::move(pool));
}

absl::StatusOr<std::shared_ptr<Pool>> PoolRegistry::FindPool(const std::string& name,
                                                             const Credential& caller) {
  KVKEEP_RETURN_IF_ERROR(CheckPoolAccess(caller, name));
  const absl::MutexLock lock(&mutex_);
  for (const auto& pool : pools_) {
    if (pool->info().name() == name) return pool;
  }
  return NotFound("there is no pool named %s", Quote(name));
}

absl::StatusOr<std::shared_ptr<Pool>> PoolRegistry::FindPool(uint64_t id,
                                                             const Credential& caller) {
  const absl::MutexLock lock(&mutex_);
  for (const auto& pool : pools_) {
    if (pool->info().id() == id && caller.AllowsPool(pool->info().name())) return pool;
  }
  return NotFound("there is no pool with id %d; it may have been deleted", id);
}

std::vector<std::shared_ptr<Pool>> PoolRegistry::ListPools(const Credential& caller) {
  std::vector<std::shared_ptr<Pool>> allowed_pools;
  const absl::MutexLock lock(&mutex_);
  for (const auto& pool : pools_) {
    if (caller.AllowsPool(pool->info().name())) allowed_pools.push_back(pool);
  }
  return allowed_pools;
}

absl::Status PoolRegistry::DeletePool(const std::string& name, bool force) {
  KVKEEP_RETURN_IF_ERROR(LockName(name, /*created_id=*/0));
  const absl::Cleanup unlock_name = [&] { UnlockName(name); };
  KVKEEP_ASSIGN_OR_RETURN(const std::shared_ptr<Pool> pool, FindPool(name));
  KVKEEP_RETURN_IF_ERROR(pool->MarkDeleted(force));
  const absl::Status removal_status = pool->DeletePersistentState();
  LogInfo("deleted pool %s", name);
  if (!removal_status.ok()) LogWarning("%s", removal_status.message());
  const absl::MutexLock lock(&mutex_);
  std::erase(pools_, pool);
  return AnnotateStatus(removal_status, "pool " + name + " is deleted, but its files remain");
}

}  // namespace kvkeep
