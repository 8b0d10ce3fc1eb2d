// The operations on one fragment: load, normalize, rotate and store. A GPU thread processes one
// fragment of a head, and the CPU loops over them. `kVectorized` removes the branches that a launch
// never takes if CanUseVectorizedPath is true.
#pragma once

#include <cmath>

#include "kernels/ops/internal/append_token.h"
#include "kernels/ops/internal/vector_access.h"

namespace kvkeep::ops {

// The offsets and extents of a fragment's two vectors within its head.
struct Fragment {
  KVKEEP_HD uint32_t half_stride() const { return offsets[1] - offsets[0]; }

  uint32_t offsets[2];
  VectorExtent extent[2];
  bool is_rotated;
};

template <bool kVectorized>
KVKEEP_HD Fragment LocateFragment(const HeadGroup& head_group, uint32_t index) {
  const bool is_rotated = index < head_group.rotary_fragments;
  const HeadSection section = head_group.sections[is_rotated ? 0 : 1];
  const auto offset =
      static_cast<int32_t>(is_rotated ? index : index - head_group.rotary_fragments) * kVectorWidth;
  const int32_t first = section.begin + offset;
  const int32_t second = section.middle + offset;
  const int32_t alignment = kVectorized ? kVectorWidth : section.alignment;
  return {{static_cast<uint32_t>(first), static_cast<uint32_t>(second)},
          {{kVectorized ? kVectorWidth : Min(kVectorWidth, section.middle - first), alignment},
           {kVectorized ? kVectorWidth : Min(kVectorWidth, section.end - second), alignment}},
          is_rotated};
}

struct FragmentAngles {
  float cos[kVectorWidth] = {};
  float sin[kVectorWidth] = {};
};

template <bool kVectorized>
KVKEEP_HD FragmentAngles LoadAngles(const AppendParams& p, const TokenLookup& token,
                                    const Fragment& fragment) {
  const AngleTable& table = p.angles;
  FragmentAngles angles;
  KVKEEP_UNROLL
  for (int quad = 0; quad < 2; ++quad) {
    const uint32_t first =
        table.interleaved ? fragment.offsets[quad] >> 1 : fragment.offsets[0] + 4 * quad;
    const int32_t count =
        table.interleaved ? fragment.extent[quad].count >> 1 : fragment.extent[0].count - 4 * quad;
    uint32_t cos[4] = {};
    uint32_t sin[4] = {};
    const uint32_t axes = !kVectorized && p.mrope && count > 0 ? p.pair_axes[first / 4] : 0;
    if (kVectorized || table.is_vectorizable) {
      const int64_t offset =
          token.GetAngleRow(axes) * table.row_stride + (first << (table.is_paired ? 3 : 2));
      if (kVectorized || count > 0) {
        LoadBytes<16>(table.cos + offset, cos);
        LoadBytes<16>(table.sin + offset, sin);
      }
    } else {
      KVKEEP_UNROLL
      for (int i = 0; i < 4; ++i) {
        const uint32_t row = token.GetAngleRow(axes >> 2 * i);
        const int64_t offset = row * table.row_stride + (first + i) * table.pair_stride;
        if (i < count && table.dtype == DType::kFloat32) {
          LoadBytes<4>(table.cos + offset, cos + i);
          LoadBytes<4>(table.sin + offset, sin + i);
        } else if (i < count) {
          LoadBytes<2>(table.cos + offset, cos + i);
          LoadBytes<2>(table.sin + offset, sin + i);
        }
      }
    }
    KVKEEP_UNROLL
    for (int i = 0; i < 4; ++i) {
      angles.cos[4 * quad + i] = BitCast<float>(cos[i]);
      angles.sin[4 * quad + i] = BitCast<float>(sin[i]);
    }
  }
  if (table.is_paired) {
    const FragmentAngles loaded = angles;
    KVKEEP_UNROLL
    for (int i = 0; i < kVectorWidth; ++i) {
      const float* pair = (i % 4 < 2 ? loaded.cos : loaded.sin) + i / 4 * 4 + i % 2 * 2;
      angles.cos[i] = pair[0];
      angles.sin[i] = pair[1];
    }
  }
  if (!kVectorized && table.dtype != DType::kFloat32) {
    const auto widen_angle = [&](float& value) {
      const auto bits = BitCast<uint32_t>(value);
      value = table.dtype == DType::kFloat16 ? ToFloat<DType::kFloat16>(bits)
                                             : ToFloat<DType::kBFloat16>(bits);
    };
    KVKEEP_UNROLL
    for (int i = 0; i < kVectorWidth; ++i) widen_angle(angles.cos[i]), widen_angle(angles.sin[i]);
  }
  return angles;
}

template <DType kType>
struct FragmentData {
  PackedVector<kType> vectors[2];
};

struct FragmentValues {
  float elements[2][kVectorWidth];
};

// `first` is the address of the fragment's first vector.
template <DType kType>
KVKEEP_HD FragmentData<kType> LoadFragment(const char* first, const Fragment& fragment) {
  return {{LoadVector<kType>(first, fragment.extent[0]),
           LoadVector<kType>(first + fragment.half_stride() * kBytes<kType>, fragment.extent[1])}};
}

template <DType kType, typename Stride>
KVKEEP_HD const char* GetSourceAddress(const HeadGroupAddresses<Stride>& addresses, uint32_t index,
                                       uint32_t head, const Fragment& fragment) {
  return addresses.source.GetAddress(index, head, fragment.offsets[0] * kBytes<kType>);
}

template <DType kType>
KVKEEP_HD FragmentValues WidenFragment(const FragmentData<kType>& data) {
  FragmentValues x;
  WidenVector(data.vectors[0], x.elements[0]);
  WidenVector(data.vectors[1], x.elements[1]);
  return x;
}

template <DType kType>
KVKEEP_HD FragmentData<kType> NarrowFragment(const FragmentValues& x) {
  return {{NarrowVector<kType>(x.elements[0], 1), NarrowVector<kType>(x.elements[1], 1)}};
}

// Returns the fragment's sum of squares. Every implementation sums in the same order, so that
// results are bit-identical: the first halves of the two vectors plus their second halves, and then
// the fragments of a head pairwise, adjacent ones first.
KVKEEP_HD float SumSquares(const FragmentValues& x) {
  float sums[2];
  KVKEEP_UNROLL
  for (int i = 0; i < kVectorWidth; ++i) {
    const float squares = x.elements[0][i] * x.elements[0][i] + x.elements[1][i] * x.elements[1][i];
    sums[i / 4] = i % 4 == 0 ? squares : sums[i / 4] + squares;
  }
  return sums[0] + sums[1];
}

// The RMSNorm multipliers of a fragment: its head's factor and the per-element weights.
struct FragmentNorm {
  KVKEEP_HD void LoadWeights(const NormParams& norm, DType dtype, const Fragment& fragment) {
    is_enabled = true;
    KVKEEP_UNROLL
    for (int r = 0; r < 2; ++r) {
      LoadValues(dtype, norm.weight, fragment.offsets[r], fragment.extent[r], weights.elements[r]);
      KVKEEP_UNROLL
      for (float& weight : weights.elements[r]) weight += norm.weight_offset;
    }
  }

  KVKEEP_HD void SetFactor(const NormParams& norm, float head_squares) {
    factor = 1 / sqrtf(head_squares * norm.inverse_dim + norm.epsilon);
  }

  KVKEEP_HD void ApplyNorm(FragmentValues& x) const {
    KVKEEP_UNROLL
    for (int i = 0; i < 2 * kVectorWidth; ++i) {
      float& value = x.elements[i / kVectorWidth][i % kVectorWidth];
      value = value * factor * weights.elements[i / kVectorWidth][i % kVectorWidth];
    }
  }

  bool is_enabled = false;
  float factor = 1;
  FragmentValues weights = {};
};

// Rotates one pair. The build disables fused multiply-add, so that the GPU rounds like a CPU that
// has no such instruction.
KVKEEP_HD void RotatePair(float& x, float& y, float cos, float sin) {
  const float rotated_x = x * cos - y * sin;
  y = y * cos + x * sin;
  x = rotated_x;
}

// Rotates `x` in place, and stores the rounded result in `data`. Rounding inside each branch lets a
// GPU kernel free the registers of `x` if nothing else reads it.
template <DType kType>
KVKEEP_HD void RotateFragment(bool interleaved, const FragmentAngles& angles, FragmentValues& x,
                              FragmentData<kType>& data) {
  if (interleaved) {
    KVKEEP_UNROLL
    for (int i = 0; i < kVectorWidth; ++i) {
      float* pair = &x.elements[i / 4][i % 4 * 2];
      RotatePair(pair[0], pair[1], angles.cos[i], angles.sin[i]);
    }
    data = NarrowFragment<kType>(x);
  } else {
    KVKEEP_VECTORIZE
    for (int i = 0; i < kVectorWidth; ++i) {
      RotatePair(x.elements[0][i], x.elements[1][i], angles.cos[i], angles.sin[i]);
    }
    data = NarrowFragment<kType>(x);
  }
}

// The destinations of a fragment's first vector: index 0 is the output tensor and index 1 the
// cache.
struct FragmentTargets {
  char* first[2];
  bool is_enabled[2];
  DType types[2];
};

template <typename Stride>
KVKEEP_HD FragmentTargets GetTargets(const HeadGroupAddresses<Stride>& addresses,
                                     const TokenLookup& token, uint32_t index, uint32_t head,
                                     const Fragment& fragment) {
  const uint8_t* bytes = addresses.target_bytes;
  const CacheRow location = token.is_stored && !token.is_skipped ? token.location : CacheRow();
  return {{addresses.out.GetAddress(index, head, fragment.offsets[0] * bytes[0]),
           addresses.cache.GetAddress(location, head, fragment.offsets[0] * bytes[1])},
          {bytes[0] != 0, bytes[1] != 0 && token.is_stored},
          {addresses.target_types[0], addresses.target_types[1]}};
}

// Normalizes, rotates and stores a loaded fragment. Pass-through elements are copied bit for bit to
// a target of the same type.
template <KernelVariant kVariant, DType kType>
KVKEEP_HD void TransformAndStoreFragment(const Fragment& fragment, FragmentData<kType> data,
                                         const FragmentNorm& norm, bool interleaved,
                                         const FragmentAngles& angles,
                                         const FragmentTargets& targets, float scale) {
  FragmentValues x = WidenFragment(data);
  if (norm.is_enabled) {
    norm.ApplyNorm(x);
    if (!fragment.is_rotated) data = NarrowFragment<kType>(x);
  }
  if (fragment.is_rotated) RotateFragment(interleaved, angles, x, data);
  KVKEEP_UNROLL
  for (int t = 0; t < 2; ++t) {
    if (!targets.is_enabled[t]) continue;
    char* first = targets.first[t];
    if (kVariant == KernelVariant::kSameType || targets.types[t] == kType) {
      StoreVector(first, fragment.extent[0], data.vectors[0]);
      StoreVector(first + fragment.half_stride() * kBytes<kType>, fragment.extent[1],
                  data.vectors[1]);
    } else {
      const DType dtype =
          kVariant == KernelVariant::kGeneral ? targets.types[t] : DType::kFloat8E4M3;
      StoreValues(dtype, first, 0, fragment.extent[0], x.elements[0], scale);
      StoreValues(dtype, first, fragment.half_stride(), fragment.extent[1], x.elements[1], scale);
    }
  }
}

}  // namespace kvkeep::ops
