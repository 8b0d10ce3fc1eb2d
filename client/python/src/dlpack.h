// The parts of DLPack's ABI (major version 1) that nanobind does not declare.
#pragma once

#include <nanobind/ndarray.h>

#include <cstdint>
#include <utility>

#include "kernels/base/tensor.h"

namespace kvkeep::dlpack {

using View = nanobind::dlpack::dltensor;
using Type = nanobind::dlpack::dtype;
using Code = nanobind::dlpack::dtype_code;

inline constexpr int32_t kCpu = nanobind::device::cpu::value;
inline constexpr int32_t kCuda = nanobind::device::cuda::value;
inline constexpr int32_t kPinned = nanobind::device::cuda_host::value;
inline constexpr int32_t kManaged = nanobind::device::cuda_managed::value;

struct Version {
  uint32_t major = 1;
  uint32_t minor = 1;
};

struct Legacy {
  static constexpr char kCapsule[] = "dltensor";

  View view;
  void* context = nullptr;
  void (*deleter)(Legacy*) = nullptr;
};

struct Versioned {
  static constexpr char kCapsule[] = "dltensor_versioned";
  static constexpr uint64_t kReadOnly = 1;
  static constexpr uint64_t kCopied = 2;

  Version version;
  void* context = nullptr;
  void (*deleter)(Versioned*) = nullptr;
  uint64_t flags = 0;
  View view;
};

// The table that a tensor type exports as `__dlpack_c_exchange_api__`. Its functions return 0, or
// set a Python error. None of them synchronizes a stream.
struct ExchangeApi {
  static constexpr char kCapsule[] = "dlpack_exchange_api";

  Version version;
  const ExchangeApi* older;
  void* unused[3];
  int (*borrow)(void* object, View* view);  // May be null.
  int (*current_stream)(int32_t device_type, int32_t device_index, void** stream);
};

// Returns the contents of `capsule` without consuming it, or null if it does not hold a `Managed`.
template <typename Managed>
const Managed* PeekCapsule(nanobind::handle capsule) {
  if (PyCapsule_IsValid(capsule.ptr(), Managed::kCapsule) == 0) return nullptr;
  return static_cast<const Managed*>(PyCapsule_GetPointer(capsule.ptr(), Managed::kCapsule));
}

// Returns the exchange API of `type`, or null if it has none of major version 1. Requires the GIL.
const ExchangeApi* FindExchangeApi(PyTypeObject* type);

constexpr Type MakeType(Code code, int64_t bits) {
  return {static_cast<uint8_t>(code), static_cast<uint8_t>(bits), 1};
}

inline constexpr std::pair<DType, Type> kTypes[] = {
    {DType::kBFloat16, MakeType(Code::Bfloat, 16)},
    {DType::kFloat16, MakeType(Code::Float, 16)},
    {DType::kFloat32, MakeType(Code::Float, 32)},
    {DType::kInt32, MakeType(Code::Int, 32)},
    {DType::kInt64, MakeType(Code::Int, 64)},
    {DType::kFloat8E4M3, MakeType(Code::Float8_E4M3FN, 8)},
    {DType::kUInt8, MakeType(Code::UInt, 8)},
};

// Returns a DLPack view whose shape and strides point into `tensor`.
inline View MakeView(Tensor& tensor) {
  View view{tensor.data,         {tensor.device.is_cuda() ? kCuda : kCpu, tensor.device.index},
            tensor.rank,         {},
            tensor.shape.data(), tensor.strides.data()};
  for (const auto& [dtype, dlpack_type] : kTypes) {
    if (dtype == tensor.dtype) view.dtype = dlpack_type;
  }
  return view;
}

}  // namespace kvkeep::dlpack
