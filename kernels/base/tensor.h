// Element types, device ids, and a non-owning view of a strided array in host or GPU memory.
#pragma once

#include <array>
#include <cstdint>
#include <string>

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "absl/types/span.h"

namespace kvkeep {

enum class DType : uint8_t { kFloat16, kBFloat16, kFloat32, kFloat8E4M3, kInt32, kInt64, kUInt8 };

constexpr int64_t GetElementBytes(DType dtype) {
  switch (dtype) {
    case DType::kFloat8E4M3:
    case DType::kUInt8:
      return 1;
    case DType::kFloat16:
    case DType::kBFloat16:
      return 2;
    case DType::kFloat32:
    case DType::kInt32:
      return 4;
    case DType::kInt64:
      return 8;
  }
  return 0;
}

// Returns "fp16", "bf16", "fp32", "fp8", "int32", "int64" or "uint8".
const char* GetName(DType dtype);
// Parses a name that GetName returns or a PyTorch name ("bfloat16", "float8_e4m3fn"), ignoring
// case.
absl::StatusOr<DType> ParseDType(absl::string_view name);

enum class DeviceKind : uint8_t { kCpu, kCuda };

struct DeviceId {
  DeviceKind kind = DeviceKind::kCpu;
  int32_t index = 0;

  bool is_cuda() const { return kind == DeviceKind::kCuda; }
  friend bool operator==(const DeviceId&, const DeviceId&) = default;
};

// Returns "cpu" or "cuda:N".
std::string GetName(DeviceId device);
// Parses "cpu", "cuda:N" or "cuda" (which means "cuda:0"), ignoring case.
absl::StatusOr<DeviceId> ParseDeviceId(absl::string_view name);

// Wraps a cudaStream_t. The cpu device ignores it and runs operations on the calling thread.
struct Stream {
  void* handle = nullptr;

  friend bool operator==(const Stream&, const Stream&) = default;
};

// A non-owning view. A default-constructed tensor denotes an omitted argument. Strides are in
// elements.
struct Tensor {
  static constexpr int kMaxRank = 6;

  void* data = nullptr;
  DType dtype = DType::kFloat32;
  DeviceId device;
  int32_t rank = 0;
  std::array<int64_t, kMaxRank> shape = {};
  std::array<int64_t, kMaxRank> strides = {};

  // Returns a contiguous row-major view of `data`.
  static Tensor Dense(void* data, DType dtype, DeviceId device, absl::Span<const int64_t> shape);

  bool present() const { return rank > 0; }
  int64_t element_count() const;

  // Returns the number of bytes from `data` to the end of the last element, or 0 for an empty
  // tensor. Returns kInvalidArgument if a size or stride is negative or the extent overflows.
  absl::StatusOr<int64_t> ComputeExtentBytes() const;

  // Select and Slice return the views that Python writes as `[index]` and `[begin:end]` on
  // dimension `dim`. REQUIRES: the indices are within bounds.
  Tensor Select(int dim, int64_t index) const;
  Tensor Slice(int dim, int64_t begin, int64_t end) const;

  template <typename T>
  T* as() const {
    return static_cast<T*>(data);
  }
};

// Formats the type, shape and device for an error message, as in "bf16[4, 32, 128] on cuda:0".
std::string DescribeTensor(const Tensor& tensor);

}  // namespace kvkeep
