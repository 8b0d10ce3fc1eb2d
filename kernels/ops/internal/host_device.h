// Macros and integer helpers for code that is compiled for both the CPU and the GPU.
#pragma once

#include <cstdint>
#include <cstring>

#ifdef __CUDACC__
#define KVKEEP_HD __host__ __device__ __forceinline__
#else
#define KVKEEP_HD [[gnu::always_inline]] inline
#endif

// A GPU keeps an array in registers only if every loop over it is unrolled.
#ifdef __CUDA_ARCH__
#define KVKEEP_UNROLL _Pragma("unroll")
#else
#define KVKEEP_UNROLL
#endif

// Marks a loop over one vector. GCC vectorizes such a loop only if it has not unrolled it first.
#ifdef __CUDACC__
#define KVKEEP_VECTORIZE KVKEEP_UNROLL
#else
#define KVKEEP_VECTORIZE _Pragma("GCC unroll 1")
#endif

namespace kvkeep::ops {

// The upper bound on counts of tokens, threads, slots and pages. Byte offsets are 64-bit.
constexpr int64_t kMaxCount = 0x7fff0000;

template <typename T>
KVKEEP_HD T Min(T a, T b) {
  return b < a ? b : a;
}

template <typename T>
KVKEEP_HD T Max(T a, T b) {
  return a < b ? b : a;
}

// Returns whether 0 <= index < count. REQUIRES: count >= 0.
KVKEEP_HD bool IsInRange(int64_t index, int64_t count) {
  return static_cast<uint64_t>(index) < static_cast<uint64_t>(count);
}

constexpr int64_t CeilDiv(int64_t value, int64_t divisor) {
  return (value + divisor - 1) / divisor;
}

// Divides values below 2^31 by multiplication and shift, because a GPU has no integer divide
// instruction.
class Divisor {
 public:
  struct Result {
    uint32_t quotient;
    uint32_t remainder;
  };

  Divisor() = default;
  // REQUIRES: 1 <= value <= kMaxCount.
  explicit Divisor(int64_t value) : value_(value) {
    while ((int64_t{1} << shift_) < value) ++shift_;
    multiplier_ = (((uint64_t{1} << shift_) - value_) << 32) / value_ + 1;
  }

  KVKEEP_HD uint32_t value() const { return value_; }

  KVKEEP_HD Result DivideByConstant(uint32_t dividend) const {
    const uint32_t quotient =
        (static_cast<uint32_t>((uint64_t{dividend} * multiplier_) >> 32) + dividend) >> shift_;
    return {quotient, dividend - quotient * value_};
  }

 private:
  uint32_t value_ = 1;
  uint32_t multiplier_ = 1;
  uint32_t shift_ = 0;
};

}  // namespace kvkeep::ops
