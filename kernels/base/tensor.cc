#include "kernels/base/tensor.h"

#include <utility>

#include "absl/strings/ascii.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_join.h"
#include "absl/strings/strip.h"
#include "kernels/base/quote.h"
#include "kernels/base/status_macros.h"

namespace kvkeep {
namespace {

// GetName returns the first name listed for each type.
constexpr std::pair<const char*, DType> kDTypeNames[] = {
    {"fp16", DType::kFloat16},        {"bf16", DType::kBFloat16},
    {"fp32", DType::kFloat32},        {"fp8", DType::kFloat8E4M3},
    {"int32", DType::kInt32},         {"int64", DType::kInt64},
    {"uint8", DType::kUInt8},         {"float16", DType::kFloat16},
    {"bfloat16", DType::kBFloat16},   {"float32", DType::kFloat32},
    {"fp8_e4m3", DType::kFloat8E4M3}, {"float8_e4m3fn", DType::kFloat8E4M3},
};

}  // namespace

const char* GetName(DType dtype) {
  for (const auto& [name, value] : kDTypeNames) {
    if (value == dtype) return name;
  }
  return "unknown";
}

absl::StatusOr<DType> ParseDType(absl::string_view name) {
  const std::string lowercase_name = absl::AsciiStrToLower(absl::StripAsciiWhitespace(name));
  for (const auto& [known_name, value] : kDTypeNames) {
    if (lowercase_name == known_name) return value;
  }
  return InvalidArgument("unknown dtype %s; use fp16, bf16, fp32 or fp8", Quote(name));
}

std::string GetName(DeviceId device) {
  return device.is_cuda() ? absl::StrFormat("cuda:%d", device.index) : "cpu";
}

absl::StatusOr<DeviceId> ParseDeviceId(absl::string_view name) {
  const std::string lowercase_name = absl::AsciiStrToLower(name);
  if (lowercase_name == "cpu") return DeviceId{};
  DeviceId device{DeviceKind::kCuda, 0};
  absl::string_view index_text = lowercase_name;
  if (lowercase_name == "cuda" ||
      (absl::ConsumePrefix(&index_text, "cuda:") && absl::SimpleAtoi(index_text, &device.index) &&
       device.index >= 0)) {
    return device;
  }
  return InvalidArgument("unknown device %s; use cuda:N or cpu", Quote(name));
}

Tensor Tensor::Dense(void* data, DType dtype, DeviceId device, absl::Span<const int64_t> shape) {
  Tensor tensor{data, dtype, device, static_cast<int32_t>(shape.size())};
  int64_t stride = 1;
  for (int dim = tensor.rank - 1; dim >= 0; --dim) {
    tensor.shape[dim] = shape[dim];
    tensor.strides[dim] = stride;
    stride *= shape[dim];
  }
  return tensor;
}

int64_t Tensor::element_count() const {
  int64_t count = present() ? 1 : 0;
  for (int dim = 0; dim < rank; ++dim) count *= shape[dim];
  return count;
}

absl::StatusOr<int64_t> Tensor::ComputeExtentBytes() const {
  constexpr int64_t kMaxElements = int64_t{1} << 56;
  int64_t last_offset = 0;
  int64_t count = present() ? 1 : 0;
  for (int dim = 0; dim < rank; ++dim) {
    int64_t dim_extent = 0;
    if (shape[dim] < 0 || strides[dim] < 0 || __builtin_mul_overflow(count, shape[dim], &count) ||
        __builtin_mul_overflow(shape[dim] - 1, strides[dim], &dim_extent) ||
        __builtin_add_overflow(last_offset, dim_extent, &last_offset) ||
        last_offset > kMaxElements || count > kMaxElements) {
      return InvalidArgument("%s with strides (%s): a size or stride is negative or too large",
                             DescribeTensor(*this),
                             absl::StrJoin(strides.begin(), strides.begin() + rank, ", "));
    }
  }
  return count == 0 ? 0 : (last_offset + 1) * GetElementBytes(dtype);
}

Tensor Tensor::Select(int dim, int64_t index) const {
  Tensor view = Slice(dim, index, index + 1);
  --view.rank;
  for (int i = dim; i < view.rank; ++i) {
    view.shape[i] = shape[i + 1];
    view.strides[i] = strides[i + 1];
  }
  return view;
}

Tensor Tensor::Slice(int dim, int64_t begin, int64_t end) const {
  Tensor view = *this;
  view.data = as<char>() + begin * strides[dim] * GetElementBytes(dtype);
  view.shape[dim] = end - begin;
  return view;
}

std::string DescribeTensor(const Tensor& tensor) {
  if (!tensor.present()) return "absent";
  return absl::StrFormat(
      "%s[%s] on %s", GetName(tensor.dtype),
      absl::StrJoin(tensor.shape.begin(), tensor.shape.begin() + tensor.rank, ", "),
      GetName(tensor.device));
}

}  // namespace kvkeep
