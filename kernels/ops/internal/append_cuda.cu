// The general GPU append kernel, and the selection between it and the low-latency kernel.

#include <algorithm>

#include "kernels/ops/internal/append_cuda.h"

namespace kvkeep::ops {
namespace {

// The assignment of a token's threads to its head groups; see HeadIterator.
struct ThreadMap {
  Divisor token_threads;
  uint32_t first_threads[kMaxHeadGroups];
  uint32_t head_steps[kMaxHeadGroups];
};

struct KernelParams {
  ThreadMap map;
  AppendParams append;
};

ThreadMap BuildThreadMap(const AppendParams& p, int64_t heads_per_thread) {
  const int64_t alignment = p.variant >= KernelVariant::kNorm ? kWarpSize : 1;
  ThreadMap map;
  int64_t threads = 0;
  for (int group_index = 0; group_index < kMaxHeadGroups; ++group_index) {
    map.first_threads[group_index] = group_index < p.head_group_count ? threads : kMaxCount;
    map.head_steps[group_index] = CeilDiv(p.head_groups[group_index].heads, heads_per_thread);
    const int64_t fragment_count =
        int64_t{map.head_steps[group_index]} * p.head_groups[group_index].head_fragments.value();
    threads += CeilDiv(fragment_count, alignment) * alignment;
  }
  map.token_threads = Divisor(Max<int64_t>(threads, 1));
  return map;
}

// Writes the MLA setup outputs with one thread block. Each thread handles a contiguous range of
// sequences.
__device__ void WriteMlaSetup(const AppendParams& p) {
  __shared__ int64_t warp_sums[kThreads / kWarpSize];
  AllowNextKernelToStart();
  if (!p.settled) WaitForPreviousKernel();
  const uint32_t sequences_per_thread = p.batch.sequence_count / kThreads + 1;
  const uint32_t begin = threadIdx.x * sequences_per_thread;
  const uint32_t end = Min(begin + sequences_per_thread, p.batch.sequence_count + 1);
  int64_t thread_sum = 0;
  for (uint32_t sequence = begin; sequence < end; ++sequence) {
    thread_sum += GetSetupLength(p.batch, sequence);
  }

  int64_t sum = thread_sum;
  for (uint32_t step = 1; step < kWarpSize; step *= 2) {
    const int64_t lower_lane_sum = __shfl_up_sync(~0U, sum, step);
    if (threadIdx.x % kWarpSize >= step) sum += lower_lane_sum;
  }
  if (threadIdx.x % kWarpSize == kWarpSize - 1) warp_sums[threadIdx.x / kWarpSize] = sum;
  __syncthreads();
  sum -= thread_sum;
  for (uint32_t warp = 0; warp < threadIdx.x / kWarpSize; ++warp) sum += warp_sums[warp];

  WaitForPreviousKernel();
  if (threadIdx.x == kThreads - 1) WriteSetupScalars(p.setup);
#pragma unroll 1
  for (uint32_t sequence = begin; sequence < end; ++sequence) {
    if (sequence > begin) sum += GetSetupLength(p.batch, sequence - 1);
    WriteSetupSums(p.setup, p.batch, sequence, sum, p.error_flag);
  }
}

// The thread blocks per multiprocessor for __launch_bounds__. A larger value would spill registers.
template <KernelVariant kVariant>
constexpr int kResidentBlocks = kVariant == KernelVariant::kSameType ? 8
                                : kVariant == KernelVariant::kFp8    ? 7
                                : kVariant == KernelVariant::kNorm   ? 6
                                                                     : 5;

// Each token has `map.token_threads` consecutive threads. With `writes_mla_setup`, an additional
// first thread block writes the MLA setup outputs.
//
// The duration of a small launch is the memory latency after WaitForPreviousKernel. The kernel
// therefore prefetches its inputs to L2 before that wait, and with `settled` it also loads its
// indices and angles before it.
template <DType kType, KernelVariant kVariant>
__global__ void __launch_bounds__(kThreads, kResidentBlocks<kVariant>)
    AppendKernel(const __grid_constant__ KernelParams params) {
  constexpr bool kVectorized = kVariant != KernelVariant::kGeneral;
  constexpr LookupMode kLookup = kVectorized ? LookupMode::kTable : LookupMode::kMrope;
  const ThreadMap& map = params.map;
  const AppendParams& p = params.append;
  const uint32_t block = blockIdx.x - p.writes_mla_setup;
  if (block == ~0U) {
    WriteMlaSetup(p);
    return;
  }
  if (p.uses_page_table && block == 0) PrefetchBatch(p.batch);
  // An idle thread must exit before the wait, or it would delay the other threads of its warp.
  const auto [index, thread] = map.token_threads.DivideByConstant(block * kThreads + threadIdx.x);
  if (index >= p.token_count) return;
  FetchedToken fetched;
  if (p.settled) {
    fetched = FetchToken(p, index);
    AllowNextKernelToStart();
  }

  int group_index = 0;
  KVKEEP_UNROLL
  for (int next = 1; next < kMaxHeadGroups; ++next) {
    group_index += thread >= map.first_threads[next];
  }
  const HeadGroup& head_group = p.head_groups[group_index];
  const HeadGroupAddresses<int64_t>& addresses = head_group.addresses;
  const uint32_t step = map.head_steps[group_index];
  const auto [head, fragment_index] =
      head_group.head_fragments.DivideByConstant(thread - map.first_threads[group_index]);
  if (kVariant >= KernelVariant::kNorm && head >= step) return;
  const Fragment fragment = LocateFragment<kVectorized>(head_group, fragment_index);
  const char* source = GetSourceAddress<kType>(addresses, index, head, fragment);
  HeadIterator heads = {head, step, head_group.heads};
  heads.PrefetchHeads<kType>(addresses, source, fragment);

  FragmentData<kType> data;
  if (!p.settled) {
    WaitForPreviousKernel();
    fetched = FetchToken(p, index);
    data = LoadFragment<kType>(source, fragment);
    AllowNextKernelToStart();
  }
  TokenLookup token = FindAngleRows<kLookup>(p, index, fetched);
  FragmentAngles angles;
  if (fragment.is_rotated && token.has_angles) angles = LoadAngles<kVectorized>(p, token, fragment);
  ResolveCacheRow<kLookup>(p, fetched, token);
  FragmentTargets targets = GetTargets(addresses, token, index, head, fragment);
  if (p.settled) {
    WaitForPreviousKernel();
    data = LoadFragment<kType>(source, fragment);
  }
  if (token.is_skipped) {
    if (thread == 0 && token.fault != Fault::kNone) ReportFault(p.error_flag, token.fault, index);
    return;
  }
  if ((thread | index) == 0) StoreMarker(p.marker, token);

  const float scale = kVariant == KernelVariant::kSameType ? 1 : head_group.scale.LoadScale();
  FragmentNorm norm;
  if (kVariant >= KernelVariant::kNorm && head_group.norm.weight != nullptr) {
    norm.LoadWeights(head_group.norm, kVectorized ? kType : head_group.norm.weight_type, fragment);
  }
  while (true) {
    if (norm.is_enabled) {
      norm.SetFactor(head_group.norm, SumHeadSquares(data, head_group.head_fragments.value()));
    }
    TransformAndStoreFragment<kVariant>(fragment, data, norm, p.angles.interleaved, angles, targets,
                                        scale);
    if (!heads.AdvanceToNextHead(addresses, source, targets)) return;
    data = LoadFragment<kType>(source, fragment);
  }
}

template <DType kType>
auto SelectKernel(KernelVariant variant) {
  return variant == KernelVariant::kSameType ? AppendKernel<kType, KernelVariant::kSameType>
         : variant == KernelVariant::kFp8    ? AppendKernel<kType, KernelVariant::kFp8>
         : variant == KernelVariant::kNorm   ? AppendKernel<kType, KernelVariant::kNorm>
                                             : AppendKernel<kType, KernelVariant::kGeneral>;
}

// Returns whether a head group reads only part of some 128-byte cache lines of its source, as a
// partially rotated q may. A prefetch transfers the whole line, whereas a load transfers 64 bytes.
bool ReadsPartialCacheLines(const HeadGroup& head_group) {
  const Rows& source = head_group.addresses.source;
  // The sources of the low-latency kernel have 2-byte elements.
  const int64_t bytes = head_group.sections[1].end * 2;
  return bytes < source.head_stride && (bytes | source.head_stride) % 128 != 0;
}

// Crossover points measured on an H100, in fragments per launch. Up to kMaxHalfWidthFragments,
// half-width vectors on twice as many threads are faster. Above kMaxLowLatencyFragments, the
// general kernel is faster even for lookups by slot, because it shares one lookup among several
// heads.
constexpr int64_t kMaxHalfWidthFragments = 12'000;
constexpr int64_t kMaxLowLatencyFragments = 1'600'000;
// The approximate number of tokens whose thread blocks start before the previous kernel completes.
constexpr uint32_t kEarlyTokens = 256;

// Assigning more heads to a thread saves token lookups, but each head adds one memory round trip.
int ChooseHeadsPerThread(const AppendParams& p, int64_t fragment_count) {
  if (!HasIndirectLookup(p)) return fragment_count > 130'000 ? 2 : 1;
  return fragment_count <= 130'000 ? 1 : fragment_count <= 1'000'000 ? 2 : 3;
}

}  // namespace

absl::Status AppendOnCuda(const AppendParams& params, int device, Stream stream) {
  const int64_t fragment_count =
      int64_t{params.token_count} * BuildThreadMap(params, 1).token_threads.value();
  const int heads = ChooseHeadsPerThread(params, fragment_count);
  const bool is_vectorized = CanUseVectorizedPath(params);
  // Half-width vectors also handle some shapes that cannot use the vectorized path, such as a
  // rotary size of 24.
  LowLatencyShape shape = {
      fragment_count <= kMaxHalfWidthFragments || !is_vectorized ? kVectorWidth / 2 : kVectorWidth,
      1, params.token_count};
  bool use_low_latency = true;
  if (HasIndirectLookup(params)) {
    shape.heads_per_thread = heads;
  } else if (std::any_of(params.head_groups, params.head_groups + params.head_group_count,
                         ReadsPartialCacheLines)) {
    shape.early_token_count = kEarlyTokens;
  } else {
    use_low_latency = !is_vectorized || fragment_count <= kMaxLowLatencyFragments;
  }
  if (use_low_latency) {
    if (auto status = TryLaunchLowLatencyAppend(params, shape, device, stream)) return *status;
  }
  const KernelVariant variant =
      is_vectorized && !params.mrope ? params.variant : KernelVariant::kGeneral;
  const KernelParams kernel_params = {BuildThreadMap(params, heads), params};
  const auto kernel = params.dtype == DType::kBFloat16 ? SelectKernel<DType::kBFloat16>(variant)
                      : params.dtype == DType::kFloat16
                          ? SelectKernel<DType::kFloat16>(variant)
                          : AppendKernel<DType::kFloat32, KernelVariant::kGeneral>;
  const int64_t threads = int64_t{params.token_count} * kernel_params.map.token_threads.value();
  const int64_t blocks = CeilDiv(threads, kThreads) + (params.writes_mla_setup ? 1 : 0);
  return LaunchCudaKernel(kernel, kernel_params, {dim3(blocks), kThreads, /*overlap=*/true}, device,
                          stream);
}

}  // namespace kvkeep::ops
