#include "client/python/src/streams.h"

#include "client/python/src/dlpack.h"

namespace kvkeep {
namespace {

// Returns null unless the program has imported module `name`. kvkeep imports no framework itself.
nb::handle FindImportedModule(const char* name) {
  const nb::handle module = PyDict_GetItemString(PyImport_GetModuleDict(), name);
  return module && !module.is_none() ? module : nb::handle();
}

Stream IntegerToStream(nb::handle number) {
  constexpr char kExpected[] = "a CUDA stream or its handle, a non-negative integer";
  if (PyBool_Check(number.ptr())) RaiseArgumentTypeError("stream", kExpected, number);
  return {reinterpret_cast<void*>(CastArgument<uintptr_t>(number, "stream", kExpected))};
}

std::optional<Stream> GetTorchStream(int32_t index) {
  static const dlpack::ExchangeApi* api = nullptr;
  if (api == nullptr) {
    const nb::handle torch = FindImportedModule("torch");
    if (!torch || torch.attr("version").attr("cuda").is_none()) return std::nullopt;
    api = dlpack::FindExchangeApi(reinterpret_cast<PyTypeObject*>(torch.attr("Tensor").ptr()));
    if (api == nullptr) return ToStream(torch.attr("cuda").attr("current_stream")(index));
  }
  Stream stream;
  if (api->current_stream(dlpack::kCuda, index, &stream.handle) != 0) nb::raise_python_error();
  return stream;
}

Stream GetCupyStream(int32_t index) {
  const nb::handle cupy = FindImportedModule("cupy");
  if (!cupy) return {};
  return IntegerToStream(cupy.attr("cuda").attr("get_current_stream")(index).attr("ptr"));
}

bool IsCupyArray(nb::handle tensor) {
  if (!tensor || dlpack::FindExchangeApi(Py_TYPE(tensor.ptr())) != nullptr) return false;
  const nb::handle cupy = FindImportedModule("cupy");
  return cupy && nb::isinstance(tensor, cupy.attr("ndarray"));
}

}  // namespace

Stream GetCurrentStream(DeviceId device, nb::handle tensor) {
  if (!device.is_cuda()) return {};
  if (!IsCupyArray(tensor)) {
    if (const std::optional<Stream> stream = GetTorchStream(device.index)) return *stream;
  }
  return GetCupyStream(device.index);
}

std::optional<Stream> ToStream(nb::handle stream) {
  if (stream.is_none()) return std::nullopt;
  if (PyLong_Check(stream.ptr())) return IntegerToStream(stream);
  if (const nb::object handle = nb::getattr(stream, "cuda_stream", nb::none()); !handle.is_none()) {
    return IntegerToStream(handle);
  }
  // `__cuda_stream__` returns (version, handle).
  if (nb::hasattr(stream, "__cuda_stream__"))
    return IntegerToStream(stream.attr("__cuda_stream__")()[1]);
  return IntegerToStream(stream);
}

}  // namespace kvkeep
