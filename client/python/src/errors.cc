#include "client/python/src/errors.h"

#include <exception>

#include "kernels/base/page_shortfall.h"
#include "kernels/base/status_macros.h"

namespace kvkeep {
namespace {

// The references in `error_types` are never released, because Python can call the module until the
// process exits.
struct {
  nb::handle error, out_of_pages, wrong_type, bad_index, bad_export;
} error_types;

struct StatusError : std::exception {
  StatusError(absl::Status status, nb::handle type) : status(std::move(status)), type(type) {}

  absl::Status status;
  nb::handle type;
};

void SetPythonError(const absl::Status& status, nb::handle type) {
  const std::optional<int64_t> shortfall = GetPageShortfall(status);
  if (shortfall) type = error_types.out_of_pages;

  // A message may contain bytes that are not UTF-8, for example from a path.
  const absl::string_view text = status.message();
  const nb::object error =
      type(nb::steal(PyUnicode_DecodeUTF8(text.data(), text.size(), "backslashreplace")));
  error.attr("code") = absl::StatusCodeToString(status.code()).c_str();
  if (shortfall) error.attr("shortfall") = *shortfall;
  PyErr_SetObject(type.ptr(), error.ptr());
}

void TranslateException(const std::exception_ptr& exception, void*) {
  try {
    std::rethrow_exception(exception);
  } catch (const StatusError& error) {
    SetPythonError(error.status, error.type);
  } catch (const nb::cast_error&) {
    SetPythonError(
        InvalidArgument(
            "cannot convert an argument: it or one of its elements has an unsupported type"),
        error_types.wrong_type);
  } catch (const std::bad_alloc&) {
    SetPythonError(ResourceExhausted("out of host memory"), error_types.error);
  }
}

nb::handle AddErrorType(nb::module_& module, const char* name, nb::handle bases, const char* code) {
  const std::string full_name = std::string("kvkeep.") + name;
  const nb::handle type = PyErr_NewException(full_name.c_str(), bases.ptr(), nullptr);
  if (!type) nb::raise_python_error();
  type.attr("code") = code;
  module.attr(name) = type;
  return type;
}

}  // namespace

void RaiseError(absl::Status status) { throw StatusError(std::move(status), error_types.error); }

void RaiseIndexError(absl::Status status) {
  throw StatusError(std::move(status), error_types.bad_index);
}

void RaiseBufferError(absl::Status status) {
  throw StatusError(std::move(status), error_types.bad_export);
}

void RaiseArgumentTypeError(const char* name, const char* expected, nb::handle value) {
  throw StatusError(
      InvalidArgument("%s must be %s, not %s", name, expected, nb::inst_name(value).c_str()),
      error_types.wrong_type);
}

void BindErrors(nb::module_& module) {
  error_types.error = AddErrorType(module, "Error", PyExc_Exception, "UNKNOWN");
  error_types.out_of_pages =
      AddErrorType(module, "OutOfPages", error_types.error, "RESOURCE_EXHAUSTED");
  error_types.wrong_type = AddErrorType(
      module, "WrongType", nb::make_tuple(error_types.error, nb::handle(PyExc_TypeError)),
      "INVALID_ARGUMENT");
  error_types.bad_index =
      AddErrorType(module, "BadIndex",
                   nb::make_tuple(error_types.error, nb::handle(PyExc_IndexError)), "OUT_OF_RANGE");
  error_types.bad_export = AddErrorType(
      module, "BadExport", nb::make_tuple(error_types.error, nb::handle(PyExc_BufferError)),
      "INVALID_ARGUMENT");
  nb::register_exception_translator(TranslateException);
}

void ConvertPendingTypeError() {
  if (PyErr_ExceptionMatches(PyExc_TypeError) == 0 ||
      PyErr_ExceptionMatches(error_types.error.ptr()) != 0) {
    return;
  }
  const nb::python_error cause;
  PyErr_Format(error_types.wrong_type.ptr(), "%S", cause.value().ptr());
}

}  // namespace kvkeep
