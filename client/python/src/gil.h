// Runs calls that may block without holding Python's global interpreter lock (GIL).
#pragma once

#include <unistd.h>

#include <utility>

#include "client/cpp/interrupt_scope.h"
#include "client/python/src/errors.h"

namespace kvkeep {

// Releases the GIL until destruction. Before Python 3.14, a daemon thread that reacquires the GIL
// during interpreter shutdown is unwound, which would terminate the process inside a destructor.
// This class blocks such a thread forever instead, as Python 3.14 does.
class ScopedGilRelease {
 public:
  ScopedGilRelease() = default;
  ScopedGilRelease(const ScopedGilRelease&) = delete;
  ScopedGilRelease& operator=(const ScopedGilRelease&) = delete;
  ~ScopedGilRelease() {
    try {
      PyEval_RestoreThread(thread_state_);
    } catch (...) {
      while (true) pause();
    }
  }

 private:
  PyThreadState* thread_state_ = PyEval_SaveThread();
};

// Runs Python's pending signal handlers from a thread that has released the GIL. Returns whether a
// handler raised, in which case its exception is pending.
inline bool RunSignalHandlers() {
  // Only the main thread runs handlers, and other threads must not take the GIL during shutdown.
  if (gettid() != getpid()) return false;
  const nb::gil_scoped_acquire gil;
  return PyErr_CheckSignals() != 0;
}

// Calls `function` without the GIL, and returns the value of its Status or StatusOr, or raises its
// error. If a signal handler raises, for example KeyboardInterrupt, the call's wait ends and that
// exception is raised instead.
//
// The wait takes the GIL to run the handlers, so a binding must not hold the GIL while it waits for
// a mutex that is held during such a call.
template <typename Function>
auto CallBlockingFunction(Function function) {
  const client::InterruptScope scope(RunSignalHandlers);
  auto result = [&] {
    const ScopedGilRelease gil_release;
    return function();
  }();
  if (scope.interrupted()) nb::raise_python_error();
  return GetValueOrRaise(std::move(result));
}

// Adapts a const method to a function that nanobind can bind, and that uses CallBlockingFunction.
template <typename Result, typename Self, typename... Args>
auto WrapBlockingMethod(Result (Self::*method)(Args...) const) {
  return [method](const Self& self, Args... args) {
    return CallBlockingFunction([&] { return (self.*method)(args...); });
  };
}

// Implements `__exit__`: calls `function(ok)`, where `ok` is false if the `with` block raised. In
// that case the function's error is ignored, so that it does not replace the block's exception.
template <typename Function>
void ExitContext(const nb::args& exception_info, Function function) {
  const bool ok = exception_info[0].is_none();
  CallBlockingFunction([&] {
    const absl::Status status = function(ok);
    return ok ? status : absl::OkStatus();
  });
}

}  // namespace kvkeep
