// Tracks the buffers that both the daemon and this client have mapped. Internal; thread-safe.
#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <string>

#include "absl/synchronization/mutex.h"
#include "client/cpp/array.h"
#include "client/cpp/connection.h"
#include "kernels/device/device.h"

namespace kvkeep::client {

class BufferRegistry : public std::enable_shared_from_this<BufferRegistry> {
 public:
  // The buffer id that FindLocation returns for an address in a pool's mapping.
  static constexpr uint64_t kPoolMappingId = 0;

  struct Location {
    uint64_t buffer_id = 0;
    int64_t offset = 0;
  };

  explicit BufferRegistry(std::weak_ptr<Connection> connection)
      : connection_(std::move(connection)) {}

  // Creates a buffer, which is freed with the result's owner. `device_name` is a device's unique
  // name, or empty for the daemon's first device. A `transient` buffer does not survive a restart.
  absl::StatusOr<Array> CreateBuffer(const std::string& device_name, DType dtype,
                                     absl::Span<const int64_t> shape, bool transient = false)
      ABSL_LOCKS_EXCLUDED(mutex_);
  // Returns the buffer or pool mapping that contains `address`, or nullopt if there is none.
  std::optional<Location> FindLocation(const void* address) ABSL_LOCKS_EXCLUDED(mutex_);
  // Registers a pool's mapping for FindLocation, until the result is destroyed.
  std::shared_ptr<void> RegisterPoolMapping(const DeviceResource& mapping)
      ABSL_LOCKS_EXCLUDED(mutex_);

  // Returns a transient buffer of at least `bytes` bytes for one launch.
  absl::StatusOr<Array> AcquireStagingBuffer(const Device& device, int64_t bytes)
      ABSL_LOCKS_EXCLUDED(mutex_);
  // Caches a staging buffer that the daemon no longer accesses, for the next launch.
  void ReturnStagingBuffer(Array staging_buffer) ABSL_LOCKS_EXCLUDED(mutex_);

 private:
  struct Extent {
    uint64_t buffer_id;
    int64_t bytes;
  };
  struct BufferOwner;

  void RemoveExtent(const void* base_address) ABSL_LOCKS_EXCLUDED(mutex_);

  const std::weak_ptr<Connection> connection_;
  absl::Mutex mutex_;
  std::map<const char*, Extent> extents_ ABSL_GUARDED_BY(mutex_);  // Keyed by base address.
  Array cached_staging_buffer_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace kvkeep::client
