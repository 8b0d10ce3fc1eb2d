#include "kernels/ops/tensor_checker.h"

#include <algorithm>

#include "absl/strings/str_join.h"

namespace kvkeep::ops {
namespace {

constexpr int64_t kMaxOverlappingElements = int64_t{1} << 26;

std::string DescribeWithStrides(const Tensor& tensor) {
  return absl::StrFormat(
      "%s with strides (%s)", DescribeTensor(tensor),
      absl::StrJoin(tensor.strides.begin(), tensor.strides.begin() + tensor.rank, ", "));
}

// Returns false only if each dimension's stride exceeds the extent of all dimensions with smaller
// strides, which guarantees that no two elements share an address.
bool MayOverlapItself(const Tensor& tensor) {
  for (int dim = 0; dim < tensor.rank; ++dim) {
    if (tensor.shape[dim] == 1) continue;
    int64_t inner_extent = 0;
    for (int other = 0; other < tensor.rank; ++other) {
      if (other != dim && tensor.strides[other] <= tensor.strides[dim]) {
        inner_extent += (tensor.shape[other] - 1) * tensor.strides[other];
      }
    }
    if (inner_extent >= tensor.strides[dim]) return true;
  }
  return false;
}

}  // namespace

absl::Status TensorChecker::CheckMemory(const char* name, const Tensor& tensor, Use use) {
  if (!tensor.present()) return InvalidArgument("%s is absent; it is required", name);
  if (tensor.rank > Tensor::kMaxRank) {
    return InvalidArgument("%s has rank %d; the limit is %d", name, tensor.rank, Tensor::kMaxRank);
  }
  if (first_name_ == nullptr) {
    first_name_ = name;
    device_ = tensor.device;
  } else if (tensor.device != device_) {
    return InvalidArgument("%s is on %s, but %s is on %s", name, GetName(tensor.device),
                           first_name_, GetName(device_));
  }
  const absl::StatusOr<int64_t> extent = tensor.ComputeExtentBytes();
  if (!extent.ok()) return AnnotateStatus(extent.status(), name);
  if (*std::max_element(tensor.shape.begin(), tensor.shape.begin() + tensor.rank) > kMaxCount) {
    return InvalidArgument("%s is %s; no size may exceed %d", name, DescribeTensor(tensor),
                           kMaxCount);
  }
  if (*extent == 0) return absl::OkStatus();
  const auto address = reinterpret_cast<uintptr_t>(tensor.data);
  if (address == 0 || (address & (GetElementBytes(tensor.dtype) - 1)) != 0) {
    return InvalidArgument("%s is %s at %#x, which is null or not aligned to its elements", name,
                           DescribeTensor(tensor), address);
  }
  if ((use == Use::kWrite || tensor.element_count() > kMaxOverlappingElements) &&
      MayOverlapItself(tensor)) {
    return InvalidArgument(
        "%s is %s, so its elements overlap; that is allowed only for an input of at most %d "
        "elements",
        name, DescribeWithStrides(tensor), kMaxOverlappingElements);
  }
  return absl::OkStatus();
}

absl::Status TensorChecker::CheckDenseRows(const char* name, const Tensor& tensor, Use use) {
  KVKEEP_RETURN_IF_ERROR(CheckMemory(name, tensor, use));
  const int last = tensor.rank - 1;
  if (tensor.shape[last] > 1 && tensor.strides[last] != 1 && tensor.element_count() > 0) {
    return InvalidArgument("%s is %s; the last stride must be 1", name,
                           DescribeWithStrides(tensor));
  }
  return absl::OkStatus();
}

absl::Status TensorChecker::CheckFloatTensor(const char* name, const Tensor& tensor, Use use,
                                             bool allow_fp8) {
  KVKEEP_RETURN_IF_ERROR(CheckDenseRows(name, tensor, use));
  const DType dtype = tensor.dtype;
  if (dtype == DType::kFloat16 || dtype == DType::kBFloat16 || dtype == DType::kFloat32 ||
      (allow_fp8 && dtype == DType::kFloat8E4M3)) {
    return absl::OkStatus();
  }
  return InvalidArgument("%s is %s; it must be fp16, bf16%s", name, DescribeTensor(tensor),
                         allow_fp8 ? ", fp32 or fp8" : " or fp32");
}

absl::Status TensorChecker::CheckCache(const char* name, const Tensor& tensor, Use use,
                                       Tensor& cache) {
  KVKEEP_RETURN_IF_ERROR(CheckFloatTensor(name, tensor, use, /*allow_fp8=*/true));
  if ((tensor.rank != 3 && tensor.rank != 4) || tensor.element_count() == 0) {
    return InvalidArgument("%s is %s; it must be [pages, page tokens, heads, dim], and not empty",
                           name, DescribeTensor(tensor));
  }
  cache = tensor.rank == 3 ? InsertUnitDim(tensor, 2) : tensor;
  return absl::OkStatus();
}

absl::Status TensorChecker::CheckIndices(const char* name, const Tensor& tensor, int rank,
                                         Indices& view) {
  if (!tensor.present()) return absl::OkStatus();
  KVKEEP_RETURN_IF_ERROR(CheckMemory(name, tensor, Use::kRead));
  if ((tensor.dtype != DType::kInt32 && tensor.dtype != DType::kInt64) || tensor.rank != rank) {
    return InvalidArgument("%s is %s; it must be int32 or int64, of rank %d", name,
                           DescribeTensor(tensor), rank);
  }
  // An empty tensor may have a null address, but a null `view.data` would mean that it is absent.
  static constexpr int64_t kNeverRead = 0;
  const void* data = tensor.element_count() == 0 ? &kNeverRead : tensor.data;
  view = {static_cast<const char*>(data),
          tensor.element_count() == 0 ? 0 : GetByteStride(tensor, rank - 1),
          static_cast<uint32_t>(tensor.shape[rank - 1]), tensor.dtype == DType::kInt64};
  return absl::OkStatus();
}

absl::Status TensorChecker::CheckArrayShape(const char* name, const Tensor& tensor, DType dtype,
                                            int64_t count) {
  KVKEEP_RETURN_IF_ERROR(CheckDenseRows(name, tensor, Use::kWrite));
  if (tensor.dtype != dtype || tensor.rank != 1 || tensor.shape[0] < count) {
    return InvalidArgument("%s is %s; it must be %s[%d]", name, DescribeTensor(tensor),
                           GetName(dtype), count);
  }
  return absl::OkStatus();
}

Tensor InsertUnitDim(const Tensor& tensor, int dim) {
  Tensor view = tensor;
  for (int i = view.rank++; i > dim; --i) {
    view.shape[i] = view.shape[i - 1];
    view.strides[i] = view.strides[i - 1];
  }
  view.shape[dim] = 1;
  view.strides[dim] = 0;
  return view;
}

absl::Status ViewAsHeads(const char* name, const Tensor& tensor, int64_t dim, Tensor& heads) {
  if (tensor.rank == 3 && tensor.shape[2] > 0 && (dim == 0 || tensor.shape[2] == dim)) {
    heads = tensor;
    return absl::OkStatus();
  }
  if (tensor.rank == 2 && dim > 0 && tensor.shape[1] % dim == 0) {
    heads = InsertUnitDim(tensor, 1);
    heads.shape = {tensor.shape[0], tensor.shape[1] / dim, dim};
    heads.strides = {tensor.strides[0], dim, 1};
    return absl::OkStatus();
  }
  if (dim == 0) {
    return InvalidArgument("%s is %s; it must be [tokens, heads, dim], or flat with head_dim given",
                           name, DescribeTensor(tensor));
  }
  return InvalidArgument("%s is %s; it must be [tokens, heads, %d] or [tokens, heads * %d]", name,
                         DescribeTensor(tensor), dim, dim);
}

Rows ToRows(const Tensor& heads) {
  if (heads.element_count() == 0) return {};
  return {heads.as<char>(), GetByteStride(heads, 0), GetByteStride(heads, 1)};
}

PagedRows ToPagedRows(const Tensor& cache) {
  return {{cache.as<char>(), GetByteStride(cache, 1), GetByteStride(cache, 2)},
          GetByteStride(cache, 0)};
}

absl::StatusOr<CacheBounds> MakeCacheBounds(const char* name, int64_t page_count,
                                            int64_t page_tokens) {
  if (page_count * page_tokens > kMaxCount) {
    return InvalidArgument("%s has %d pages of %d tokens; the limit is %d tokens", name, page_count,
                           page_tokens, kMaxCount);
  }
  return CacheBounds{Divisor(page_tokens), static_cast<uint32_t>(page_count * page_tokens),
                     static_cast<uint32_t>(page_count)};
}

int32_t ComputeAlignment(const Tensor& tensor) {
  const int64_t bytes = GetElementBytes(tensor.dtype);
  auto offset_bits = reinterpret_cast<uintptr_t>(tensor.data);
  for (int dim = 0; dim + 1 < tensor.rank; ++dim) {
    if (tensor.shape[dim] > 1) offset_bits |= static_cast<uint64_t>(tensor.strides[dim]) * bytes;
  }
  const auto is_aligned = [&](int64_t alignment) {
    return (offset_bits & (Min<int64_t>(alignment * bytes, 16) - 1)) == 0;
  };
  return is_aligned(8) ? 8 : is_aligned(4) ? 4 : 1;
}

}  // namespace kvkeep::ops
