// The StorageBackend of a host tier: shared memory that the keeper holds and that each server pins
// in the background. A page that fails its checksum is a miss.
#pragma once

#include <memory>
#include <string>

#include "server/keeper/store.h"
#include "server/memory/page_copier.h"
#include "server/tiers/storage_backend.h"

namespace kvkeep {

// Reuses the memory of `entry` if it has the expected size. Otherwise allocates new memory and
// stores it in `store` as `entry_name`. Returns kResourceExhausted if host memory is insufficient.
absl::StatusOr<std::unique_ptr<StorageBackend>> OpenHostBackend(const PoolPages& pool_pages,
                                                                int32_t slot_count,
                                                                StoreEntry entry, Store& store,
                                                                const std::string& entry_name);

}  // namespace kvkeep
