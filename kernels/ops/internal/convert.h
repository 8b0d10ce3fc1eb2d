// Conversions between float formats, on vectors of eight elements. Both devices round to nearest
// even and produce identical bits. The GPU uses its conversion instructions where they exist, and
// the CPU uses integer arithmetic.
#pragma once

#include <type_traits>

#include "kernels/base/tensor.h"
#include "kernels/ops/internal/host_device.h"

namespace kvkeep::ops {

constexpr int kVectorWidth = 8;

template <DType kType>
constexpr int kBytes = GetElementBytes(kType);  // NOLINT(google-readability-casting): no cast here

template <int kSize>
using Unsigned =
    std::conditional_t<kSize == 4, uint32_t, std::conditional_t<kSize == 2, uint16_t, uint8_t>>;

// Eight adjacent elements in their in-memory representation.
template <DType kType>
struct PackedVector {
  static constexpr DType kDType = kType;
  static constexpr int kElementBytes = kBytes<kType>;
  static constexpr int kPerWord = 4 / kElementBytes;
  static constexpr int kWords = kVectorWidth / kPerWord;

  KVKEEP_HD uint32_t GetBits(int i) const {
    return words[i / kPerWord] >> GetBitOffset(i) & ~0U >> (32 - 8 * kElementBytes);
  }
  // REQUIRES: element `i` is zero.
  KVKEEP_HD void SetBits(int i, uint32_t bits) { words[i / kPerWord] |= bits << GetBitOffset(i); }
  KVKEEP_HD static int GetBitOffset(int i) { return i % kPerWord * 8 * kElementBytes; }

  uint32_t words[kWords] = {};
};

// Calls `function` with a zeroed PackedVector whose static type corresponds to `dtype`.
template <typename Function>
KVKEEP_HD void DispatchFloatType(DType dtype, const Function& function) {
  if (dtype == DType::kBFloat16) {
    function(PackedVector<DType::kBFloat16>());
  } else if (dtype == DType::kFloat16) {
    function(PackedVector<DType::kFloat16>());
  } else if (dtype == DType::kFloat32) {
    function(PackedVector<DType::kFloat32>());
  } else {
    function(PackedVector<DType::kFloat8E4M3>());
  }
}

template <typename To, typename From>
KVKEEP_HD To BitCast(From from) {
  To to;
  memcpy(&to, &from, sizeof(to));
  return to;
}

// Software conversions for fp16 and fp8 E4M3, which differ only in their constants.
template <int kBits, int kMantissaBits, uint32_t kLargestFinite, uint32_t kOverflow>
struct SmallFloat {
  static constexpr uint32_t kNan = (1U << (kBits - 1)) - 1;
  static constexpr uint32_t kBias = (1U << (kBits - kMantissaBits - 2)) - 1;
  static constexpr int kDroppedBits = 23 - kMantissaBits;
  static constexpr uint32_t kRebias = (127 - kBias) << 23;
  // The float32 whose unit in the last place equals the smallest subnormal of this format. Adding
  // it to a value rounds that value to a subnormal.
  static constexpr uint32_t kSubnormalMagic = kRebias + ((1 + kDroppedBits) << 23);

  KVKEEP_HD static uint32_t FromFloat(float value) {
    const auto bits = BitCast<uint32_t>(value);
    const uint32_t magnitude = bits & 0x7fffffff;
    const uint32_t normal =
        (magnitude - kRebias + (1U << (kDroppedBits - 1)) - 1 + (magnitude >> kDroppedBits & 1)) >>
        kDroppedBits;
    const uint32_t subnormal =
        BitCast<uint32_t>(BitCast<float>(magnitude) + BitCast<float>(kSubnormalMagic)) -
        kSubnormalMagic;
    const uint32_t rounded = magnitude < kRebias + (1U << 23) ? subnormal : Min(normal, kOverflow);
    return magnitude > 0x7f800000 ? kNan : rounded | (bits >> 31 << (kBits - 1));
  }

  KVKEEP_HD static float ToFloat(uint32_t bits) {
    const uint32_t magnitude = bits & kNan;
    const auto subnormal = BitCast<uint32_t>(BitCast<float>(kSubnormalMagic + magnitude) -
                                             BitCast<float>(kSubnormalMagic));
    const uint32_t finite =
        magnitude < (1U << kMantissaBits) ? subnormal : (magnitude << kDroppedBits) + kRebias;
    const uint32_t widened_bits =
        magnitude > kLargestFinite ? magnitude << kDroppedBits | 0x7f800000 : finite;
    return BitCast<float>(widened_bits | (bits >> (kBits - 1) << 31));
  }
};

using Float16 = SmallFloat<16, 10, 0x7bff, 0x7c00>;
using Float8 = SmallFloat<8, 3, 0x7e, 0x7e>;  // E4M3 has no infinity, so overflow saturates.

template <DType kType>
KVKEEP_HD float ToFloat(uint32_t bits) {
  if constexpr (kType == DType::kFloat32) {
    return BitCast<float>(bits);
  } else if constexpr (kType == DType::kBFloat16) {
    return BitCast<float>(bits << 16);
  } else if constexpr (kType == DType::kFloat8E4M3) {
    return Float8::ToFloat(bits);
  } else {
#ifdef __CUDA_ARCH__
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(static_cast<uint16_t>(bits)));
    return value;
#else
    return Float16::ToFloat(bits);
#endif
  }
}

template <DType kType>
KVKEEP_HD uint32_t FromFloat(float value) {
  const auto bits = BitCast<uint32_t>(value);
  if constexpr (kType == DType::kFloat32) {
    return bits;
  } else if constexpr (kType == DType::kBFloat16) {
    const bool is_nan = static_cast<int32_t>(bits & 0x7fffffff) > 0x7f800000;
    return is_nan ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
  } else if constexpr (kType == DType::kFloat16) {
    return Float16::FromFloat(value);
  } else {
    return Float8::FromFloat(value);
  }
}

#ifdef __CUDA_ARCH__
// Converts two floats to a 16-bit or 8-bit type, and packs them with `low` in the low bits.
template <DType kType>
__device__ __forceinline__ uint32_t PackPair(float low, float high) {
  uint32_t pair;
  if constexpr (kType == DType::kBFloat16) {
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  } else if constexpr (kType == DType::kFloat16) {
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  } else if constexpr (__CUDA_ARCH__ >= 890) {
    uint16_t bytes;
    asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(bytes) : "f"(high), "f"(low));
    pair = bytes;
  } else {
    pair = FromFloat<kType>(low) | FromFloat<kType>(high) << 8;
  }
  return pair;
}
#endif

template <DType kType>
KVKEEP_HD void WidenVector(const PackedVector<kType>& packed, float* values) {
#ifdef __CUDA_ARCH__
  KVKEEP_UNROLL
  for (int i = 0; i < kVectorWidth; ++i) values[i] = ToFloat<kType>(packed.GetBits(i));
#else
  Unsigned<kBytes<kType>> elements[kVectorWidth];
  memcpy(elements, packed.words, sizeof(elements));
  KVKEEP_VECTORIZE
  for (int i = 0; i < kVectorWidth; ++i) values[i] = ToFloat<kType>(elements[i]);
#endif
}

// Rounds kVectorWidth floats to `kType`. `scale` is applied only if `kType` is fp8.
template <DType kType>
KVKEEP_HD PackedVector<kType> NarrowVector(const float* values, float scale) {
  const auto get_scaled = [&](int i) {
    return kType == DType::kFloat8E4M3 ? values[i] * scale : values[i];
  };
  PackedVector<kType> packed;
#ifdef __CUDA_ARCH__
  KVKEEP_UNROLL
  for (int i = 0; i < kVectorWidth; i += kType == DType::kFloat32 ? 1 : 2) {
    if constexpr (kType == DType::kFloat32) {
      packed.SetBits(i, FromFloat<kType>(values[i]));
    } else {
      packed.SetBits(i, PackPair<kType>(get_scaled(i), get_scaled(i + 1)));
    }
  }
#else
  Unsigned<kBytes<kType>> elements[kVectorWidth];
  KVKEEP_VECTORIZE
  for (int i = 0; i < kVectorWidth; ++i) elements[i] = FromFloat<kType>(get_scaled(i));
  memcpy(packed.words, elements, sizeof(elements));
#endif
  return packed;
}

}  // namespace kvkeep::ops
