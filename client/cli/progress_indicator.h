// Reports a slow operation on standard error.
#pragma once

#include <string>
#include <thread>

#include "absl/synchronization/mutex.h"

namespace kvkeep::cli {

// Shows a message until destruction: on one updated line on a terminal, and otherwise on a new line
// for each message. Prints nothing for a fast operation, or if no thread can be started.
class ProgressIndicator {
 public:
  explicit ProgressIndicator(const std::string& message);
  ~ProgressIndicator();

  void SetMessage(const std::string& message) ABSL_LOCKS_EXCLUDED(mutex_);

 private:
  void RunDisplayLoop() ABSL_LOCKS_EXCLUDED(mutex_);

  absl::Mutex mutex_;
  std::string message_ ABSL_GUARDED_BY(mutex_);
  bool is_done_ ABSL_GUARDED_BY(mutex_) = false;
  std::thread thread_;
};

}  // namespace kvkeep::cli
