// Code shared by the two GPU append kernels, AppendKernel and LowLatencyAppendKernel.
#pragma once

#include <optional>

#include "kernels/ops/internal/append_fragment.h"
#include "kernels/ops/internal/cuda_launch.h"

namespace kvkeep::ops {

constexpr uint32_t kThreads = 128;

template <DType kType>
__device__ void PrefetchFragment(const char* first, const Fragment& fragment) {
  if (fragment.extent[0].count > 0) PrefetchToL2(first);
  if (fragment.extent[1].count > 0) PrefetchToL2(first + fragment.half_stride() * kBytes<kType>);
}

// Iterates over the heads that one thread processes: the same fragment of every `step`-th head. The
// heads share one token lookup and one set of angles.
struct HeadIterator {
  template <DType kType, typename Stride>
  __device__ void PrefetchHeads(const HeadGroupAddresses<Stride>& addresses, const char* source,
                                const Fragment& fragment) const {
#pragma unroll 1
    for (uint32_t h = head; h < end; h += step, source += step * addresses.source.head_stride) {
      PrefetchFragment<kType>(source, fragment);
    }
  }

  // Advances `source` and `targets` to the thread's next head. Returns false if there is none.
  template <typename Stride>
  __device__ bool AdvanceToNextHead(const HeadGroupAddresses<Stride>& addresses,
                                    const char*& source, FragmentTargets& targets) {
    head += step;
    if (head >= end) return false;
    source += step * addresses.source.head_stride;
    targets.first[0] += step * addresses.out.head_stride;
    targets.first[1] += step * addresses.cache.rows.head_stride;
    return true;
  }

  uint32_t head;
  uint32_t step;
  uint32_t end;
};

// Returns whether looking up a token takes more loads than one position and one slot.
inline bool HasIndirectLookup(const AppendParams& p) { return p.uses_page_table || p.mrope; }

// Prefetches the per-sequence lists, which are short enough for one thread block to cover. A lookup
// by page table is a chain of dependent loads that starts with them.
template <typename List>
__device__ void PrefetchBatch(const BasicBatch<List>& batch) {
  const uint32_t entry = threadIdx.x * 16;
  const auto prefetch = [&](const List& list) {
    if (entry < list.size) PrefetchToL2(list.data + entry * list.stride);
  };
  prefetch(batch.token_sequences);
  prefetch(batch.query_starts);
  prefetch(batch.lengths);
}

// Returns the sum of squares of the calling thread's head. REQUIRES: the head's fragments occupy an
// aligned group of warp lanes, in a warp that processes only one head group.
template <DType kType>
__device__ float SumHeadSquares(const FragmentData<kType>& data, uint32_t fragment_count) {
  float sum = SumSquares(WidenFragment(data));
  KVKEEP_UNROLL
  for (uint32_t step = 1; step < kWarpSize; step *= 2) {
    if (step < fragment_count) sum += __shfl_xor_sync(~0U, sum, step);
  }
  return sum;
}

struct LowLatencyShape {
  int width;             // Elements of each vector that a thread processes: kVectorWidth or half.
  int heads_per_thread;  // The count must be 1 unless HasIndirectLookup is true.
  // Only tokens with an index below `early_token_count` prefetch or load before
  // WaitForPreviousKernel.
  uint32_t early_token_count;
};

// Launches LowLatencyAppendKernel, or returns nullopt if that kernel does not support `params`.
std::optional<absl::Status> TryLaunchLowLatencyAppend(const AppendParams& params,
                                                      LowLatencyShape shape, int device,
                                                      Stream stream);

}  // namespace kvkeep::ops
