// Device memory that the daemon allocates in chunks, maps at contiguous addresses, and exports to
// clients by file descriptor. It backs pool shards and client buffers.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "kvkeep/v1/local.pb.h"
#include "server/keeper/store.h"
#include "server/memory/device_executor.h"

namespace kvkeep {

// Not thread-safe. Elastic memory reserves all addresses, but allocates only some of its chunks.
struct SharedMemory {
  // The byte offsets of elastic memory that must be allocated: [0, head_end) and [tail_begin, end).
  // The default value includes all offsets.
  struct Extent {
    int64_t head_end = 0;
    int64_t tail_begin = 0;
  };

  // The result of PrepareResize.
  struct ChunkChanges {
    std::vector<int> chunk_indices;  // The chunks to allocate or free.
    std::vector<Fd> replacements;    // The descriptors of new chunks, indexed by chunk.
  };

  // Allocates at least `bytes` of zeroed memory, in few enough chunks that their descriptors fit in
  // one packet. Returns kResourceExhausted if the device has too little free memory.
  static absl::StatusOr<SharedMemory> Create(DeviceExecutor& executor, int64_t bytes);
  // Like Create, but uses the smallest possible chunks, and allocates only those within `extent`.
  static absl::StatusOr<SharedMemory> CreateElastic(DeviceExecutor& executor, int64_t bytes,
                                                    Extent extent);
  // Takes the entry that PersistDescriptors stored from `entries`, and maps it. Returns
  // kFailedPrecondition if none of `executors` has its device.
  static absl::StatusOr<SharedMemory> RecoverFromKeeper(
      StoreEntries& entries, const std::string& entry_name,
      absl::Span<DeviceExecutor* const> executors);

  // Stores the chunks' descriptors in the keeper, so that the memory outlives this server.
  absl::Status PersistDescriptors(Store& store, const std::string& entry_name) const;
  // Describes the memory to a client in `response`, and appends its chunks to `descriptors`.
  absl::Status ExportDescriptors(v1::LocalResponse& response, std::vector<Fd>& descriptors) const;

  // Allocates the missing chunks within `extent` and, if `may_shrink`, selects the chunks outside
  // `extent` to be freed. The mapping does not change. REQUIRES: the memory is elastic.
  absl::StatusOr<ChunkChanges> PrepareResize(Extent extent, bool may_shrink) const;
  // Persists and maps `changes`, and moves the replaced chunks into `changes`. On error the memory
  // is unchanged.
  absl::Status CommitResize(ChunkChanges& changes, Store& store, const std::string& entry_name);

  // Returns true if every chunk within `extent` is allocated.
  bool CoversExtent(Extent extent) const;
  // Returns true if exactly the chunks within `extent` are allocated.
  bool MatchesExtent(Extent extent) const;
  int64_t CountAllocatedBytes() const;

  DeviceExecutor* executor = nullptr;
  std::vector<Fd> chunks;  // The descriptor of an unallocated chunk is not valid.
  int64_t chunk_bytes = 0;
  DeviceResource mapping;
  v1::ChunkVersions versions;  // Empty unless the memory is elastic.
};

}  // namespace kvkeep
