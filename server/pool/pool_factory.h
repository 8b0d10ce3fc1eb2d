// Validates pool specifications, creates pools, and recovers them from the keeper's entries.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>

#include "absl/status/statusor.h"
#include "server/model/pool_spec.h"
#include "server/pool/pool.h"

namespace kvkeep {

// An instance assembles one pool. The static methods are thread-safe.
class PoolFactory {
 public:
  // Returns the executors to which a new pool's shards are assigned round-robin.
  static absl::StatusOr<std::vector<DeviceExecutor*>> SelectExecutors(
      const PoolDependencies& dependencies, const v1::PoolSpec& spec_proto);

  // Validates `spec`, and the tiers and event streams in `spec_proto`. Returns the descriptor that
  // CreatePool would store, without the id, the creation time and the default device names. See
  // ResolveTierSizes for `tier_capacity_bytes`.
  static absl::StatusOr<v1::StoredPool> BuildPoolDescriptor(
      const std::string& name, const PoolSpec& spec, const v1::PoolSpec& spec_proto,
      std::optional<int64_t> tier_capacity_bytes = {});

  // Allocates a pool and stores it in the keeper. On error the keeper has no entry of the pool.
  static absl::StatusOr<std::shared_ptr<Pool>> CreatePool(const std::string& name, uint64_t pool_id,
                                                          const PoolSpec& spec,
                                                          const PoolDependencies& dependencies,
                                                          const v1::PoolSpec& spec_proto = {});

  // Rebuilds the pool from the entries under `entry_name`, and aborts the operations that the
  // previous server had in flight. Returns kFailedPrecondition if this server lacks the pool's
  // device; the stored state may then still be valid.
  static absl::StatusOr<std::shared_ptr<Pool>> RecoverPool(const std::string& entry_name,
                                                           StoreEntries& entries,
                                                           const PoolDependencies& dependencies);

 private:
  PoolFactory(v1::StoredPool descriptor, const PoolDependencies& dependencies);

  const PoolConfig& config() const { return *resources_.config; }
  PoolMemory::Options MakeMemoryOptions(const PoolGeometry& geometry) const;
  Journal::Options MakeJournalOptions() const;

  // Returns the pool's geometry, or kDataLoss if the descriptor is inconsistent.
  absl::StatusOr<PoolGeometry> RecoverGeometry() const;
  // Returns kDataLoss if the recovered chunks, the cache's capacity and `target_pages` disagree.
  absl::Status CheckRecoveredCapacity(int32_t target_pages) const;
  // Maps the workers' rings, and removes the rings of workers that the journal does not have.
  absl::Status RecoverWorkerRings(StoreEntries& entries);
  // CreateTakeoverTable and RecoverTakeoverTable do nothing unless the pool is opaque.
  absl::Status CreateTakeoverTable();
  absl::Status RecoverTakeoverTable(StoreEntries& entries);
  // Starts the event streams and the tiers, and registers their observers. `entries` is null for a
  // new pool.
  absl::Status StartEventsAndTiers(StoreEntries* entries);

  Pool::Resources resources_;
};

}  // namespace kvkeep
