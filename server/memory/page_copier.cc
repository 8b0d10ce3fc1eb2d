#include "server/memory/page_copier.h"

#include <sys/mman.h>

#include <algorithm>
#include <memory>

#include "kernels/base/status_macros.h"
#include "server/base/log.h"
#include "server/cache/base/page_array.h"
#include "server/keeper/status_page.h"

namespace kvkeep {

// Pins ordinary host memory, because memory from cudaHostAlloc is not always usable for direct I/O.
absl::StatusOr<DeviceResource> PoolPages::AllocateStaging(int64_t bytes) const {
  KVKEEP_ASSIGN_OR_RETURN(DeviceResource memory, GetCpuDevice().AllocateMemory(bytes));
  madvise(memory.data(), bytes, MADV_HUGEPAGE);
  KVKEEP_ASSIGN_OR_RETURN(DeviceResource pinned,
                          shards[0].device->RegisterHostMemory(memory.data(), bytes));
  void* const data = memory.data();
  // std::pair destroys `second` first, so the memory is unpinned before it is freed.
  auto resources = std::make_shared<std::pair<DeviceResource, DeviceResource>>(std::move(memory),
                                                                               std::move(pinned));
  return DeviceResource(data, bytes, [resources](void*) mutable { resources = nullptr; });
}

absl::StatusOr<PageCopier> PageCopier::Create(const PoolPages& pool) {
  PageCopier copier(pool);
  for (const PoolPages::Shard& shard : pool.shards) {
    KVKEEP_ASSIGN_OR_RETURN(copier.streams_.emplace_back(), shard.device->CreateStream());
  }
  return copier;
}

int64_t PageCopier::CountSegments() const {
  const PoolGeometry& geometry = pool_->geometry;
  return geometry.layout == Layout::kLayerMajor ? geometry.page_layers * geometry.kv_tensor_count()
                                                : 1;
}

char* PageCopier::GetFirstSegment(size_t shard, PageId page) const {
  return pool_->shards[shard].base + ToPageNumber(page) * GetSegmentBytes();
}

template <typename RangeBuilder>
absl::Status PageCopier::CopyRangesAndWait(RangeBuilder build_ranges) {
  const absl::ReaderMutexLock lock(&pool_->mapping_mutex);
  const DeviceWorkGuard device_work(pool_->shards[0].device->id());
  absl::Status status;
  std::vector<Device::CopyRange> ranges;
  for (size_t shard = 0; shard < streams_.size(); ++shard) {
    ranges.clear();
    build_ranges(shard, ranges);
    status.Update(pool_->shards[shard].device->CopyRanges(ranges, {streams_[shard].data()}));
  }
  for (size_t shard = 0; shard < streams_.size(); ++shard) {
    Device& device = *pool_->shards[shard].device;
    DieIfFailed(GetName(device.id()), device.SleepUntilStreamIdle({streams_[shard].data()}));
  }
  return status;
}

absl::Status PageCopier::CopyHostPages(std::vector<HostCopy> copies, bool is_from_host) {
  std::ranges::sort(copies, {}, &HostCopy::page);
  return CopyRangesAndWait([&](size_t shard, std::vector<Device::CopyRange>& ranges) {
    int64_t region = -1;
    for (const HostCopy& copy : copies) {
      char* const host_address = copy.host_address + shard * pool_->geometry.page_bytes();
      char* const pool_address = GetFirstSegment(shard, copy.page);
      const Device::CopyRange range =
          is_from_host ? Device::CopyRange{pool_address,    host_address,      GetSegmentBytes(),
                                           CountSegments(), GetSegmentPitch(), GetSegmentBytes()}
                       : Device::CopyRange{host_address,    pool_address,      GetSegmentBytes(),
                                           CountSegments(), GetSegmentBytes(), GetSegmentPitch()};
      if (std::exchange(region, copy.region) == copy.region && range.rows == 1 &&
          ranges.back().destination + ranges.back().bytes == range.destination &&
          ranges.back().source + ranges.back().bytes == range.source) {
        ranges.back().bytes += range.bytes;
      } else {
        ranges.push_back(range);
      }
    }
  });
}

absl::Status PageCopier::CopyPagesOnDevice(absl::Span<const PageId> source_pages,
                                           absl::Span<const PageId> destination_pages) {
  return CopyRangesAndWait([&](size_t shard, std::vector<Device::CopyRange>& ranges) {
    for (size_t i = 0; i < source_pages.size(); ++i) {
      ranges.push_back({GetFirstSegment(shard, destination_pages[i]),
                        GetFirstSegment(shard, source_pages[i]), GetSegmentBytes(), CountSegments(),
                        GetSegmentPitch(), GetSegmentPitch()});
    }
  });
}

}  // namespace kvkeep
