// A worker's mapping of one shard, whose addresses never change. Internal; thread-safe.
//
// The shard of an opaque pool is mapped as private memory that ends with page 0, directly followed
// by the daemon's chunks, which begin with page 1.
#pragma once

#include <atomic>
#include <cstdint>
#include <memory>
#include <vector>

#include "absl/status/statusor.h"
#include "client/cpp/annotated_mutex.h"
#include "kernels/base/pool_geometry.h"
#include "kernels/device/device.h"
#include "kvkeep/v1/local.pb.h"

namespace kvkeep::client {

class PoolImpl;

// One version of a shard's chunks.
struct ShardChunks {
  // Takes `descriptors`, which the daemon sent with `response`.
  static absl::StatusOr<ShardChunks> TakeFromResponse(const v1::LocalResponse& response,
                                                      absl::Span<Fd> descriptors);
  // Requests the current version from the daemon.
  static absl::StatusOr<ShardChunks> FetchFromDaemon(PoolImpl& pool, int32_t shard);

  v1::ChunkVersions versions;
  std::vector<Fd> descriptors;  // Indexed by chunk. An absent chunk has an invalid descriptor.
};

class ShardMapping {
 public:
  // Maps `chunks`, whose sizes are in `response`.
  static absl::StatusOr<std::unique_ptr<ShardMapping>> Create(Device& device,
                                                              const PoolGeometry& geometry,
                                                              const v1::LocalResponse& response,
                                                              const ShardChunks& chunks);

  // Returns the address of page 0.
  char* base() const { return shared_range_.as<char>() - private_page_bytes_; }
  const DeviceResource& address_range() const { return address_range_; }

  // Maps the chunks that have changed, or retains `chunks` for EndRedirection. Ignores a version
  // that is not newer than the current one. After an error the mapping must not be used.
  // REQUIRES: no kernel or copy is accessing the chunks that have changed.
  absl::Status UpdateChunks(ShardChunks chunks) ABSL_LOCKS_EXCLUDED(mutex_);

  // Waits for the device, and maps private scratch memory in place of the daemon's chunks. The
  // descriptors for EndRedirection are fetched first, so that only this call needs the daemon.
  absl::Status RedirectToScratch(PoolImpl& pool, int32_t shard) ABSL_LOCKS_EXCLUDED(mutex_);
  // Waits for the device, maps the daemon's chunks again, and zeroes the private page.
  absl::Status EndRedirection() ABSL_LOCKS_EXCLUDED(mutex_);
  bool is_redirected() const { return is_redirected_; }

 private:
  ShardMapping(Device& device, int64_t chunk_bytes, int64_t private_page_bytes)
      : device_(device), chunk_bytes_(chunk_bytes), private_page_bytes_(private_page_bytes) {}

  absl::Status MapAllChunks(absl::Span<const Fd> descriptors) const;
  // Allocates a zeroed chunk that no other process maps, and maps it at `placement`.
  absl::Status MapPrivateChunk(const Device::ChunkPlacement& placement) const;
  absl::Status MapScratchChunks() const;
  absl::Status ZeroAndWait(char* address, int64_t bytes) const;
  absl::Status RestoreChunks() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  Device& device_;
  const int64_t chunk_bytes_;
  const int64_t private_page_bytes_;
  // Both ranges are constant after Create. `shared_range_` is the part of `address_range_` that
  // maps the daemon's chunks, and owns nothing.
  DeviceResource address_range_;
  DeviceResource shared_range_;

  AnnotatedMutex mutex_;
  // The newest version. It has descriptors only during a redirection, because a forked child would
  // inherit them and keep the pool's memory allocated.
  ShardChunks chunks_ ABSL_GUARDED_BY(mutex_);
  std::atomic<bool> is_redirected_ = false;  // Written under `mutex_`.
};

}  // namespace kvkeep::client
