#include "server/base/log.h"

#include <pthread.h>
#include <unistd.h>

#include <atomic>
#include <cstdlib>

#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"
#include "server/base/log_writer.h"

namespace kvkeep {
namespace {

constexpr absl::Duration kLogFlushTimeout = absl::Seconds(1);

std::atomic<LogSink> log_sink = nullptr;

std::string FormatLogLine(LogSeverity severity, absl::string_view message) {
  static const absl::TimeZone time_zone = absl::LocalTimeZone();
  return absl::StrFormat("[%s] [kvkeepd] [%s] %s\n",
                         absl::FormatTime("%Y-%m-%d %H:%M:%E3S", absl::Now(), time_zone),
                         severity == LogSeverity::kWarning ? "warning" : "info", message);
}

std::string FormatDropNotice(int64_t line_count) {
  return FormatLogLine(
      LogSeverity::kWarning,
      absl::StrFormat("dropped %d log lines because standard error was blocked", line_count));
}

// Writers are never destroyed, because the destructor would wait for a blocked standard error.
LogWriter* CreateStderrWriter() {
  return new LogWriter({.fd = STDERR_FILENO, .format_drop_notice = FormatDropNotice});
}

LogWriter& GetStderrWriter() {
  static LogWriter* writer = [] {
    // A forked child has no writer thread, and another thread may have held the writer's mutex.
    pthread_atfork(nullptr, nullptr, [] { writer = CreateStderrWriter(); });
    return CreateStderrWriter();
  }();
  return *writer;
}

}  // namespace

void WriteLog(LogSeverity severity, absl::string_view message) {
  if (const LogSink sink = log_sink) return sink(severity, message);
  GetStderrWriter().WriteLine(FormatLogLine(severity, message));
}

void LogExitError(absl::string_view program, absl::string_view message) {
  GetStderrWriter().WriteLine(absl::StrCat(program, ": ", message, "\n"));
  FlushLog();
}

void FlushLog() { GetStderrWriter().FlushLines(kLogFlushTimeout); }

void SetLogSink(LogSink sink) { log_sink = sink; }

void DieIfFailed(absl::string_view subject, const absl::Status& status) {
  if (status.ok()) return;
  LogWarning("fatal error on %s: %s", subject, status.message());
  FlushLog();
  std::abort();
}

}  // namespace kvkeep
