#include "kernels/device/chunk_mapping.h"

#include <algorithm>
#include <iterator>

#include "kernels/base/status_macros.h"

namespace kvkeep {

std::vector<Fd> ExpandChunkDescriptors(absl::Span<const uint32_t> chunk_versions,
                                       absl::Span<Fd> present_chunks) {
  std::vector<Fd> chunks;
  if (chunk_versions.empty()) {
    std::ranges::move(present_chunks, std::back_inserter(chunks));
    return chunks;
  }
  const int64_t absent_count = std::ranges::count(chunk_versions, 0U);
  if (std::ssize(chunk_versions) - absent_count != std::ssize(present_chunks)) return chunks;
  Fd* next_chunk = present_chunks.begin();
  for (const uint32_t version : chunk_versions) {
    chunks.push_back(version == 0 ? Fd() : std::move(*next_chunk++));
  }
  return chunks;
}

absl::Status RemapChangedChunks(Device& device, const DeviceResource& mapping, int64_t chunk_bytes,
                                absl::Span<const Fd> chunks,
                                absl::Span<const uint32_t> old_versions,
                                absl::Span<const uint32_t> new_versions) {
  if (chunks.size() != old_versions.size() || chunks.size() != new_versions.size()) {
    return Internal("cannot remap a shard of %d chunks: got %d descriptors and %d versions",
                    old_versions.size(), chunks.size(), new_versions.size());
  }
  for (size_t index = 0; index < chunks.size(); ++index) {
    if (old_versions[index] == new_versions[index]) continue;
    KVKEEP_RETURN_IF_ERROR(device.RemapChunk(mapping, chunks, chunk_bytes, index));
  }
  return absl::OkStatus();
}

}  // namespace kvkeep
