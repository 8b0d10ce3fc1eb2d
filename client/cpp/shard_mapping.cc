#include "client/cpp/shard_mapping.h"

#include <algorithm>
#include <utility>

#include "client/cpp/pool_impl.h"
#include "kernels/device/chunk_mapping.h"

namespace kvkeep::client {
namespace {

// The size of the largest scratch chunk. It must fit in the memory that the pool leaves free, and a
// smaller size needs more mappings, each of which costs several driver calls.
constexpr int64_t kMaxScratchChunkBytes = int64_t{128} << 20;
// Each scratch chunk is smaller than the shard or the previous chunk by at least this factor.
constexpr int64_t kScratchSizeRatio = 16;

}  // namespace

absl::StatusOr<ShardChunks> ShardChunks::TakeFromResponse(const v1::LocalResponse& response,
                                                          absl::Span<Fd> descriptors) {
  ShardChunks chunks = {response.versions(),
                        ExpandChunkDescriptors(response.versions().chunks(), descriptors)};
  if (std::ssize(chunks.descriptors) * response.chunk_bytes() < response.bytes()) {
    return ResourceExhausted("too many open files: received only %d of the shard's descriptors",
                             descriptors.size());
  }
  return chunks;
}

absl::StatusOr<ShardChunks> ShardChunks::FetchFromDaemon(PoolImpl& pool, int32_t shard) {
  v1::LocalRequest request;
  request.mutable_remap()->set_pool(pool.info().id());
  request.mutable_remap()->set_shard(shard);
  v1::LocalResponse response;
  KVKEEP_ASSIGN_OR_RETURN(std::vector<Fd> descriptors,
                          pool.connection().SendLocalRequest(request, response));
  return TakeFromResponse(response, absl::MakeSpan(descriptors));
}

absl::StatusOr<std::unique_ptr<ShardMapping>> ShardMapping::Create(
    Device& device, const PoolGeometry& geometry, const v1::LocalResponse& response,
    const ShardChunks& chunks) {
  std::unique_ptr<ShardMapping> mapping(
      new ShardMapping(device, response.chunk_bytes(), GetFirstChunkOffset(geometry)));
  const int64_t private_bytes = RoundUp(mapping->private_page_bytes_, device.chunk_granularity());
  KVKEEP_ASSIGN_OR_RETURN(mapping->address_range_,
                          device.ReserveAddresses(private_bytes + response.bytes()));
  char* const begin = mapping->address_range_.as<char>();
  mapping->shared_range_ = DeviceResource(begin + private_bytes, response.bytes(), [](void*) {});
  if (private_bytes > 0) KVKEEP_RETURN_IF_ERROR(mapping->MapPrivateChunk({begin, private_bytes}));
  KVKEEP_RETURN_IF_ERROR(mapping->MapAllChunks(chunks.descriptors));
  const AnnotatedMutexLock lock(&mapping->mutex_);
  mapping->chunks_.versions = chunks.versions;
  return mapping;
}

absl::Status ShardMapping::MapAllChunks(absl::Span<const Fd> descriptors) const {
  for (int64_t index = 0; index < std::ssize(descriptors); ++index) {
    KVKEEP_RETURN_IF_ERROR(device_.RemapChunk(shared_range_, descriptors, chunk_bytes_, index));
  }
  return absl::OkStatus();
}

absl::Status ShardMapping::ZeroAndWait(char* address, int64_t bytes) const {
  KVKEEP_ASSIGN_OR_RETURN(const DeviceResource stream, device_.CreateStream());
  KVKEEP_RETURN_IF_ERROR(device_.ZeroMemory(address, bytes, {stream.data()}));
  return device_.SynchronizeStream({stream.data()});
}

absl::Status ShardMapping::MapPrivateChunk(const Device::ChunkPlacement& placement) const {
  const absl::StatusOr<Fd> chunk = device_.CreateChunk(placement.chunk_bytes);
  KVKEEP_RETURN_IF_ERROR(AnnotateStatus(
      chunk.status(),
      absl::StrFormat("cannot allocate %d bytes of private memory", placement.chunk_bytes)));
  KVKEEP_RETURN_IF_ERROR(device_.MapChunk(*chunk, placement));
  // A new memfd is already zero, and uses no memory until it is written.
  if (!device_.id().is_cuda()) return absl::OkStatus();
  return ZeroAndWait(placement.address, placement.chunk_bytes);
}

// A chunk can only be mapped whole, so successively smaller chunks cover the remainder.
absl::Status ShardMapping::MapScratchChunks() const {
  KVKEEP_ASSIGN_OR_RETURN(const Device::MemoryUsage usage, device_.GetMemoryUsage());
  const int64_t granularity = device_.chunk_granularity();
  const int64_t total_bytes = shared_range_.bytes();
  int64_t max_bytes =
      std::min({kMaxScratchChunkBytes, usage.free_bytes / 2, total_bytes / kScratchSizeRatio});
  for (int64_t offset = 0; offset < total_bytes; max_bytes /= kScratchSizeRatio) {
    const int64_t bytes = std::max(granularity, max_bytes / granularity * granularity);
    const int64_t repeat_count = (total_bytes - offset) / bytes;
    if (repeat_count == 0) continue;
    KVKEEP_RETURN_IF_ERROR(
        MapPrivateChunk({shared_range_.as<char>() + offset, bytes, repeat_count}));
    offset += repeat_count * bytes;
  }
  return absl::OkStatus();
}

absl::Status ShardMapping::UpdateChunks(ShardChunks chunks) {
  const AnnotatedMutexLock lock(&mutex_);
  if (chunks.versions.version() <= chunks_.versions.version()) return absl::OkStatus();
  if (!is_redirected_) {
    KVKEEP_RETURN_IF_ERROR(RemapChangedChunks(device_, shared_range_, chunk_bytes_,
                                              chunks.descriptors, chunks_.versions.chunks(),
                                              chunks.versions.chunks()));
    chunks.descriptors.clear();
  }
  chunks_ = std::move(chunks);
  return absl::OkStatus();
}

absl::Status ShardMapping::RedirectToScratch(PoolImpl& pool, int32_t shard) {
  // Holding the lock during the request prevents UpdateChunks from applying a newer version first.
  const AnnotatedMutexLock lock(&mutex_);
  if (is_redirected_) return FailedPrecondition("the pages are already redirected");
  KVKEEP_RETURN_IF_ERROR(device_.SynchronizeAllStreams());
  KVKEEP_ASSIGN_OR_RETURN(chunks_, ShardChunks::FetchFromDaemon(pool, shard));
  is_redirected_ = true;
  absl::Status status = MapScratchChunks();
  if (!status.ok()) RestoreChunks().IgnoreError();
  return status;
}

absl::Status ShardMapping::EndRedirection() {
  const AnnotatedMutexLock lock(&mutex_);
  if (!is_redirected_) return FailedPrecondition("the pages are not redirected");
  return RestoreChunks();
}

absl::Status ShardMapping::RestoreChunks() {
  KVKEEP_RETURN_IF_ERROR(device_.SynchronizeAllStreams());
  KVKEEP_RETURN_IF_ERROR(MapAllChunks(chunks_.descriptors));
  KVKEEP_RETURN_IF_ERROR(ZeroAndWait(base(), private_page_bytes_));
  chunks_.descriptors.clear();
  is_redirected_ = false;
  return absl::OkStatus();
}

}  // namespace kvkeep::client
