// The CPU implementation of the append operations.
#include <cstring>

#include "absl/types/span.h"
#include "kernels/ops/internal/append_fragment.h"

namespace kvkeep::ops {
namespace {

template <DType kType, bool kVectorized>
float SumHeadSquares(const HeadGroup& head_group, uint32_t index, uint32_t head) {
  const uint32_t fragment_count = head_group.head_fragments.value();
  float sums[kMaxNormFragments] = {};
  for (uint32_t i = 0; i < fragment_count; ++i) {
    const Fragment fragment = LocateFragment<kVectorized>(head_group, i);
    sums[i] = SumSquares(WidenFragment(LoadFragment<kType>(
        GetSourceAddress<kType>(head_group.addresses, index, head, fragment), fragment)));
  }
  for (uint32_t step = 1; step < fragment_count; step *= 2) {
    for (uint32_t i = 0; i < fragment_count; i += 2 * step) sums[i] += sums[i + step];
  }
  return sums[0];
}

template <DType kType, bool kVectorized>
void AppendHeadGroup(const AppendParams& p, const HeadGroup& head_group, const TokenLookup& token,
                     uint32_t index) {
  const bool has_norm = head_group.norm.weight != nullptr;
  for (uint32_t head = 0; head < head_group.heads; ++head) {
    const float sum_of_squares =
        has_norm ? SumHeadSquares<kType, kVectorized>(head_group, index, head) : 0;
    for (uint32_t i = 0; i < head_group.head_fragments.value(); ++i) {
      const Fragment fragment = LocateFragment<kVectorized>(head_group, i);
      FragmentNorm norm;
      if (has_norm) {
        norm.LoadWeights(head_group.norm, head_group.norm.weight_type, fragment);
        norm.SetFactor(head_group.norm, sum_of_squares);
      }
      TransformAndStoreFragment<KernelVariant::kGeneral>(
          fragment,
          LoadFragment<kType>(GetSourceAddress<kType>(head_group.addresses, index, head, fragment),
                              fragment),
          norm, p.angles.interleaved,
          fragment.is_rotated ? LoadAngles<kVectorized>(p, token, fragment) : FragmentAngles(),
          GetTargets(head_group.addresses, token, index, head, fragment),
          head_group.scale.LoadScale());
    }
  }
}

#ifdef __x86_64__
// AppendHeadGroup compiled with the integer instructions that fp16 and fp8 conversion need. Vectors
// are limited to 128 bits, because a wider load would stall on the narrow stores that precede it.
template <DType kType>
// NOLINTNEXTLINE(clang-diagnostic-ignored-attributes): only GCC supports prefer-vector-width here.
[[gnu::target("avx2,prefer-vector-width=128"),
  gnu::flatten]] void AppendHeadGroupAvx2(const AppendParams& p, const HeadGroup& head_group,
                                          const TokenLookup& token, uint32_t index) {
  AppendHeadGroup<kType, true>(p, head_group, token, index);
}
#endif

template <DType kType>
auto SelectAppendFunction(const AppendParams& p) {
  if (!CanUseVectorizedPath(p) || p.mrope) return AppendHeadGroup<kType, false>;
#ifdef __x86_64__
  if (__builtin_cpu_supports("avx2")) return AppendHeadGroupAvx2<kType>;
#endif
  return AppendHeadGroup<kType, true>;
}

// Returns whether the head group is copied without rotation, norm or conversion, as values usually
// are.
bool IsPlainCopy(const AppendParams& p, const HeadGroup& head_group) {
  const auto has_source_type = [&](int t) {
    return head_group.addresses.target_bytes[t] == 0 ||
           head_group.addresses.target_types[t] == p.dtype;
  };
  return head_group.rotary_fragments == 0 && head_group.norm.weight == nullptr &&
         has_source_type(0) && has_source_type(1);
}

void CopyHeadGroup(const AppendParams& p, const HeadGroup& head_group, const TokenLookup& token,
                   uint32_t index) {
  const Fragment first = LocateFragment<false>(head_group, 0);
  const int64_t element_bytes = GetElementBytes(p.dtype);
  const int64_t bytes = (head_group.sections[1].end - head_group.sections[1].begin) * element_bytes;
  for (uint32_t head = 0; head < head_group.heads; ++head) {
    const char* const source =
        head_group.addresses.source.GetAddress(index, head, first.offsets[0] * element_bytes);
    const FragmentTargets targets = GetTargets(head_group.addresses, token, index, head, first);
    for (const int t : {1, 0}) {
      if (targets.is_enabled[t]) std::memmove(targets.first[t], source, bytes);
    }
  }
}

void WriteMlaSetup(const AppendParams& p) {
  WriteSetupScalars(p.setup);
  int64_t lengths_before = 0;
  for (uint32_t sequence = 0; sequence <= p.batch.sequence_count; ++sequence) {
    WriteSetupSums(p.setup, p.batch, sequence, lengths_before, p.error_flag);
    lengths_before += GetSetupLength(p.batch, sequence);
  }
}

}  // namespace

void AppendOnCpu(const AppendParams& params) {
  const auto append =
      params.dtype == DType::kBFloat16  ? SelectAppendFunction<DType::kBFloat16>(params)
      : params.dtype == DType::kFloat16 ? SelectAppendFunction<DType::kFloat16>(params)
                                        : AppendHeadGroup<DType::kFloat32, false>;
  if (params.writes_mla_setup) WriteMlaSetup(params);
  for (uint32_t index = 0; index < params.token_count; ++index) {
    const FetchedToken fetched = FetchToken(params, index);
    TokenLookup token = FindAngleRows<LookupMode::kMrope>(params, index, fetched);
    ResolveCacheRow<LookupMode::kMrope>(params, fetched, token);
    if (token.fault != Fault::kNone) ReportFault(params.error_flag, token.fault, index);
    if (token.is_skipped) continue;
    if (index == 0) StoreMarker(params.marker, token);
    for (const HeadGroup& head_group :
         absl::MakeConstSpan(params.head_groups, params.head_group_count)) {
      (IsPlainCopy(params, head_group) ? CopyHeadGroup : append)(params, head_group, token, index);
    }
  }
}

}  // namespace kvkeep::ops
