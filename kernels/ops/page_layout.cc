#include "kernels/ops/page_layout.h"

#include <algorithm>

namespace kvkeep::ops {
namespace {

constexpr size_t kMaxCaches = 4096;

// Builds the layout of `tensor_count` tensors with the shape and strides of `pool`. `address_bits`
// is the bitwise OR of their addresses, which determines their common alignment.
absl::Status SetLayout(const char* name, const Tensor& pool, int64_t tensor_count,
                       uintptr_t address_bits, PageLayout& layout) {
  if (pool.element_count() == 0) {
    return InvalidArgument("%s is empty: %s", name, DescribeTensor(pool));
  }
  KVKEEP_ASSIGN_OR_RETURN(layout.bounds, MakeCacheBounds(name, pool.shape[0], pool.shape[3]));
  const int64_t head_bytes = pool.shape[5] * GetElementBytes(pool.dtype);
  const bool heads_adjacent = GetByteStride(pool, 4) == head_bytes;
  const int64_t row_bytes = heads_adjacent ? pool.shape[4] * head_bytes : head_bytes;
  const int64_t heads = heads_adjacent ? 1 : pool.shape[4];
  layout.page_stride = GetByteStride(pool, 0);
  layout.layer_stride = GetByteStride(pool, 1);
  layout.part_stride = GetByteStride(pool, 2);
  layout.token_stride = GetByteStride(pool, 3);
  layout.head_stride = heads_adjacent ? 0 : GetByteStride(pool, 4);

  const uint64_t offset_bits = address_bits | row_bytes | layout.page_stride | layout.layer_stride |
                               layout.part_stride | layout.token_stride | layout.head_stride;
  layout.unit_bytes = offset_bits % 16 == 0 ? 16 : offset_bits % 4 == 0 ? 4 : 1;
  const int64_t page_bytes = pool.element_count() / pool.shape[0] * GetElementBytes(pool.dtype);
  if (page_bytes / layout.unit_bytes > kMaxCount / tensor_count) {
    return InvalidArgument(
        "%s has pages of %d bytes in each of %d tensors; the limit is %d bytes in total", name,
        page_bytes, tensor_count, kMaxCount * layout.unit_bytes);
  }
  layout.row_units = Divisor(row_bytes / layout.unit_bytes);
  layout.heads = Divisor(heads);
  layout.parts = Divisor(pool.shape[2]);
  layout.plane_count = pool.shape[1] * pool.shape[2] * heads;
  layout.tensors[0] = pool.as<char>();
  return absl::OkStatus();
}

bool HaveSameLayout(const Tensor& a, const Tensor& b) {
  if (a.dtype != b.dtype || a.rank != b.rank) return false;
  for (int dim = 0; dim < a.rank; ++dim) {
    if (a.shape[dim] != b.shape[dim] || (a.shape[dim] > 1 && a.strides[dim] != b.strides[dim])) {
      return false;
    }
  }
  return true;
}

}  // namespace

absl::Status BuildPoolLayout(TensorChecker& checker, const Tensor& pool, PageLayout& layout) {
  KVKEEP_RETURN_IF_ERROR(checker.CheckDenseRows("pool", pool, TensorChecker::Use::kWrite));
  if (pool.rank != 6) {
    return InvalidArgument("pool is %s; it must be [page, layer, kv, token, head, dim]",
                           DescribeTensor(pool));
  }
  return SetLayout("pool", pool, 1, reinterpret_cast<uintptr_t>(pool.data), layout);
}

absl::Status BuildCacheListLayout(TensorChecker& checker, absl::Span<const Tensor> caches,
                                  PageLayout& layout) {
  if (caches.size() > kMaxCaches) {
    return InvalidArgument("caches has %d tensors; the limit is %d", caches.size(), kMaxCaches);
  }
  uintptr_t address_bits = 0;
  for (const Tensor& cache : caches) {
    KVKEEP_RETURN_IF_ERROR(checker.CheckDenseRows("caches", cache, TensorChecker::Use::kWrite));
    if (cache.rank < 2 || cache.rank > 4 || !HaveSameLayout(cache, caches[0])) {
      return InvalidArgument(
          "cache %d is %s and cache 0 is %s; all must have rank 2 to 4 and the same type, shape "
          "and strides",
          &cache - caches.data(), DescribeTensor(cache), DescribeTensor(caches[0]));
    }
    address_bits |= reinterpret_cast<uintptr_t>(cache.data);
  }
  Tensor pool = caches[0];
  while (pool.rank < 4) pool = InsertUnitDim(pool, pool.rank - 1);
  pool = InsertUnitDim(InsertUnitDim(pool, 1), 1);
  KVKEEP_RETURN_IF_ERROR(SetLayout("caches", pool, std::ssize(caches), address_bits, layout));
  SelectCaches(caches, layout);
  return absl::OkStatus();
}

void SelectCaches(absl::Span<const Tensor> caches, PageLayout& layout) {
  const size_t count = std::min<size_t>(caches.size(), kMaxPageTensors);
  for (size_t i = 0; i < count; ++i) layout.tensors[i] = caches[i].as<char>();
  layout.has_separate_tensors = true;
  layout.plane_count = count * layout.heads.value();
}

}  // namespace kvkeep::ops
