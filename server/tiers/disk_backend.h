// The StorageBackend of a disk tier. Its pages survive a reboot, and a page that fails its checksum
// is a miss.
#pragma once

#include <memory>

#include "server/memory/page_copier.h"
#include "server/tiers/disk_files.h"

namespace kvkeep {

// Creates a backend on the files of `open_result`. `requested_slot_count` is the `slot_count` that
// was passed to DiskFiles::Open.
absl::StatusOr<std::unique_ptr<StorageBackend>> CreateDiskBackend(const PoolPages& pool_pages,
                                                                  const DiskTierLocation& location,
                                                                  DiskFiles::OpenResult open_result,
                                                                  int32_t requested_slot_count);

}  // namespace kvkeep
