// Copies whole pages of a pool, in batches, on the GPU's copy engines.
#pragma once

#include <cstdint>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"
#include "kernels/base/pool_geometry.h"
#include "kernels/device/device.h"
#include "server/cache/base/types.h"

namespace kvkeep {

// The addresses of a pool's pages in this process.
struct PoolPages {
  struct Shard {
    Device* device = nullptr;
    char* base =
        nullptr;  // The address of page 0, which the daemon does not map in an opaque pool.
  };

  // Returns the size of a page in host memory: the concatenation of its shards' parts, each dense
  // in the order of the pool's layout.
  int64_t page_bytes() const { return geometry.page_bytes() * std::ssize(shards); }
  // Allocates zeroed, pinned host memory that is also usable for direct I/O.
  absl::StatusOr<DeviceResource> AllocateStaging(int64_t bytes) const;

  PoolGeometry geometry;
  std::vector<Shard> shards;
  // Two pools have the same identity only if equal page keys imply equal bytes.
  std::string identity;
  // Copies hold `mapping_mutex` shared. An elastic pool holds it exclusively to map or unmap
  // chunks.
  mutable absl::Mutex mapping_mutex;
};

// Owns one stream on each shard's device. Each method blocks until its copies have completed, and
// aborts the process if the GPU context has failed. Not thread-safe.
class PageCopier {
 public:
  struct HostCopy {
    PageId page = {};
    char* host_address = nullptr;
    // Adjacent copies are merged only within one region, which was pinned by a single call.
    int64_t region = 0;
  };

  static absl::StatusOr<PageCopier> Create(const PoolPages& pool);

  absl::Status CopyPagesToHost(std::vector<HostCopy> copies) {
    return CopyHostPages(std::move(copies), /*is_from_host=*/false);
  }
  absl::Status CopyPagesFromHost(std::vector<HostCopy> copies) {
    return CopyHostPages(std::move(copies), /*is_from_host=*/true);
  }
  absl::Status CopyPagesOnDevice(absl::Span<const PageId> source_pages,
                                 absl::Span<const PageId> destination_pages);

 private:
  explicit PageCopier(const PoolPages& pool) : pool_(&pool) {}

  absl::Status CopyHostPages(std::vector<HostCopy> copies, bool is_from_host);
  // Calls `build_ranges(shard, ranges)` for each shard, and copies the ranges that it appends.
  template <typename RangeBuilder>
  absl::Status CopyRangesAndWait(RangeBuilder build_ranges);
  // Returns the number of contiguous segments in a page: 1, or in a layer-major pool one for each
  // layer's K and V.
  int64_t CountSegments() const;
  int64_t GetSegmentBytes() const { return pool_->geometry.page_bytes() / CountSegments(); }
  int64_t GetSegmentPitch() const { return pool_->geometry.page_count * GetSegmentBytes(); }
  char* GetFirstSegment(size_t shard, PageId page) const;

  const PoolPages* pool_;
  std::vector<DeviceResource> streams_;
};

}  // namespace kvkeep
