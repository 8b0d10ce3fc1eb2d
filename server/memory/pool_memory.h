// The device memory of one pool: one shard for each tensor-parallel rank, made of chunks that are
// exported to workers by file descriptor.
#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"
#include "absl/types/span.h"
#include "kernels/step/pool_view.h"
#include "server/keeper/store.h"
#include "server/memory/device_executor.h"
#include "server/memory/page_copier.h"
#include "server/memory/shared_memory.h"

namespace kvkeep {

// The addresses of one shard, and the executor of its device. They never change.
struct Shard {
  DeviceExecutor& executor;
  PoolView view;
};

// Thread-safe. `mapping_mutex` (see PoolPages) guards the set of allocated chunks. Page copies hold
// it shared, and only a resize holds it exclusively.
class PoolMemory {
 public:
  struct Options {
    PoolGeometry geometry;
    int32_t shard_count = 1;
    std::string identity;  // See PoolPages::identity.
    Store* store = nullptr;
    std::string entry_name;  // The keeper's entries for the shards are under this name.
  };

  // The state of the chunks, compared with a capacity.
  struct MappingStatus {
    std::vector<uint32_t> versions;  // Each shard's mapping version; 0 for a fixed-size pool.
    int64_t allocated_shard_bytes = 0;
    bool covers_capacity = true;   // Every chunk that the capacity needs is allocated.
    bool matches_capacity = true;  // Exactly the chunks that the capacity needs are allocated.
    int32_t elastic_shard_count = 0;
  };

  // Allocates shard i on `executors[i % executors.size()]`. If `initial_capacity_pages` is positive
  // the memory is elastic, and has only the chunks for that capacity.
  static absl::StatusOr<std::unique_ptr<PoolMemory>> Create(
      Options options, absl::Span<DeviceExecutor* const> executors, int32_t initial_capacity_pages);
  // Maps the shards in `entries`. Returns kFailedPrecondition if `executors` lacks their device.
  static absl::StatusOr<std::unique_ptr<PoolMemory>> RecoverFromKeeper(
      Options options, absl::Span<DeviceExecutor* const> executors, StoreEntries& entries);

  const std::vector<Shard>& shards() const { return shards_; }
  const PoolPages& pages() const { return pages_; }

  // Stores the descriptors of all shards in the keeper.
  absl::Status PersistShards() const ABSL_LOCKS_EXCLUDED(pages_.mapping_mutex);
  // Describes a shard's memory to a worker in `response`, and appends its chunks to `descriptors`.
  absl::Status ExportShardMemory(int32_t shard_index, v1::LocalResponse& response,
                                 std::vector<Fd>& descriptors) const
      ABSL_LOCKS_EXCLUDED(pages_.mapping_mutex);

  MappingStatus GetMappingStatus(int32_t capacity_pages) const
      ABSL_LOCKS_EXCLUDED(pages_.mapping_mutex);
  // Allocates the chunks that `capacity_pages` needs and, if `may_shrink`, frees all others. After
  // an error, some shards may have been resized. Calls must not overlap.
  absl::Status ResizeShards(int32_t capacity_pages, bool may_shrink)
      ABSL_LOCKS_EXCLUDED(pages_.mapping_mutex);

 private:
  explicit PoolMemory(Options options);

  std::string GetShardEntryName(size_t shard_index) const;
  SharedMemory::Extent ComputeExtent(int32_t capacity_pages) const;
  void AddShard(SharedMemory memory) ABSL_LOCKS_EXCLUDED(pages_.mapping_mutex);

  Store& store_;
  const std::string entry_name_;
  // `pages_` and `shards_` are constant once Create or RecoverFromKeeper has returned.
  PoolPages pages_;
  std::vector<Shard> shards_;
  std::vector<SharedMemory> shard_memory_ ABSL_GUARDED_BY(pages_.mapping_mutex);
};

}  // namespace kvkeep
