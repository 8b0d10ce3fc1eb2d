// Vector loads and stores that use the widest access that the alignment allows.
#pragma once

#include <type_traits>

#include "kernels/ops/internal/convert.h"

namespace kvkeep::ops {

// LoadBytes and StoreBytes access `kSize` (1 to 16) bytes at an address aligned to `kSize`.
template <int kSize>
KVKEEP_HD void LoadBytes(const char* source, uint32_t* words) {
#ifdef __CUDA_ARCH__
  if constexpr (kSize == 16) {
    const uint4 value = *reinterpret_cast<const uint4*>(source);
    words[0] = value.x, words[1] = value.y, words[2] = value.z, words[3] = value.w;
  } else if constexpr (kSize == 8) {
    const uint2 value = *reinterpret_cast<const uint2*>(source);
    words[0] = value.x, words[1] = value.y;
  } else {
    words[0] = *reinterpret_cast<const Unsigned<kSize>*>(source);
  }
#else
  if constexpr (kSize < 4) words[0] = 0;
  memcpy(words, source, kSize);
#endif
}

template <int kSize>
KVKEEP_HD void StoreBytes(char* destination, const uint32_t* words) {
#ifdef __CUDA_ARCH__
  if constexpr (kSize == 16) {
    *reinterpret_cast<uint4*>(destination) = {words[0], words[1], words[2], words[3]};
  } else if constexpr (kSize == 8) {
    *reinterpret_cast<uint2*>(destination) = {words[0], words[1]};
  } else {
    *reinterpret_cast<Unsigned<kSize>*>(destination) = words[0];
  }
#else
  memcpy(destination, words, kSize);
#endif
}

// Limits an access to the first `count` elements of a vector. Both `count` and the vector's
// address, in elements, are multiples of `alignment`, which is 8, 4 or 1.
struct VectorExtent {
  int32_t count;
  int32_t alignment;
};

// Calls `access(width, i)` for each memory access to a vector: `width` elements starting at element
// i.
template <DType kType, typename Access>
KVKEEP_HD void ForEachAccess(VectorExtent extent, const Access& access) {
  const auto access_with_width = [&](auto width) {
    KVKEEP_UNROLL
    for (int i = 0; i < kVectorWidth; i += width.value) {
      if (i < extent.count) access(width, i);
    }
  };
  if (extent.alignment == kVectorWidth && kType != DType::kFloat32) {
    access_with_width(std::integral_constant<int, kType == DType::kFloat32 ? 4 : kVectorWidth>());
  } else if (extent.alignment >= 4) {
    access_with_width(std::integral_constant<int, 4>());
  } else {
    access_with_width(std::integral_constant<int, 1>());
  }
}

// Loads the elements within `extent`, and sets the others to zero.
template <DType kType>
KVKEEP_HD PackedVector<kType> LoadVector(const char* source, VectorExtent extent) {
  PackedVector<kType> packed;
  ForEachAccess<kType>(extent, [&](auto width, int i) {
    constexpr int kSize = decltype(width)::value * kBytes<kType>;
    if constexpr (kSize >= 4) {
      LoadBytes<kSize>(source + i * kBytes<kType>, packed.words + i / packed.kPerWord);
    } else {
      uint32_t bits;
      LoadBytes<kSize>(source + i * kSize, &bits);
      packed.SetBits(i, bits);
    }
  });
  return packed;
}

template <DType kType>
KVKEEP_HD void StoreVector(char* destination, VectorExtent extent,
                           const PackedVector<kType>& packed) {
  ForEachAccess<kType>(extent, [&](auto width, int i) {
    constexpr int kSize = decltype(width)::value * kBytes<kType>;
    if constexpr (kSize >= 4) {
      StoreBytes<kSize>(destination + i * kBytes<kType>, packed.words + i / packed.kPerWord);
    } else {
      const uint32_t bits = packed.GetBits(i);
      StoreBytes<kSize>(destination + i * kSize, &bits);
    }
  });
}

// LoadValues and StoreValues convert between floats and the vector at element `offset` of `row`,
// whose type `dtype` is known only at run time.
KVKEEP_HD void LoadValues(DType dtype, const char* row, uint32_t offset, VectorExtent extent,
                          float* values) {
  DispatchFloatType(dtype, [&](auto packed) {
    using Vector = decltype(packed);
    WidenVector(LoadVector<Vector::kDType>(row + int64_t{offset} * Vector::kElementBytes, extent),
                values);
  });
}

KVKEEP_HD void StoreValues(DType dtype, char* row, uint32_t offset, VectorExtent extent,
                           const float* values, float scale) {
  DispatchFloatType(dtype, [&](auto packed) {
    using Vector = decltype(packed);
    StoreVector(row + int64_t{offset} * Vector::kElementBytes, extent,
                NarrowVector<Vector::kDType>(values, scale));
  });
}

}  // namespace kvkeep::ops
