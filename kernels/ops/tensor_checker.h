// Tensor validation for the launchers, and conversion of validated tensors to kernel parameters.
#pragma once

#include <optional>

#include "kernels/base/status_macros.h"
#include "kernels/base/tensor.h"
#include "kernels/ops/error_flag.h"
#include "kernels/ops/internal/addressing.h"

namespace kvkeep::ops {

// Validates the tensors of one launch, which must all be on the device of the first one checked. In
// every method, `name` is the argument name used in error messages.
//
// A valid tensor has no dimension above kMaxCount. A written tensor must not overlap itself, and a
// read tensor may overlap itself only if it has at most kMaxOverlappingElements elements, so the
// work of a launch is bounded by the memory that it uses.
class TensorChecker {
 public:
  enum class Use : uint8_t { kRead, kWrite };

  // Checks the device, sizes, strides and address of `tensor`, which must be present.
  absl::Status CheckMemory(const char* name, const Tensor& tensor, Use use);
  // Calls CheckMemory, and checks that the last dimension has stride 1.
  absl::Status CheckDenseRows(const char* name, const Tensor& tensor, Use use);
  // Calls CheckDenseRows, and checks that the type is fp16, bf16, fp32 or, with `allow_fp8`, fp8.
  absl::Status CheckFloatTensor(const char* name, const Tensor& tensor, Use use, bool allow_fp8);
  // Checks a [pages, N, heads, dim] or [pages, N, dim] cache, and sets `cache` to its rank-4 view.
  absl::Status CheckCache(const char* name, const Tensor& tensor, Use use, Tensor& cache);

  // Checks an int32 or int64 tensor of rank `rank`, and sets `view` to its last dimension. Leaves
  // `view` unchanged if `tensor` is absent.
  absl::Status CheckIndices(const char* name, const Tensor& tensor, int rank, Indices& view);

  // Checks that `tensor` is at least `count` contiguous values of `dtype`, and sets `address` to
  // its data. Leaves `address` unchanged if `tensor` is absent.
  template <typename T>
  absl::Status CheckArray(const char* name, const Tensor& tensor, DType dtype, int64_t count,
                          T*& address) {
    if (!tensor.present()) return absl::OkStatus();
    address = tensor.as<T>();
    return CheckArrayShape(name, tensor, dtype, count);
  }

  DeviceId device() const { return device_; }

  // Runs `on_cpu` or `on_cuda`, according to the device of the checked tensors. Does nothing if
  // `stream` is nullopt. See error_flag.h for how errors are reported if `params.error_flag` is
  // null.
  template <typename Params>
  absl::Status DispatchLaunch(Params& params, void (*on_cpu)(const Params&),
                              absl::Status (*on_cuda)(const Params&, int, Stream),
                              std::optional<Stream> stream) const {
    if (!stream) return absl::OkStatus();
    if (device_.is_cuda()) {
      KVKEEP_RETURN_IF_ERROR(TakeDefaultErrorFlag());
      if (params.error_flag == nullptr) {
        KVKEEP_ASSIGN_OR_RETURN(params.error_flag, GetDefaultErrorFlag(device_));
      }
      return on_cuda(params, device_.index, *stream);
    }
    int32_t code = 0;
    int32_t* const caller_flag = params.error_flag;
    if (caller_flag == nullptr) params.error_flag = &code;
    on_cpu(params);
    params.error_flag = caller_flag;
    return ErrorFlagStatus(code);
  }

 private:
  absl::Status CheckArrayShape(const char* name, const Tensor& tensor, DType dtype, int64_t count);

  DeviceId device_;
  const char* first_name_ = nullptr;
};

// Returns the stride of `dim` in bytes, or 0 if `dim` has size 1, for which any stride is valid.
inline int64_t GetByteStride(const Tensor& tensor, int dim) {
  return tensor.shape[dim] > 1 ? tensor.strides[dim] * GetElementBytes(tensor.dtype) : 0;
}

// Returns a view of `tensor` with a dimension of size 1 inserted before `dim`.
Tensor InsertUnitDim(const Tensor& tensor, int dim);

// Sets `heads` to the [T, heads, dim] view of `tensor`, which has that shape or [T, heads * dim].
// If `dim` is 0, any rank-3 tensor is accepted.
absl::Status ViewAsHeads(const char* name, const Tensor& tensor, int64_t dim, Tensor& heads);

// ToRows, ToPagedRows and MakeCacheBounds convert a [T, heads, dim] tensor, a [pages, N, heads,
// dim] cache and a cache's size, respectively, to kernel parameters.
Rows ToRows(const Tensor& heads);
PagedRows ToPagedRows(const Tensor& cache);
absl::StatusOr<CacheBounds> MakeCacheBounds(const char* name, int64_t page_count,
                                            int64_t page_tokens);

// Returns the largest alignment (see VectorExtent) that the start of every head of `tensor` has.
int32_t ComputeAlignment(const Tensor& tensor);
// Returns the largest alignment that divides `elements`.
inline int32_t ComputeAlignment(int64_t elements) {
  return elements % 8 == 0 ? 8 : elements % 4 == 0 ? 4 : 1;
}

}  // namespace kvkeep::ops
