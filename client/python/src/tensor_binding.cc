// Binds `kvkeep.Tensor`, which exports kvkeep's memory to Python frameworks.
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>

#include <type_traits>

#include "client/python/src/bindings.h"
#include "client/python/src/dlpack.h"
#include "client/python/src/tensor_borrower.h"
#include "kernels/base/status_macros.h"
#include "kernels/ops/internal/convert.h"

namespace kvkeep {
namespace {

using IntPair = std::pair<int32_t, int32_t>;

template <typename Managed>
nb::object MakeCapsule(const OwnedTensor& source) {
  struct Export {
    Managed managed;
    OwnedTensor owned;
  };
  auto* exported = new Export{{}, source};
  exported->managed.view = dlpack::MakeView(exported->owned.tensor);
  exported->managed.context = exported;
  exported->managed.deleter = [](Managed* managed) {
    delete static_cast<Export*>(managed->context);
  };
  if constexpr (std::is_same_v<Managed, dlpack::Versioned>) {
    exported->managed.flags = source.writable ? 0 : Managed::kReadOnly;
  }
  // A consumer renames the capsule, and is then responsible for calling the deleter.
  return nb::steal(PyCapsule_New(&exported->managed, Managed::kCapsule, [](PyObject* capsule) {
    if (PyCapsule_IsValid(capsule, Managed::kCapsule) == 0) return;
    auto* managed = static_cast<Managed*>(PyCapsule_GetPointer(capsule, Managed::kCapsule));
    managed->deleter(managed);
  }));
}

IntPair GetDlpackDevice(OwnedTensor& self) {
  const dlpack::View view = dlpack::MakeView(self.tensor);
  return {view.device.device_type, view.device.device_id};
}

nb::object ToDlpack(OwnedTensor& self, nb::handle /*stream*/, std::optional<IntPair> max_version,
                    std::optional<IntPair> device, std::optional<bool> copy) {
  if (copy.value_or(false) || (device && *device != GetDlpackDevice(self))) {
    RaiseBufferError(InvalidArgument(
        "%s can be exported only without a copy and on its own device; import it, then copy it",
        DescribeTensor(self.tensor)));
  }
  return max_version && max_version->first >= 1 ? MakeCapsule<dlpack::Versioned>(self)
                                                : MakeCapsule<dlpack::Legacy>(self);
}

// Converts a bf16 or fp8 tensor to floats in row-major order. Returns the end of the output.
float* CopyAsFloats(const Tensor& source, float* destination) {
  for (int64_t i = 0; i < source.shape[0]; ++i) {
    const int64_t element_index = i * source.strides[0];
    if (source.rank > 1) {
      destination = CopyAsFloats(source.Select(0, i), destination);
    } else if (source.dtype == DType::kBFloat16) {
      *destination++ = ops::ToFloat<DType::kBFloat16>(source.as<uint16_t>()[element_index]);
    } else {
      *destination++ = ops::ToFloat<DType::kFloat8E4M3>(source.as<uint8_t>()[element_index]);
    }
  }
  return destination;
}

bool IsMissingInNumpy(DType dtype) {
  return dtype == DType::kBFloat16 || dtype == DType::kFloat8E4M3;
}

nb::tuple MakeDimensionTuple(const Tensor& tensor,
                             const std::array<int64_t, Tensor::kMaxRank>& values) {
  nb::list list;
  for (int dim = 0; dim < tensor.rank; ++dim) list.append(values[dim]);
  return nb::tuple(list);
}

nb::object ToNumpy(const OwnedTensor& self) {
  const Tensor& tensor = self.tensor;
  if (tensor.device.is_cuda()) {
    RaiseError(
        FailedPrecondition("%s is not in host memory; use torch.from_dlpack or cupy.from_dlpack",
                           DescribeTensor(tensor)));
  }
  const nb::module_ numpy = nb::module_::import_("numpy");
  if (!IsMissingInNumpy(tensor.dtype)) return numpy.attr("from_dlpack")(OwnedTensor(self));
  nb::object float_array = numpy.attr("empty")(MakeDimensionTuple(tensor, tensor.shape), "float32");
  CopyAsFloats(tensor, TensorBorrower().BorrowOutput(float_array, "copy").as<float>());
  return float_array;
}

nb::object ToArray(const OwnedTensor& self, nb::handle dtype, std::optional<bool> copy) {
  if (copy == false && IsMissingInNumpy(self.tensor.dtype)) {
    RaiseError(InvalidArgument("NumPy has no %s, so copy=False is not possible",
                               GetName(self.tensor.dtype)));
  }
  nb::object array = ToNumpy(self);
  if (dtype.is_none() && copy != true) return array;
  return array.attr("astype")(dtype.is_none() ? array.attr("dtype") : nb::borrow(dtype),
                              nb::arg("copy") = copy.value_or(false));
}

Tensor SliceByKey(const Tensor& tensor, int dim, nb::handle key) {
  Py_ssize_t begin = 0, end = 0, step = 0;
  if (PySlice_Unpack(key.ptr(), &begin, &end, &step) != 0) {
    if (PyErr_ExceptionMatches(PyExc_ValueError) == 0) nb::raise_python_error();
    PyErr_Clear();  // The slice's step is 0, which is reported below.
  }
  if (step <= 0) RaiseError(InvalidArgument("a slice's step must be positive, not %d", step));
  const int64_t count = PySlice_AdjustIndices(tensor.shape[dim], &begin, &end, step);
  Tensor view = tensor.Slice(dim, begin, begin + count);
  if (count > 1) view.strides[dim] *= step;
  return view;
}

nb::object GetItem(const OwnedTensor& self, nb::handle index) {
  const nb::tuple keys =
      nb::isinstance<nb::tuple>(index) ? nb::borrow<nb::tuple>(index) : nb::make_tuple(index);
  OwnedTensor result = self;
  Tensor& view = result.tensor;
  int64_t unindexed_rank = view.rank - static_cast<int64_t>(keys.size());
  for (const nb::handle key : keys) unindexed_rank += key.is(nb::ellipsis()) ? 1 : 0;
  if (unindexed_rank < 0)
    RaiseIndexError(OutOfRange("got %d indices for %s, which has %d dimensions", keys.size(),
                               DescribeTensor(view), view.rank));

  int dim = 0;
  for (const nb::handle key : keys) {
    if (key.is(nb::ellipsis())) {
      dim += std::exchange(unindexed_rank, 0);
    } else if (nb::isinstance<nb::slice>(key)) {
      view = SliceByKey(view, dim++, key);
    } else {
      const auto element_index =
          CastArgument<int64_t>(key, "an index", "an integer, a slice or ...");
      const int64_t size = view.shape[dim];
      if (element_index < -size || element_index >= size) {
        RaiseIndexError(OutOfRange("index %d is out of range for a dimension of size %d in %s",
                                   element_index, size, DescribeTensor(self.tensor)));
      }
      const int64_t begin = element_index < 0 ? element_index + size : element_index;
      if (view.rank == 1) {
        view = view.Slice(0, begin, begin + 1);
        return ToNumpy(result).attr("item")();
      }
      view = view.Select(dim, begin);
    }
  }
  return nb::cast(std::move(result));
}

OwnedTensor ToOwnedTensor(nb::handle array, const std::optional<std::string>& dtype) {
  return TensorBorrower::RetainTensor(
      array, "array", dtype ? std::optional(GetValueOrRaise(ParseDType(*dtype))) : std::nullopt);
}

}  // namespace

void BindTensor(nb::module_& module) {
  using Self = const OwnedTensor&;
  nb::class_<OwnedTensor>(module, "Tensor")
      .def_prop_ro("shape",
                   [](Self self) { return MakeDimensionTuple(self.tensor, self.tensor.shape); })
      .def_prop_ro("strides",
                   [](Self self) { return MakeDimensionTuple(self.tensor, self.tensor.strides); })
      .def_prop_ro("ndim", [](Self self) { return self.tensor.rank; })
      .def_prop_ro("dtype", [](Self self) { return GetName(self.tensor.dtype); })
      .def_prop_ro("device", [](Self self) { return GetName(self.tensor.device); })
      .def_prop_ro("data_ptr",
                   [](Self self) { return reinterpret_cast<uintptr_t>(self.tensor.data); })
      .def("numpy", ToNumpy)
      .def("tolist", [](Self self) { return ToNumpy(self).attr("tolist")(); })
      .def("__array__", ToArray, nb::arg("dtype") = nb::none(), nb::arg("copy") = nb::none())
      .def("__dlpack__", ToDlpack, nb::kw_only(), nb::arg("stream") = nb::none(),
           nb::arg("max_version") = nb::none(), nb::arg("dl_device") = nb::none(),
           nb::arg("copy") = nb::none())
      .def("__dlpack_device__", GetDlpackDevice)
      .def("__len__", [](Self self) { return self.tensor.shape[0]; })
      .def("__getitem__", GetItem)
      .def("__repr__",
           [](Self self) { return "<kvkeep.Tensor " + DescribeTensor(self.tensor) + ">"; });

  module.def("as_tensor", ToOwnedTensor, nb::arg("array"), nb::arg("dtype") = nb::none());
}

}  // namespace kvkeep
