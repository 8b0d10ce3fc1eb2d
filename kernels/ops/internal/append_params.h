// AppendParams, the common representation of every rotate-and-append variant, which both devices
// run.
//
// The work for a token is divided into *head groups*: heads with one source tensor and at most two
// destinations. A head consists of its rotated elements followed by its pass-through elements, and
// is divided into *fragments* of two vectors each. A rotated fragment holds both elements of its
// eight pairs, so it does not depend on any other fragment.
#pragma once

#include <algorithm>

#include "absl/status/status.h"
#include "kernels/ops/internal/addressing.h"
#include "kernels/ops/internal/convert.h"
#include "kernels/ops/internal/mla_setup.h"

namespace kvkeep::ops {

constexpr int kMaxHeadGroups = 5;
constexpr int kMaxMropePairs = 256;
constexpr int kMaxNormFragments = 32;

// The rotated or the pass-through part of a head. Its fragment i has one vector at offset 8 * i of
// [begin, middle), and one at offset 8 * i of [middle, end).
struct HeadSection {
  int32_t begin = 0;
  int32_t middle = 0;
  int32_t end = 0;
  int32_t alignment = kVectorWidth;
};

// The source and the two destinations of a head group.
template <typename Stride>
struct HeadGroupAddresses {
  BasicRows<Stride> source;
  BasicRows<Stride> out;
  BasicPagedRows<Stride> cache;
  DType target_types[2] = {};    // Element types of `out` and `cache`.
  uint8_t target_bytes[2] = {};  // Element sizes of `out` and `cache`; 0 if that target is absent.
};

struct NormParams {
  const char* weight = nullptr;  // Null if the heads are not normalized.
  float weight_offset = 0;
  float epsilon = 0;
  float inverse_dim = 0;
  DType weight_type = {};
};

struct HeadGroup {
  Divisor head_fragments;  // Fragments per head, rounded up to a power of two if there is a norm.
  uint32_t rotary_fragments = 0;
  uint32_t heads = 0;
  HeadSection sections[2];
  HeadGroupAddresses<int64_t> addresses;
  ScaleRef scale;
  NormParams norm;
};

// The addresses and layout of the cosines and sines. Strides are in bytes.
struct AngleTable {
  const char* cos = nullptr;  // Null if nothing is rotated.
  const char* sin = nullptr;
  int64_t row_stride = 0;
  int64_t pair_stride = 0;
  uint32_t rows = 0;
  DType dtype = DType::kFloat32;
  bool interleaved = false;
  // Whether the angles of four pairs can be read with one aligned 16-byte load from each of `cos`
  // and `sin`.
  bool is_vectorizable = false;
  // Whether the two 16-byte angle loads each return (cos, sin) of two consecutive pairs, instead of
  // four cosines and four sines.
  bool is_paired = false;
  bool per_token = false;
};

// The conversions and norms that a launch needs. Each variant includes the features of the earlier
// variants, and has its own GPU kernel that omits the code of the later variants.
enum class KernelVariant : uint8_t {
  kSameType,  // Every target has the type of the sources.
  kFp8,       // Targets may also be fp8.
  kNorm,      // Heads may be normalized, with weights of the sources' type and no padded fragments.
  kGeneral,
};

// The kernels' copy of a WriteMarker.
struct WriteMarkerParams {
  int32_t* address = nullptr;
  int32_t value = 0;
};

struct AppendParams {
  uint32_t token_count = 0;
  DType dtype = {};  // The type of every source.
  bool settled = false;
  KernelVariant variant = KernelVariant::kSameType;
  bool mrope = false;
  bool uses_page_table = false;  // Whether tokens are located through `batch` instead of `slots`.
  bool writes_mla_setup = false;
  Indices positions;
  Indices slots;
  CacheBounds cache;
  AngleTable angles;
  int32_t* error_flag = nullptr;
  WriteMarkerParams marker;
  HeadGroup head_groups[kMaxHeadGroups];

  int32_t head_group_count = 0;
  int64_t position_axis_stride = 0;
  Batch batch;
  MlaSetupParams setup;
  uint8_t pair_axes[kMaxMropePairs / 4] = {};  // Each pair's position axis, in two bits.
};

// Returns whether the sources are 16-bit, the only conversion is to fp8, and the angles allow
// 16-byte loads.
inline bool HasVectorizableTypes(const AppendParams& p) {
  return p.dtype != DType::kFloat32 && p.variant != KernelVariant::kGeneral &&
         (p.angles.rows == 0 || p.angles.is_vectorizable);
}

// Returns whether the launch has vectorizable types and only full, aligned fragments.
inline bool CanUseVectorizedPath(const AppendParams& p) {
  const auto is_full = [](const HeadSection& section) {
    return section.alignment == kVectorWidth &&
           (section.end - section.begin) % (2 * kVectorWidth) == 0;
  };
  return HasVectorizableTypes(p) && std::all_of(p.head_groups, p.head_groups + p.head_group_count,
                                                [&](const HeadGroup& group) {
                                                  return is_full(group.sections[0]) &&
                                                         is_full(group.sections[1]);
                                                });
}

void AppendOnCpu(const AppendParams& params);
absl::Status AppendOnCuda(const AppendParams& params, int device, Stream stream);

}  // namespace kvkeep::ops
