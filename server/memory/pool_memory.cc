#include "server/memory/pool_memory.h"

#include <utility>

#include "absl/strings/str_cat.h"
#include "kernels/base/status_macros.h"
#include "kernels/device/chunk_mapping.h"

namespace kvkeep {

PoolMemory::PoolMemory(Options options)
    : store_(*options.store), entry_name_(std::move(options.entry_name)) {
  pages_.geometry = std::move(options.geometry);
  pages_.identity = std::move(options.identity);
}

absl::StatusOr<std::unique_ptr<PoolMemory>> PoolMemory::Create(
    Options options, absl::Span<DeviceExecutor* const> executors, int32_t initial_capacity_pages) {
  const int32_t shard_count = options.shard_count;
  const int64_t shard_bytes = options.geometry.bytes() - GetFirstChunkOffset(options.geometry);
  std::unique_ptr<PoolMemory> memory(new PoolMemory(std::move(options)));
  for (int32_t index = 0; index < shard_count; ++index) {
    DeviceExecutor& executor = *executors[index % executors.size()];
    KVKEEP_ASSIGN_OR_RETURN(
        SharedMemory shard,
        initial_capacity_pages > 0
            ? SharedMemory::CreateElastic(executor, shard_bytes,
                                          memory->ComputeExtent(initial_capacity_pages))
            : SharedMemory::Create(executor, shard_bytes));
    memory->AddShard(std::move(shard));
  }
  return memory;
}

absl::StatusOr<std::unique_ptr<PoolMemory>> PoolMemory::RecoverFromKeeper(
    Options options, absl::Span<DeviceExecutor* const> executors, StoreEntries& entries) {
  const int32_t shard_count = options.shard_count;
  const int64_t shard_bytes = options.geometry.bytes() - GetFirstChunkOffset(options.geometry);
  std::unique_ptr<PoolMemory> memory(new PoolMemory(std::move(options)));
  for (int32_t index = 0; index < shard_count; ++index) {
    KVKEEP_ASSIGN_OR_RETURN(
        SharedMemory shard,
        SharedMemory::RecoverFromKeeper(entries, memory->GetShardEntryName(index), executors));
    if (shard.mapping.bytes() < shard_bytes) {
      return DataLoss("shard %d has %d bytes; expected at least %d", index, shard.mapping.bytes(),
                      shard_bytes);
    }
    memory->AddShard(std::move(shard));
  }
  return memory;
}

std::string PoolMemory::GetShardEntryName(size_t shard_index) const {
  return absl::StrCat(entry_name_, "/shard/", shard_index);
}

SharedMemory::Extent PoolMemory::ComputeExtent(int32_t capacity_pages) const {
  // The extent also includes the padding page, and the RoPE tables after the last page.
  const int64_t offset = GetFirstChunkOffset(pages_.geometry);
  return {.head_end = (capacity_pages + int64_t{1}) * pages_.geometry.page_bytes() - offset,
          .tail_begin = pages_.geometry.tables_offset() - offset};
}

void PoolMemory::AddShard(SharedMemory memory) {
  Device& device = memory.executor->device();
  char* const base = memory.mapping.as<char>() - GetFirstChunkOffset(pages_.geometry);
  pages_.shards.push_back({&device, base});
  shards_.push_back({*memory.executor, PoolView(pages_.geometry, base, device.id())});
  const absl::MutexLock lock(&pages_.mapping_mutex);
  shard_memory_.push_back(std::move(memory));
}

absl::Status PoolMemory::PersistShards() const {
  const absl::ReaderMutexLock lock(&pages_.mapping_mutex);
  for (size_t index = 0; index < shard_memory_.size(); ++index) {
    KVKEEP_RETURN_IF_ERROR(
        shard_memory_[index].PersistDescriptors(store_, GetShardEntryName(index)));
  }
  return absl::OkStatus();
}

absl::Status PoolMemory::ExportShardMemory(int32_t shard_index, v1::LocalResponse& response,
                                           std::vector<Fd>& descriptors) const {
  if (shard_index < 0 || shard_index >= std::ssize(shards_)) {
    return OutOfRange("shard %d is out of range: the pool has %d shards", shard_index,
                      shards_.size());
  }
  const absl::ReaderMutexLock lock(&pages_.mapping_mutex);
  return shard_memory_[shard_index].ExportDescriptors(response, descriptors);
}

PoolMemory::MappingStatus PoolMemory::GetMappingStatus(int32_t capacity_pages) const {
  const SharedMemory::Extent extent = ComputeExtent(capacity_pages);
  const absl::ReaderMutexLock lock(&pages_.mapping_mutex);
  MappingStatus status = {.allocated_shard_bytes = shard_memory_[0].CountAllocatedBytes()};
  for (const SharedMemory& shard : shard_memory_) {
    status.versions.push_back(shard.versions.version());
    status.covers_capacity &= shard.CoversExtent(extent);
    status.matches_capacity &= shard.MatchesExtent(extent);
    status.elastic_shard_count += shard.versions.chunks_size() > 0;
  }
  return status;
}

absl::Status PoolMemory::ResizeShards(int32_t capacity_pages, bool may_shrink) {
  for (size_t index = 0; index < shards_.size(); ++index) {
    SharedMemory::ChunkChanges changes;
    {
      // Allocating chunks is slow, so it takes only a reader lock, which does not block page
      // copies.
      const absl::ReaderMutexLock lock(&pages_.mapping_mutex);
      KVKEEP_ASSIGN_OR_RETURN(changes, std::as_const(shard_memory_)[index].PrepareResize(
                                           ComputeExtent(capacity_pages), may_shrink));
    }
    if (changes.chunk_indices.empty()) continue;
    const absl::MutexLock lock(&pages_.mapping_mutex);
    KVKEEP_RETURN_IF_ERROR(
        shard_memory_[index].CommitResize(changes, store_, GetShardEntryName(index)));
  }
  return absl::OkStatus();
}

}  // namespace kvkeep
