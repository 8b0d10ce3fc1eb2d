#include "client/cli/progress_indicator.h"

#include <unistd.h>

#include <cstdio>

#include "absl/strings/str_format.h"
#include "absl/time/clock.h"
#include "client/cli/terminal.h"
#include "kernels/base/thread.h"

namespace kvkeep::cli {

ProgressIndicator::ProgressIndicator(const std::string& message)
    : message_(MakePrintableText(message).text),
      thread_(StartThread([this] { RunDisplayLoop(); }).value_or(std::thread())) {}

ProgressIndicator::~ProgressIndicator() {
  {
    const absl::MutexLock lock(&mutex_);
    is_done_ = true;
  }
  if (thread_.joinable()) thread_.join();
}

void ProgressIndicator::SetMessage(const std::string& message) {
  const absl::MutexLock lock(&mutex_);
  message_ = MakePrintableText(message).text;
}

void ProgressIndicator::RunDisplayLoop() {
  const bool is_terminal = isatty(STDERR_FILENO);
  const absl::Time start_time = absl::Now();
  std::string displayed_message;
  const absl::MutexLock lock(&mutex_);
  while (!mutex_.AwaitWithTimeout(absl::Condition(&is_done_),
                                  absl::Milliseconds(is_terminal ? 250 : 2000))) {
    if (is_terminal) {
      // Line wrapping is disabled, so that the next update can overwrite a long message.
      absl::FPrintF(stderr, "\r\033[?7l[%ds] %s\033[K\033[?7h",
                    absl::ToInt64Seconds(absl::Now() - start_time), message_);
    } else if (message_ != displayed_message) {
      absl::FPrintF(stderr, "%s\n", message_);
    }
    displayed_message = message_;
  }
  if (is_terminal && !displayed_message.empty()) std::fputs("\r\033[K", stderr);
}

}  // namespace kvkeep::cli
