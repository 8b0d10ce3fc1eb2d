// The low-latency append kernel, for launches that are too small to saturate a GPU. After a matrix
// multiplication such a launch does not overlap with anything, so its duration is determined by one
// thread's instruction count and constant-cache misses. This kernel therefore uses 32-bit offsets
// within a tensor and compact parameters, and each thread processes one fragment or half of one.
//
// The kernel also handles page tables and M-RoPE at every launch size, because a thread block looks
// up only one token.

#include <algorithm>

#include "kernels/ops/internal/append_cuda.h"

namespace kvkeep::ops {
namespace {

constexpr uint32_t kMaxTokens = 65535;  // The limit of gridDim.y.
constexpr uint32_t kMaxSectionThreads = 65535;

// A contiguous index list, which needs fewer instructions and parameter bytes than Indices.
struct DenseIndices {
  __device__ explicit operator bool() const { return data != nullptr; }
  __device__ Indices::RawEntry FetchEntry(uint32_t i, int64_t row_offset = 0) const {
    if (i >= size) return {};
    const int32_t* entry = reinterpret_cast<const int32_t*>(data + row_offset) + (i << is_int64);
    return {entry[0], entry[is_int64]};
  }
  __device__ int64_t DecodeEntry(Indices::RawEntry raw_entry) const {
    return raw_entry.ToInt64(is_int64 != 0);
  }

  const char* data;
  uint32_t size;
  uint32_t is_int64;
};

// A contiguous int32 list, which is how engines store their per-sequence lists.
struct Int32List {
  using RawEntry = int32_t;
  static constexpr uint32_t stride = 4;

  __device__ explicit operator bool() const { return data != nullptr; }
  __device__ int32_t FetchEntry(uint32_t i, int64_t row_offset = 0) const {
    return i < size ? reinterpret_cast<const int32_t*>(data + row_offset)[i] : -1;
  }
  __device__ int64_t DecodeEntry(int32_t value) const { return value; }

  const char* data;
  uint32_t size;
};

// The subset of AngleTable for float32 angles that allow 16-byte loads.
struct CompactAngleTable {
  const char* cos;
  const char* sin;
  uint32_t rows;
  uint32_t row_stride;
  bool interleaved;
  bool per_token;
};

// The parameters of one HeadSection of one head group.
struct SectionParams {
  uint32_t first_thread;
  uint32_t head_step;
  uint32_t head_threads;
  uint32_t head_multiplier;  // 2^31 / head_threads, rounded up.
  uint32_t begin;
  uint32_t half_stride;
  float scale;
  bool is_rotated;
  uint16_t heads;
  HeadGroupAddresses<uint32_t> addresses;
};

struct LowLatencyParams {
  DenseIndices positions;
  DenseIndices slots;
  uint32_t token_threads;
  uint32_t early_token_count;
  bool settled;
  bool uses_page_table;
  bool mrope;
  uint32_t section_first_threads[kMaxHeadGroups - 1];  // `first_thread` of sections 1 and later.
  CompactAngleTable angles;
  CacheBounds cache;
  WriteMarkerParams marker;
  SectionParams sections[kMaxHeadGroups];
  NormParams norms[kMaxHeadGroups];
  int32_t* error_flag;
  BasicBatch<Int32List> batch;
  int64_t position_axis_stride;
  uint8_t pair_axes[kMaxMropePairs / 4];
};

// Loads a fragment's angles into the elements that RotateFragment reads. At half width, it reads
// the first four elements for half pairing, and the first two of each four for interleaved pairing.
template <int kWidth, LookupMode kLookup>
__device__ FragmentAngles LoadCompactAngles(const LowLatencyParams& p, const TokenLookup& token,
                                            const Fragment& fragment) {
  constexpr int kLoadBytes = kWidth / 2 * sizeof(float);
  const uint32_t first = fragment.offsets[0] * (p.angles.interleaved ? 2 : 4);
  const uint32_t second = p.angles.interleaved ? fragment.offsets[1] * 2 : first + kLoadBytes;
  const auto get_row_offset = [&](uint32_t bytes) {
    const uint32_t axes = kLookup == LookupMode::kMrope && p.mrope ? p.pair_axes[bytes / 16] : 0;
    return uint64_t{token.GetAngleRow(axes)} * p.angles.row_stride;
  };
  const uint64_t rows[2] = {get_row_offset(first), get_row_offset(second)};
  const auto load_row = [&](const char* table, float* values) {
    uint32_t words[kVectorWidth] = {};
    LoadBytes<kLoadBytes>(table + rows[0] + first, words);
    LoadBytes<kLoadBytes>(table + rows[1] + second, words + 4);
    KVKEEP_UNROLL
    for (int i = 0; i < kVectorWidth; ++i) {
      values[i] = BitCast<float>(words[i >= kWidth / 2 && i < 4 ? i + 2 : i]);
    }
  };
  FragmentAngles angles;
  load_row(p.angles.cos, angles.cos);
  load_row(p.angles.sin, angles.sin);
  return angles;
}

// Looks up token `index`. A lookup by page table or with M-RoPE takes more instructions than the
// rest of the kernel, so one thread performs it for the block. The first thread of every running
// warp is active, so any running warp can supply `lookup_thread`.
template <LookupMode kLookup>
__device__ TokenLookup FindToken(const LowLatencyParams& p, uint32_t index,
                                 const FetchedToken& fetched) {
  if constexpr (kLookup == LookupMode::kSlots) {
    return FindAngleRows<kLookup>(p, index, fetched);
  } else {
    __shared__ SharedValue<TokenLookup> shared_token;
    // Different blocks choose different warps, to spread the lookups over the four warp schedulers.
    const uint32_t lookup_thread = (index + blockIdx.x) * kWarpSize % kThreads;
    const uint32_t active_threads = Min(blockDim.x, p.token_threads - blockIdx.x * blockDim.x);
    if (threadIdx.x == (lookup_thread < active_threads ? lookup_thread : 0)) {
      shared_token.value = FindAngleRows<kLookup>(p, index, fetched);
    }
    __syncthreads();
    return shared_token.value;
  }
}

// The thread blocks per multiprocessor for __launch_bounds__. A larger value would spill registers.
template <KernelVariant kVariant, int kWidth, LookupMode kLookup>
constexpr int kResidentBlocks =
    kLookup != LookupMode::kSlots          ? (kVariant == KernelVariant::kNorm  ? 5
                                              : kVariant == KernelVariant::kFp8 ? 7
                                                                                : 8)
    : kWidth == kVectorWidth               ? (kVariant == KernelVariant::kNorm ? 6 : 9)
    : kVariant == KernelVariant::kSameType ? 12
                                           : 10;

// Thread blocks with the same blockIdx.y process one token. The stages are ordered as in
// AppendKernel.
template <DType kType, KernelVariant kVariant, int kWidth, LookupMode kLookup>
__global__ void __launch_bounds__(kThreads, kResidentBlocks<kVariant, kWidth, kLookup>)
    LowLatencyAppendKernel(const __grid_constant__ LowLatencyParams p) {
  constexpr bool kBySlots = kLookup == LookupMode::kSlots;
  const uint32_t index = blockIdx.y;
  const uint32_t thread = blockIdx.x * (kBySlots ? kThreads : blockDim.x) + threadIdx.x;
  if (!kBySlots && p.uses_page_table && index == 0) PrefetchBatch(p.batch);
  if (thread >= p.token_threads) return;
  const bool is_early = index < p.early_token_count;
  const bool settled = p.settled && is_early;
  FetchedToken fetched;
  if (settled) {
    fetched = FetchToken(p, index);
    AllowNextKernelToStart();
  }

  int section_index = 0;
  KVKEEP_UNROLL
  for (const uint32_t first : p.section_first_threads) section_index += thread >= first;
  const SectionParams section_params = p.sections[section_index];
  const NormParams norm_params = p.norms[section_index];
  const uint32_t section_thread = thread - section_params.first_thread;
  const uint32_t head = __umulhi(2 * section_thread, section_params.head_multiplier);
  if (kVariant == KernelVariant::kNorm && head >= section_params.head_step) return;
  const uint32_t first_offset =
      section_params.begin + (section_thread - head * section_params.head_threads) * kWidth;
  const Fragment fragment = {{first_offset, first_offset + section_params.half_stride},
                             {{kWidth, kWidth}, {kWidth, kWidth}},
                             section_params.is_rotated};
  const char* source = GetSourceAddress<kType>(section_params.addresses, index, head, fragment);
  HeadIterator heads = {head, section_params.head_step, section_params.heads};
  if (!kBySlots) heads.PrefetchHeads<kType>(section_params.addresses, source, fragment);
  if (kBySlots && is_early) PrefetchFragment<kType>(source, fragment);

  FragmentData<kType> data;
  FragmentNorm norm;
  const auto wait_and_load = [&] {
    WaitForPreviousKernel();
    if (!settled) fetched = FetchToken(p, index);
    data = LoadFragment<kType>(source, fragment);
  };
  if (!settled) {
    wait_and_load();
    AllowNextKernelToStart();
  }
  TokenLookup token = FindToken<kLookup>(p, index, fetched);
  FragmentAngles angles;
  if (fragment.is_rotated && token.has_angles) {
    angles = LoadCompactAngles<kWidth, kLookup>(p, token, fragment);
  }
  ResolveCacheRow<kLookup>(p, fetched, token);
  FragmentTargets targets = GetTargets(section_params.addresses, token, index, head, fragment);
  if (settled) wait_and_load();
  if (token.is_skipped) {
    if (thread == 0 && token.fault != Fault::kNone) ReportFault(p.error_flag, token.fault, index);
    return;
  }
  if ((thread | index) == 0) StoreMarker(p.marker, token);

  if (kVariant == KernelVariant::kNorm && norm_params.weight != nullptr) {
    norm.LoadWeights(norm_params, kType, fragment);
  }
  while (true) {
    if (norm.is_enabled) {
      norm.SetFactor(norm_params, SumHeadSquares(data, section_params.head_threads));
    }
    TransformAndStoreFragment<kVariant>(fragment, data, norm, p.angles.interleaved, angles, targets,
                                        section_params.scale);
    if (kBySlots || !heads.AdvanceToNextHead(section_params.addresses, source, targets)) return;
    data = LoadFragment<kType>(source, fragment);
  }
}

template <DType kType, int kWidth, LookupMode kLookup>
auto SelectKernel(KernelVariant variant) {
  return variant == KernelVariant::kSameType
             ? LowLatencyAppendKernel<kType, KernelVariant::kSameType, kWidth, kLookup>
         : variant == KernelVariant::kFp8
             ? LowLatencyAppendKernel<kType, KernelVariant::kFp8, kWidth, kLookup>
             : LowLatencyAppendKernel<kType, KernelVariant::kNorm, kWidth, kLookup>;
}

template <int kWidth, LookupMode kLookup>
auto SelectKernel(const AppendParams& p) {
  return p.dtype == DType::kBFloat16 ? SelectKernel<DType::kBFloat16, kWidth, kLookup>(p.variant)
                                     : SelectKernel<DType::kFloat16, kWidth, kLookup>(p.variant);
}

template <int kWidth>
auto SelectKernel(const AppendParams& p) {
  return HasIndirectLookup(p) ? SelectKernel<kWidth, LookupMode::kMrope>(p)
                              : SelectKernel<kWidth, LookupMode::kSlots>(p);
}

// Each TryCompactParams overload converts its input to the compact form in its last argument, and
// returns false if that form cannot represent the input.
bool TryCompactParams(const Indices& indices, DenseIndices& dense) {
  dense = {indices.data, indices.size, indices.is_int64};
  return indices.size <= 1 || indices.stride == (indices.is_int64 ? 8 : 4);
}

bool TryCompactParams(const Indices& indices, Int32List& list) {
  list = {indices.data, indices.size};
  return !indices.is_int64 && (indices.size <= 1 || indices.stride == Int32List::stride);
}

bool TryCompactParams(const Batch& batch, BasicBatch<Int32List>& compact) {
  compact = {.page_table_stride = batch.page_table_stride,
             .new_tokens = batch.new_tokens,
             .query_length = batch.query_length,
             .sequence_count = batch.sequence_count,
             .skipped_sequence_count = batch.skipped_sequence_count,
             .lengths_are_past = batch.lengths_are_past,
             .inactive_is_bytes = batch.inactive_is_bytes,
             .inactive = batch.inactive};
  return TryCompactParams(batch.page_table, compact.page_table) &&
         TryCompactParams(batch.query_starts, compact.query_starts) &&
         TryCompactParams(batch.token_sequences, compact.token_sequences) &&
         TryCompactParams(batch.lengths, compact.lengths);
}

bool TryCompactParams(const Rows& rows, int64_t token_count, int64_t heads,
                      BasicRows<uint32_t>& compact) {
  compact = {rows.data, static_cast<uint32_t>(rows.token_stride),
             static_cast<uint32_t>(rows.head_stride)};
  return (token_count - 1) * rows.token_stride + (heads - 1) * rows.head_stride < kMaxCount;
}

bool TryCompactParams(const AppendParams& p, const HeadGroup& head_group,
                      const HeadSection& section, LowLatencyShape shape,
                      SectionParams& section_params) {
  const int width = shape.width;
  const int32_t size = section.end - section.begin;
  if (section.alignment < width || size % (2 * width) != 0) return false;
  const uint32_t head_threads = size / (2 * width);
  const HeadGroupAddresses<int64_t>& addresses = head_group.addresses;
  section_params = {
      .head_step = static_cast<uint32_t>(CeilDiv(head_group.heads, shape.heads_per_thread)),
      .head_threads = head_threads,
      .head_multiplier = static_cast<uint32_t>(CeilDiv(int64_t{1} << 31, head_threads)),
      .begin = static_cast<uint32_t>(section.begin),
      .half_stride = static_cast<uint32_t>(size / 2),
      .scale = head_group.scale.value,
      .is_rotated = &section == head_group.sections,
      .heads = static_cast<uint16_t>(head_group.heads),
      .addresses = {.cache = {.page_stride = addresses.cache.page_stride},
                    .target_types = {addresses.target_types[0], addresses.target_types[1]},
                    .target_bytes = {addresses.target_bytes[0], addresses.target_bytes[1]}}};
  // The norm sums in the required order only if the section is the whole head, in full fragments.
  const bool is_norm_supported =
      head_group.norm.weight == nullptr ||
      (size == 2 * kVectorWidth * head_group.head_fragments.value() && head_threads <= kWarpSize);
  return int64_t{head_group.heads} * head_threads <= kMaxSectionThreads && head_threads <= 1024 &&
         is_norm_supported && head_group.scale.address == nullptr &&
         TryCompactParams(addresses.source, p.token_count, head_group.heads,
                          section_params.addresses.source) &&
         TryCompactParams(addresses.out, p.token_count, head_group.heads,
                          section_params.addresses.out) &&
         TryCompactParams(addresses.cache.rows, p.cache.page_tokens.value(), head_group.heads,
                          section_params.addresses.cache.rows);
}

// Adds every nonempty section of `p` to `compact_params`. Returns false if one is unsupported.
bool TryAddSections(const AppendParams& p, LowLatencyShape shape,
                    LowLatencyParams& compact_params) {
  const uint32_t thread_alignment = p.variant == KernelVariant::kNorm ? kWarpSize : 1;
  std::ranges::fill(compact_params.section_first_threads, ~0U);
  int section_count = 0;
  for (int group_index = 0; group_index < p.head_group_count; ++group_index) {
    const HeadGroup& head_group = p.head_groups[group_index];
    for (const HeadSection& section : head_group.sections) {
      if (section.end == section.begin) continue;
      if (section_count == kMaxHeadGroups ||
          !TryCompactParams(p, head_group, section, shape,
                            compact_params.sections[section_count])) {
        return false;
      }
      SectionParams& section_params = compact_params.sections[section_count];
      section_params.first_thread = compact_params.token_threads;
      compact_params.token_threads +=
          CeilDiv(section_params.head_step * section_params.head_threads, thread_alignment) *
          thread_alignment;
      if (section_count > 0) {
        compact_params.section_first_threads[section_count - 1] = section_params.first_thread;
      }
      compact_params.norms[section_count++] = head_group.norm;
    }
  }
  return true;
}

}  // namespace

std::optional<absl::Status> TryLaunchLowLatencyAppend(const AppendParams& p, LowLatencyShape shape,
                                                      int device, Stream stream) {
  if (!HasVectorizableTypes(p) || p.writes_mla_setup || p.angles.is_paired ||
      p.token_count > kMaxTokens || p.angles.row_stride > kMaxCount) {
    return std::nullopt;
  }
  LowLatencyParams compact_params = {.early_token_count = shape.early_token_count,
                                     .settled = p.settled,
                                     .uses_page_table = p.uses_page_table,
                                     .mrope = p.mrope,
                                     .angles = {p.angles.cos, p.angles.sin, p.angles.rows,
                                                static_cast<uint32_t>(p.angles.row_stride),
                                                p.angles.interleaved, p.angles.per_token},
                                     .cache = p.cache,
                                     .marker = p.marker,
                                     .error_flag = p.error_flag,
                                     .position_axis_stride = p.position_axis_stride};
  std::ranges::copy(p.pair_axes, compact_params.pair_axes);
  if (!TryCompactParams(p.positions, compact_params.positions) ||
      !TryCompactParams(p.slots, compact_params.slots) ||
      (p.uses_page_table && !TryCompactParams(p.batch, compact_params.batch)) ||
      !TryAddSections(p, shape, compact_params)) {
    return std::nullopt;
  }
  const auto kernel = shape.width == kVectorWidth ? SelectKernel<kVectorWidth>(p)
                                                  : SelectKernel<kVectorWidth / 2>(p);
  const dim3 blocks(CeilDiv(compact_params.token_threads, kThreads), p.token_count);
  // With several heads per thread, a token may need fewer than kThreads threads in each block.
  const int threads = HasIndirectLookup(p)
                          ? CeilDiv(compact_params.token_threads, blocks.x * kWarpSize) * kWarpSize
                          : kThreads;
  return LaunchCudaKernel(kernel, compact_params, {blocks, threads, /*overlap=*/true}, device,
                          stream);
}

}  // namespace kvkeep::ops
