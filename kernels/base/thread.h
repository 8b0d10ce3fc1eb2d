// Thread creation that reports the operating system's limit as a status.
#pragma once

#include <system_error>
#include <thread>
#include <utility>

#include "absl/status/statusor.h"
#include "kernels/base/status_macros.h"

namespace kvkeep {

// Runs `function` on a new thread. Returns kResourceExhausted if no thread can be created; an
// rvalue `function` has then been destroyed without being called.
template <typename Function>
absl::StatusOr<std::thread> StartThread(Function&& function) {
  try {
    return std::thread(std::forward<Function>(function));
  } catch (const std::system_error& error) {
    return ResourceExhausted("cannot start a thread: %s", error.what());
  }
}

}  // namespace kvkeep
