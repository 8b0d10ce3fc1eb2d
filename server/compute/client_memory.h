// The memory that one client shares with the daemon for daemon launches: buffers that the daemon
// allocated for it, and its own allocations, which the daemon imports through CUDA IPC.
#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"
#include "absl/time/time.h"
#include "kernels/device/device.h"
#include "kvkeep/v1/compute.pb.h"

namespace kvkeep {

// Thread-safe.
class ClientMemory {
 public:
  // References that keep the memory of resolved tensors mapped, even if the client frees it.
  using MappingRefs = std::vector<std::shared_ptr<const DeviceResource>>;

  // Importing an allocation costs far more than a launch, so imports are cached. They must expire,
  // because memory that the client has freed is released only when the daemon closes its import.
  static constexpr absl::Duration kIdleImportTimeout = absl::Seconds(2);

  bool HasBuffer(uint64_t buffer_id) ABSL_LOCKS_EXCLUDED(mutex_);
  absl::Status AddBuffer(uint64_t buffer_id, DeviceResource mapping, DeviceId device)
      ABSL_LOCKS_EXCLUDED(mutex_);
  void FreeBuffer(uint64_t buffer_id) ABSL_LOCKS_EXCLUDED(mutex_);

  // Returns a view of `shared`, after checking that it lies within its memory, and adds a reference
  // to that memory to `mapping_refs`. A view of `host_data` points into `shared`.
  absl::StatusOr<Tensor> ResolveTensor(const v1::SharedTensor& shared, Device& device,
                                       MappingRefs& mapping_refs) ABSL_LOCKS_EXCLUDED(mutex_);

  // Closes the imports that were last used before `time`. Returns true if any import remains open.
  bool CloseImportsUnusedSince(absl::Time time) ABSL_LOCKS_EXCLUDED(mutex_);

 private:
  struct Region {
    std::shared_ptr<const DeviceResource> memory;
    DeviceId device;
    absl::Time last_use_time;
  };

  absl::StatusOr<Region> FindOrImportRegion(const v1::SharedTensor& shared, Device& device)
      ABSL_LOCKS_EXCLUDED(mutex_);

  absl::Mutex mutex_;
  absl::flat_hash_map<uint64_t, Region> buffers_ ABSL_GUARDED_BY(mutex_);     // Keyed by id.
  absl::flat_hash_map<std::string, Region> imports_ ABSL_GUARDED_BY(mutex_);  // Keyed by handle.
};

}  // namespace kvkeep
