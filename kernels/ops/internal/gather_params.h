// The parameters and per-vector implementation of Gather, shared by both devices.
#pragma once

#include "absl/status/status.h"
#include "kernels/ops/internal/addressing.h"
#include "kernels/ops/internal/vector_access.h"

namespace kvkeep::ops {

struct GatherParams {
  uint32_t vector_count = 0;  // The number of vectors in `out`.
  Divisor vectors_per_head;
  Divisor heads;
  int32_t dim = 0;
  int32_t alignment = 1;
  DType cache_type = {};
  DType out_type = {};
  float scale = 1;
  PagedRows cache;
  Rows out;
  CacheBounds bounds;
  Indices slots;
  Indices page_table;
  int64_t first_row = 0;
  int32_t* error_flag = nullptr;
};

// Sets `location` to the cache row of `token`. Returns false if its slot is -1 or an index is
// invalid. An invalid index is reported in the error flag if `reports_fault` is set.
KVKEEP_HD bool FindCacheRow(const GatherParams& p, uint32_t token, bool reports_fault,
                            CacheRow& location) {
  const int64_t slot = p.slots ? p.slots[token] : 0;
  if (slot == -1) return false;
  const Fault fault =
      p.slots ? p.bounds.ResolveSlot(slot, location)
              : p.bounds.ResolveCacheIndex(p.page_table, 0, 0, p.first_row + token, location);
  if (fault != Fault::kNone && reports_fault) ReportFault(p.error_flag, fault, token);
  return fault == Fault::kNone;
}

// Copies or converts vector `index` of the output.
KVKEEP_HD void GatherVector(const GatherParams& p, uint32_t index) {
  const auto [token_head, vector_index] = p.vectors_per_head.DivideByConstant(index);
  const auto [token, head] = p.heads.DivideByConstant(token_head);
  CacheRow location;
  if (!FindCacheRow(p, token, head == 0 && vector_index == 0, location)) return;

  const auto first_element = static_cast<int32_t>(vector_index * kVectorWidth);
  const VectorExtent extent = {Min(kVectorWidth, p.dim - first_element), p.alignment};
  const char* source = p.cache.GetAddress(location, head);
  char* target = p.out.GetAddress(token, head);
  if (p.out_type == p.cache_type) {
    DispatchFloatType(p.cache_type, [&](auto type_tag) {
      using Vector = decltype(type_tag);
      const int64_t offset = int64_t{first_element} * Vector::kElementBytes;
      StoreVector(target + offset, extent, LoadVector<Vector::kDType>(source + offset, extent));
    });
    return;
  }
  float values[kVectorWidth];
  LoadValues(p.cache_type, source, first_element, extent, values);
  if (p.cache_type == DType::kFloat8E4M3) {
    KVKEEP_UNROLL
    for (float& value : values) value /= p.scale;
  }
  StoreValues(p.out_type, target, first_element, extent, values, 1);
}

absl::Status GatherOnCuda(const GatherParams& params, int device, Stream stream);

}  // namespace kvkeep::ops
