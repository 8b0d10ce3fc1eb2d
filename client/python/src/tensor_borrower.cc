// Each array is read through the fastest interface that it offers: DLPack's C exchange API
// (PyTorch), the buffer protocol (NumPy), or `__dlpack__`.
#include "client/python/src/tensor_borrower.h"

#include <nanobind/stl/pair.h>

#include <algorithm>
#include <array>
#include <cstring>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "client/python/src/dlpack.h"
#include "client/python/src/streams.h"
#include "kernels/base/status_macros.h"

namespace kvkeep {

// An array as its framework describes it, before validation.
struct TensorBorrower::ForeignArray {
  dlpack::View view;
  bool writable = true;
  std::optional<DType> reinterpret_as;
  std::array<int64_t, Tensor::kMaxRank> shape;  // Storage for `view`, used by ReadBuffer.
  std::array<int64_t, Tensor::kMaxRank> strides;

  bool ReadBuffer(nb::handle object);
  DType GetDType(const char* name) const;
  Tensor ToTensor(const char* name) const;
};

namespace {

using dlpack::Code;

std::string FormatDlpackType(dlpack::Type type) {
  const std::string lanes = type.lanes == 1 ? "" : absl::StrCat("x", type.lanes);
  const int bits = type.bits;
  switch (static_cast<Code>(type.code)) {
    case Code::Int:
      return absl::StrCat("int", bits, lanes);
    case Code::UInt:
      return absl::StrCat("uint", bits, lanes);
    case Code::Float:
      return absl::StrCat("float", bits, lanes);
    case Code::Bfloat:
      return absl::StrCat("bfloat", bits, lanes);
    case Code::Complex:
      return absl::StrCat("complex", bits, lanes);
    case Code::Bool:
      return "bool";
    case Code::Float8_E4M3FN:
      return "float8_e4m3fn";
    case Code::Float8_E5M2:
      return "float8_e5m2";
    case Code::Float4_E2M1FN:
      return "fp4";
    default:
      return absl::StrFormat("of %d bits with DLPack code %d", bits, type.code);
  }
}

// Returns the DLPack type code of a one-letter `struct` format, or nullopt if it is unsupported.
std::optional<Code> ParseBufferFormat(const char* format) {
  if (format == nullptr || format[0] == '\0' || format[1] != '\0') return std::nullopt;
  if (std::strchr("efd", format[0]) != nullptr) return Code::Float;
  if (std::strchr("bhilq", format[0]) != nullptr) return Code::Int;
  if (std::strchr("BHILQ", format[0]) != nullptr) return Code::UInt;
  return std::nullopt;
}

[[noreturn]] void RaiseExportError(const char* name, const nb::python_error& cause) {
  const nb::str text(cause.value());
  const absl::string_view message = text.c_str();
  RaiseError(InvalidArgument("%s cannot be shared through DLPack: %s", name,
                             message.substr(0, message.find('\n'))));
}

nb::object CallDlpack(nb::handle object) {
  const auto [kind, index] =
      nb::cast<std::pair<int32_t, int32_t>>(object.attr("__dlpack_device__")());
  // The producer makes `stream` wait for its work. The protocol uses 1 for the default stream.
  nb::object stream = nb::none();
  if (kind == dlpack::kCuda || kind == dlpack::kManaged) {
    void* handle = GetCurrentStream({DeviceKind::kCuda, index}, object).handle;
    stream = nb::int_(handle == nullptr ? 1 : reinterpret_cast<uintptr_t>(handle));
  }
  const nb::object method = object.attr("__dlpack__");
  try {
    return method(nb::arg("stream") = stream, nb::arg("max_version") = nb::make_tuple(1, 1));
  } catch (const nb::python_error& error) {
    if (!error.matches(PyExc_TypeError)) throw;
  }
  return method(nb::arg("stream") = stream);  // Producers before DLPack 1.0 lack max_version.
}

}  // namespace

// Returns false for an unsupported buffer, in which case the caller falls back to `__dlpack__`.
bool TensorBorrower::ForeignArray::ReadBuffer(nb::handle object) {
  Py_buffer buffer;
  if (PyObject_CheckBuffer(object.ptr()) == 0) return false;
  if (PyObject_GetBuffer(object.ptr(), &buffer, PyBUF_RECORDS_RO) != 0) {
    PyErr_Clear();
    return false;
  }
  const std::optional<Code> code = ParseBufferFormat(buffer.format);
  bool is_supported = code && buffer.ndim <= Tensor::kMaxRank;
  for (int dim = 0; is_supported && dim < buffer.ndim; ++dim) {
    shape[dim] = buffer.shape[dim];
    strides[dim] = buffer.strides[dim] / buffer.itemsize;
    is_supported = buffer.strides[dim] % buffer.itemsize == 0;
  }
  if (is_supported) {
    view = {buffer.buf,   {dlpack::kCpu, 0},
            buffer.ndim,  dlpack::MakeType(*code, buffer.itemsize * 8),
            shape.data(), strides.data()};
    writable = buffer.readonly == 0;
  }
  PyBuffer_Release(&buffer);
  return is_supported;
}

DType TensorBorrower::ForeignArray::GetDType(const char* name) const {
  for (const auto& [dtype, dlpack_type] : dlpack::kTypes) {
    if (view.dtype == dlpack_type && reinterpret_as.value_or(dtype) == dtype) return dtype;
  }
  if (reinterpret_as) {
    const int64_t bits = GetElementBytes(*reinterpret_as) * 8;
    if (view.dtype == dlpack::MakeType(Code::Int, bits) ||
        view.dtype == dlpack::MakeType(Code::UInt, bits)) {
      return *reinterpret_as;
    }
    RaiseError(InvalidArgument("%s has dtype %s; only %d-bit integers can be reinterpreted as %s",
                               name, FormatDlpackType(view.dtype), bits, GetName(*reinterpret_as)));
  }
  if (view.dtype == dlpack::MakeType(Code::Bool, 8)) return DType::kUInt8;
  RaiseError(
      InvalidArgument("%s has dtype %s; the supported dtypes are fp16, bf16, fp32, fp8 (E4M3), "
                      "int32, int64, uint8 and bool",
                      name, FormatDlpackType(view.dtype)));
}

Tensor TensorBorrower::ForeignArray::ToTensor(const char* name) const {
  if (view.ndim < 0 || view.ndim > Tensor::kMaxRank) {
    RaiseError(InvalidArgument("%s has %d dimensions; the maximum is %d", name, view.ndim,
                               Tensor::kMaxRank));
  }
  const int32_t kind = view.device.device_type;
  DeviceId device;
  if (kind == dlpack::kCuda || kind == dlpack::kManaged) {
    device = {DeviceKind::kCuda, view.device.device_id};
  } else if (kind != dlpack::kCpu && kind != dlpack::kPinned) {
    RaiseError(InvalidArgument("%s is on DLPack device type %d, which is neither cpu nor cuda",
                               name, kind));
  }
  static constexpr int64_t kScalar[] = {1};
  Tensor tensor =
      Tensor::Dense(static_cast<char*>(view.data) + view.byte_offset, GetDType(name), device,
                    view.ndim == 0 ? kScalar : absl::Span<const int64_t>(view.shape, view.ndim));
  if (tensor.element_count() == 0) return tensor;

  for (int dim = 0; view.strides != nullptr && dim < view.ndim; ++dim) {
    if (view.strides[dim] >= 0) {
      tensor.strides[dim] = view.strides[dim];
    } else if (view.shape[dim] > 1) {
      RaiseError(InvalidArgument("%s has a negative stride (%s); pass a copy", name,
                                 absl::StrJoin(view.strides, view.strides + view.ndim, ", ")));
    }
  }
  if (view.data == nullptr)
    RaiseError(InvalidArgument("%s (%s) has a null data pointer", name, DescribeTensor(tensor)));
  if ((reinterpret_cast<uintptr_t>(tensor.data) & (GetElementBytes(tensor.dtype) - 1)) != 0) {
    RaiseError(InvalidArgument("%s (%s) is not aligned to its element size", name,
                               DescribeTensor(tensor)));
  }
  return tensor;
}

// The capsule is not consumed, so destroying it calls the producer's deleter.
void TensorBorrower::ImportCapsule(nb::handle object, const char* name, ForeignArray& array) {
  if (!nb::hasattr(object, "__dlpack__"))
    RaiseArgumentTypeError(name, "an array with DLPack", object);
  try {
    capsules_.push_back(CallDlpack(object));
  } catch (const nb::python_error& error) {
    if (!error.matches(PyExc_Exception)) throw;
    RaiseExportError(name, error);
  }
  using dlpack::Versioned;
  const auto* versioned = dlpack::PeekCapsule<Versioned>(capsules_.back());
  if (versioned != nullptr && versioned->version.major == 1) {
    array.view = versioned->view;
    // Writes to a copy would be lost.
    array.writable = (versioned->flags & (Versioned::kReadOnly | Versioned::kCopied)) == 0;
  } else if (const auto* legacy = dlpack::PeekCapsule<dlpack::Legacy>(capsules_.back())) {
    array.view = legacy->view;
  } else {
    RaiseError(
        InvalidArgument("%s.__dlpack__() returned no capsule of DLPack version 0 or 1", name));
  }
}

void TensorBorrower::ImportArray(nb::handle object, const char* name, ForeignArray& array) {
  const dlpack::ExchangeApi* api = dlpack::FindExchangeApi(Py_TYPE(object.ptr()));
  if (api != nullptr && api->borrow != nullptr) {
    if (api->borrow(object.ptr(), &array.view) != 0) RaiseExportError(name, nb::python_error());
  } else if (OwnedTensor* owned = nullptr; nb::try_cast(object, owned, false) && owned != nullptr) {
    array.view = dlpack::MakeView(owned->tensor);
    array.writable = owned->writable;
  } else if (!array.ReadBuffer(object)) {
    ImportCapsule(object, name, array);
  }
}

Tensor TensorBorrower::BorrowInput(nb::handle object, const char* name) {
  if (object.is_none()) return {};
  ForeignArray array;
  ImportArray(object, name, array);
  if (!array.writable) read_only_names_.push_back(name);
  const Tensor tensor = array.ToTensor(name);
  if (tensor.device.is_cuda() && !first_cuda_array_) {
    first_cuda_array_ = object;
    device_ = tensor.device;
  }
  return tensor;
}

Tensor TensorBorrower::BorrowOutput(nb::handle object, const char* name) {
  const Tensor tensor = BorrowInput(object, name);
  if (has_read_only_input()) CheckInputWritable(name);
  return tensor;
}

void TensorBorrower::CheckInputWritable(absl::string_view name) const {
  if (std::ranges::contains(read_only_names_, name)) {
    RaiseError(InvalidArgument("%s is an output of the kernel, but is read-only", name));
  }
}

Stream TensorBorrower::ChooseStream(nb::handle stream) const {
  const std::optional<Stream> explicit_stream = ToStream(stream);
  return explicit_stream ? *explicit_stream : GetCurrentStream(device_, first_cuda_array_);
}

OwnedTensor TensorBorrower::RetainTensor(nb::handle object, const char* name,
                                         std::optional<DType> dtype) {
  TensorBorrower borrower;
  ForeignArray array;
  array.reinterpret_as = dtype;
  borrower.ImportArray(object, name, array);
  const Tensor tensor = array.ToTensor(name);

  // A memoryview prevents the owner of a buffer from resizing it.
  nb::object owner = nb::borrow(object);
  if (!borrower.capsules_.empty()) owner = borrower.capsules_.back();
  if (array.view.shape == array.shape.data()) owner = nb::memoryview(object);
  const auto release = [](void* reference) {
    if (!nb::is_alive()) return;
    const nb::gil_scoped_acquire gil;
    Py_DECREF(static_cast<PyObject*>(reference));
  };
  return {tensor, std::shared_ptr<void>(owner.release().ptr(), release), array.writable};
}

}  // namespace kvkeep
