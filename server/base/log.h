// The daemon's log, on standard error. Logging does not block on a full pipe or a stalled file: the
// lines are queued, and dropped if the queue is full (see LogWriter). Callers must escape any text
// that comes from a client. Thread-safe, but not async-signal-safe.
#pragma once

#include <cstdint>
#include <string>

#include "absl/status/status.h"
#include "absl/strings/str_format.h"
#include "absl/strings/string_view.h"

namespace kvkeep {

enum class LogSeverity : uint8_t { kInfo, kWarning };

// Logs `message` on one line, after the local time and `severity`.
void WriteLog(LogSeverity severity, absl::string_view message);

template <typename... Args>
void LogInfo(const absl::FormatSpec<Args...>& format, const Args&... args) {
  WriteLog(LogSeverity::kInfo, absl::StrFormat(format, args...));
}

template <typename... Args>
void LogWarning(const absl::FormatSpec<Args...>& format, const Args&... args) {
  WriteLog(LogSeverity::kWarning, absl::StrFormat(format, args...));
}

// Logs "`program`: `message`" without a timestamp, and calls FlushLog. Use it for the error with
// which the process exits.
void LogExitError(absl::string_view program, absl::string_view message);

// Waits up to one second for the queued lines to be written. Call it before the process exits or
// kills itself.
void FlushLog();

using LogSink = void (*)(LogSeverity severity, absl::string_view message);
// Redirects all later WriteLog messages from standard error to `sink`. Only tests call SetLogSink.
void SetLogSink(LogSink sink);

// If `status` is an error, logs it with `subject` and aborts. Use it for an error that only a new
// server process can recover from, such as a sticky CUDA error.
void DieIfFailed(absl::string_view subject, const absl::Status& status);

}  // namespace kvkeep
