// Adds a timeout to calls that have none, such as a read from a stalled file system.
#pragma once

#include <future>
#include <string>
#include <type_traits>
#include <utility>

#include "absl/time/time.h"
#include "kernels/base/thread.h"

namespace kvkeep {

// The timeout for reading a configuration file, a credential file or a model's config.json.
inline constexpr absl::Duration kFileReadTimeout = absl::Seconds(5);

// Runs `function`, which returns a Status or a StatusOr, on another thread. Returns
// kDeadlineExceeded after `timeout`; the thread keeps running, so `function` must capture by value.
template <typename Function>
std::invoke_result_t<Function> CallWithTimeout(const std::string& description,
                                               absl::Duration timeout, Function function) {
  std::packaged_task<std::invoke_result_t<Function>()> task(std::move(function));
  auto result = task.get_future();
  KVKEEP_ASSIGN_OR_RETURN(std::thread thread, StartThread(std::move(task)));
  if (result.wait_for(absl::ToChronoMilliseconds(timeout)) != std::future_status::ready) {
    thread.detach();
    return DeadlineExceeded("%s did not finish in %s", description, absl::FormatDuration(timeout));
  }
  thread.join();
  return result.get();
}

}  // namespace kvkeep
