// Converts failures to Python exceptions. Each is a `kvkeep.Error`, whose `code` names the status
// code; kvkeep/_core.pyi documents the subclasses.
//
// The binding is the only code in kvkeep that throws. nanobind translates the C++ exceptions.
#pragma once

#include <nanobind/nanobind.h>

#include <string>
#include <utility>

#include "absl/status/status.h"
#include "absl/status/statusor.h"

namespace kvkeep {

namespace nb = nanobind;

// RaiseError raises kvkeep.Error or kvkeep.OutOfPages, RaiseIndexError raises kvkeep.BadIndex, and
// RaiseBufferError raises kvkeep.BadExport. None of the three functions requires the GIL.
[[noreturn]] void RaiseError(absl::Status status);
[[noreturn]] void RaiseIndexError(absl::Status status);
[[noreturn]] void RaiseBufferError(absl::Status status);
// Raises kvkeep.WrongType with the message "`name` must be `expected`, not <type of `value`>".
[[noreturn]] void RaiseArgumentTypeError(const char* name, const char* expected, nb::handle value);

inline void RaiseIfError(const absl::Status& status) {
  if (!status.ok()) [[unlikely]] {
    RaiseError(status);
  }
}

// Returns the value of `result`, or raises its error.
template <typename T>
T GetValueOrRaise(absl::StatusOr<T> result) {
  RaiseIfError(result.status());
  return *std::move(result);
}

inline void GetValueOrRaise(const absl::Status& status) { RaiseIfError(status); }

// Like nb::cast, but the error names the argument. `expected` is a phrase such as "an integer".
template <typename T>
T CastArgument(nb::handle value, const char* name, const char* expected) {
  T result{};
  if (!nb::try_cast(value, result)) RaiseArgumentTypeError(name, expected, value);
  return result;
}

// Adds the exception classes to `module`. Must be called before any other function in this file.
void BindErrors(nb::module_& module);

// If the pending Python exception is a plain TypeError, replaces it with a kvkeep.WrongType.
void ConvertPendingTypeError();

}  // namespace kvkeep
