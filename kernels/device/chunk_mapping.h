// Keeps a mapping of a shard consistent with the shard's chunks.
//
// A shard's chunk versions have one entry for each chunk: the version of the shard that created the
// chunk, or 0 if the chunk is absent. The list is empty for a shard that is not elastic.
#pragma once

#include <cstdint>
#include <vector>

#include "absl/status/status.h"
#include "absl/types/span.h"
#include "kernels/base/pool_geometry.h"
#include "kernels/device/device.h"

namespace kvkeep {

// Returns the byte offset in a shard at which its first chunk begins. The chunks of an opaque pool
// begin at page 1, because engines write page 0, and so each worker maps a private page 0.
inline int64_t GetFirstChunkOffset(const PoolGeometry& geometry) {
  return geometry.is_opaque ? geometry.page_bytes() : 0;
}

// Moves the descriptors of the chunks that are present into a list that is indexed by chunk, with
// an invalid descriptor for each absent chunk. Returns an empty list if the number of descriptors
// does not match `chunk_versions`.
std::vector<Fd> ExpandChunkDescriptors(absl::Span<const uint32_t> chunk_versions,
                                       absl::Span<Fd> present_chunks);

// Remaps each chunk of `mapping` whose entry differs between `old_versions` and `new_versions`.
// `chunks` has the descriptors of the new version. After an error the mapping must not be used.
absl::Status RemapChangedChunks(Device& device, const DeviceResource& mapping, int64_t chunk_bytes,
                                absl::Span<const Fd> chunks,
                                absl::Span<const uint32_t> old_versions,
                                absl::Span<const uint32_t> new_versions);

}  // namespace kvkeep
