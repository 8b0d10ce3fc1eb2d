#include "server/memory/shared_memory.h"

#include <algorithm>

#include "kernels/base/byte_size.h"
#include "kernels/base/status_macros.h"
#include "kernels/device/chunk_mapping.h"
#include "kvkeep/v1/stored.pb.h"
#include "proto/cpp/local_socket.h"
#include "server/base/log.h"

namespace kvkeep {
namespace {

// The last chunk is always required: it may be shorter than the others, so the placeholder that is
// mapped for an unallocated chunk would not fit there.
bool IsChunkRequired(const SharedMemory& memory, size_t chunk_index, SharedMemory::Extent extent) {
  const int64_t begin = static_cast<int64_t>(chunk_index) * memory.chunk_bytes;
  return begin < extent.head_end || begin + memory.chunk_bytes > extent.tail_begin ||
         chunk_index + 1 == memory.chunks.size();
}

// Returns one descriptor for each chunk of `memory`, whose size is `total_bytes`. It is a new
// zeroed chunk where `extent` requires one that is not allocated, and is invalid elsewhere.
absl::StatusOr<std::vector<Fd>> AllocateMissingChunks(const SharedMemory& memory,
                                                      int64_t total_bytes,
                                                      SharedMemory::Extent extent) {
  Device& device = memory.executor->device();
  std::vector<int64_t> sizes;
  int64_t required_bytes = 0;
  for (size_t i = 0; i < memory.chunks.size(); ++i) {
    const bool is_missing = !memory.chunks[i].valid() && IsChunkRequired(memory, i, extent);
    const int64_t remaining_bytes = total_bytes - static_cast<int64_t>(i) * memory.chunk_bytes;
    required_bytes +=
        sizes.emplace_back(is_missing ? std::min(memory.chunk_bytes, remaining_bytes) : 0);
  }
  std::vector<Fd> chunks(sizes.size());
  if (required_bytes == 0) return chunks;
  KVKEEP_ASSIGN_OR_RETURN(const Device::MemoryUsage usage, device.GetMemoryUsage());
  if (required_bytes > usage.free_bytes) {
    return ResourceExhausted("cannot allocate %s: device %s has %s free of %s",
                             FormatSize(required_bytes), GetName(device.id()),
                             FormatSize(usage.free_bytes), FormatSize(usage.total_bytes));
  }
  int64_t allocated_bytes = 0;
  for (size_t i = 0; i < sizes.size(); allocated_bytes += sizes[i++]) {
    if (sizes[i] == 0) continue;
    absl::StatusOr<Fd> chunk = device.CreateChunk(sizes[i]);
    KVKEEP_RETURN_IF_ERROR(AnnotateStatus(
        chunk.status(), absl::StrFormat("cannot allocate %s: device %s provided only %s",
                                        FormatSize(required_bytes), GetName(device.id()),
                                        FormatSize(allocated_bytes))));
    chunks[i] = *std::move(chunk);
    // A new memfd is already zero, and uses no memory until it is written.
    if (!device.id().is_cuda()) continue;
    KVKEEP_ASSIGN_OR_RETURN(const DeviceResource mapping,
                            device.MapChunks({&chunks[i], 1}, sizes[i], sizes[i]));
    KVKEEP_RETURN_IF_ERROR(device.ZeroMemory(mapping.data(), sizes[i], Stream{}));
    KVKEEP_RETURN_IF_ERROR(device.SynchronizeStream(Stream{}));
  }
  return chunks;
}

absl::StatusOr<SharedMemory> AllocateAndMapChunks(DeviceExecutor& executor, int64_t bytes,
                                                  int64_t chunk_alignment_bytes,
                                                  SharedMemory::Extent extent) {
  bytes = RoundUp(bytes, executor.device().chunk_granularity());
  SharedMemory memory = {&executor};
  memory.chunk_bytes = RoundUp(bytes / (kMaxDescriptors - 1) + 1, chunk_alignment_bytes);
  memory.chunks.resize((bytes - 1) / memory.chunk_bytes + 1);
  KVKEEP_ASSIGN_OR_RETURN(memory.chunks, AllocateMissingChunks(memory, bytes, extent));
  KVKEEP_ASSIGN_OR_RETURN(memory.mapping,
                          executor.device().MapChunks(memory.chunks, memory.chunk_bytes, bytes));
  return memory;
}

}  // namespace

absl::StatusOr<SharedMemory> SharedMemory::Create(DeviceExecutor& executor, int64_t bytes) {
  // kMaxBytes exceeds any device's memory, and rounding it up cannot overflow.
  constexpr int64_t kMaxBytes = int64_t{1} << 60;
  constexpr int64_t kChunkAlignmentBytes = int64_t{1} << 30;
  return AllocateAndMapChunks(executor, std::min(bytes, kMaxBytes), kChunkAlignmentBytes, {});
}

absl::StatusOr<SharedMemory> SharedMemory::CreateElastic(DeviceExecutor& executor, int64_t bytes,
                                                         Extent extent) {
  KVKEEP_ASSIGN_OR_RETURN(
      SharedMemory memory,
      AllocateAndMapChunks(executor, bytes, executor.device().chunk_granularity(), extent));
  memory.versions.set_version(1);
  for (const Fd& chunk : memory.chunks) memory.versions.add_chunks(chunk.valid() ? 1 : 0);
  return memory;
}

absl::StatusOr<SharedMemory> SharedMemory::RecoverFromKeeper(
    StoreEntries& entries, const std::string& entry_name,
    absl::Span<DeviceExecutor* const> executors) {
  v1::StoredMemory stored;
  SharedMemory memory;
  KVKEEP_ASSIGN_OR_RETURN(std::vector<Fd> allocated_chunks, TakeEntry(entries, entry_name, stored));
  memory.chunks =
      ExpandChunkDescriptors(stored.versions().chunks(), absl::MakeSpan(allocated_chunks));
  memory.chunk_bytes = stored.chunk_bytes();
  memory.versions = stored.versions();
  if (stored.bytes() < 1 || stored.chunk_bytes() < 1 ||
      (stored.bytes() - 1) / stored.chunk_bytes() + 1 != std::ssize(memory.chunks) ||
      !memory.chunks[0].valid()) {
    return DataLoss("%s has an invalid chunk list: %d chunks for bytes=%d and chunk_bytes=%d",
                    entry_name, memory.chunks.size(), stored.bytes(), stored.chunk_bytes());
  }
  for (DeviceExecutor* executor : executors) {
    if (executor->device().unique_name() == stored.device()) memory.executor = executor;
  }
  if (memory.executor == nullptr) {
    return FailedPrecondition("%s is on device %s, which is not listed in --device", entry_name,
                              stored.device());
  }
  absl::StatusOr<DeviceResource> mapping =
      memory.executor->device().MapChunks(memory.chunks, stored.chunk_bytes(), stored.bytes());
  if (!mapping.ok()) {
    return FailedPrecondition("cannot map %s: %s", entry_name, mapping.status().message());
  }
  memory.mapping = *std::move(mapping);
  return memory;
}

absl::Status SharedMemory::PersistDescriptors(Store& store, const std::string& entry_name) const {
  v1::StoredMemory stored;
  stored.set_device(executor->device().unique_name());
  stored.set_bytes(mapping.bytes());
  stored.set_chunk_bytes(chunk_bytes);
  if (versions.version() != 0) *stored.mutable_versions() = versions;
  std::vector<int> allocated_fds = GetRawFds(chunks);
  std::erase(allocated_fds, Fd().get());
  return store.PutEntry(entry_name, stored.SerializeAsString(), allocated_fds);
}

absl::Status SharedMemory::ExportDescriptors(v1::LocalResponse& response,
                                             std::vector<Fd>& descriptors) const {
  for (const Fd& chunk : chunks) {
    if (chunk.valid() && !descriptors.emplace_back(chunk.Duplicate()).valid()) {
      return MakeErrnoError("duplicating the descriptor of a memory chunk");
    }
  }
  response.set_device(executor->device().unique_name());
  response.set_bytes(mapping.bytes());
  response.set_chunk_bytes(chunk_bytes);
  if (versions.version() != 0) *response.mutable_versions() = versions;
  return absl::OkStatus();
}

absl::StatusOr<SharedMemory::ChunkChanges> SharedMemory::PrepareResize(Extent extent,
                                                                       bool may_shrink) const {
  ChunkChanges changes;
  KVKEEP_ASSIGN_OR_RETURN(changes.replacements,
                          AllocateMissingChunks(*this, mapping.bytes(), extent));
  for (int i = 0; i < std::ssize(chunks); ++i) {
    const bool should_free = may_shrink && chunks[i].valid() && !IsChunkRequired(*this, i, extent);
    if (changes.replacements[i].valid() || should_free) changes.chunk_indices.push_back(i);
  }
  return changes;
}

absl::Status SharedMemory::CommitResize(ChunkChanges& changes, Store& store,
                                        const std::string& entry_name) {
  const v1::ChunkVersions old_versions = versions;
  versions.set_version(old_versions.version() + 1);
  for (const int i : changes.chunk_indices) {
    std::swap(chunks[i], changes.replacements[i]);
    versions.set_chunks(i, chunks[i].valid() ? versions.version() : 0);
  }
  if (absl::Status status = PersistDescriptors(store, entry_name); !status.ok()) {
    for (const int i : changes.chunk_indices) std::swap(chunks[i], changes.replacements[i]);
    versions = old_versions;
    return status;
  }
  // A failure leaves unmapped addresses, so this server cannot continue. The next server maps the
  // chunks that the keeper now has.
  DieIfFailed(entry_name, RemapChangedChunks(executor->device(), mapping, chunk_bytes, chunks,
                                             old_versions.chunks(), versions.chunks()));
  return absl::OkStatus();
}

bool SharedMemory::CoversExtent(Extent extent) const {
  for (size_t i = 0; i < chunks.size(); ++i) {
    if (!chunks[i].valid() && IsChunkRequired(*this, i, extent)) return false;
  }
  return true;
}

bool SharedMemory::MatchesExtent(Extent extent) const {
  for (size_t i = 0; i < chunks.size(); ++i) {
    if (chunks[i].valid() != IsChunkRequired(*this, i, extent)) return false;
  }
  return true;
}

int64_t SharedMemory::CountAllocatedBytes() const {
  const auto unallocated_count = std::ranges::count(chunks, false, &Fd::valid);
  return mapping.bytes() - unallocated_count * chunk_bytes;
}

}  // namespace kvkeep
