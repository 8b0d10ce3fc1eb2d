// The entry point of kvkeepd. One binary is both the supervisor (with the keeper) and the server,
// which the supervisor starts with a hidden flag.
#include <google/protobuf/stubs/logging.h>
#include <grpc/support/log.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/stat.h>

#include <CLI/CLI.hpp>
#include <csignal>
#include <filesystem>
#include <optional>

#include "absl/strings/str_cat.h"
#include "absl/synchronization/mutex.h"
#include "kernels/base/exit_code.h"
#include "kernels/base/status_macros.h"
#include "proto/cpp/local_socket.h"
#include "server/base/log.h"
#include "server/daemon/config_check.h"
#include "server/daemon/server.h"
#include "server/keeper/server_process.h"
#include "server/keeper/state_format.h"
#include "server/keeper/supervisor.h"

namespace kvkeep {
namespace {

struct DaemonFlags {
  CommandLine command_line;
  std::string role = "all";
  bool check_only = false;
  bool flush_only = false;
  // The argument of --reads-format. If it is set, the process only reports through its exit code
  // whether it supports that state format.
  std::optional<int> queried_state_format;
};

void AddSettingFlags(CLI::App& app, SettingValues& values) {
  for (const Setting& setting : GetAllSettings()) {
    const auto store_values = [&](const CLI::results_t& texts) {
      values[setting.key] = texts;
      return true;
    };
    CLI::Option* const option = app.add_option(setting.GetFlagName(), store_values, setting.help);
    option->type_name(setting.value_type)->expected(1, setting.is_list ? -1 : 1);
    option->allow_extra_args(setting.is_list);
    if (setting.default_value != nullptr) option->default_str(setting.default_value);
  }
}

void AddDaemonFlags(CLI::App& app, DaemonFlags& flags) {
  app.set_version_flag("--version", KVKEEP_VERSION);
  app.add_option("--config", flags.command_line.config_file,
                 "A YAML file with pools and settings; flags override it")
      ->type_name("FILE");
  app.add_flag("--check", flags.check_only, "Only check the flags and files, and exit");
  AddSettingFlags(app, flags.command_line.flags);
  app.add_option(
         "--role", flags.role,
         "Run only the keeper or the server, so that the server's container can be replaced")
      ->check(CLI::IsMember({"all", "keeper", "server"}))
      ->capture_default_str();
  // The following flags are passed between kvkeepd processes that may be of different releases, so
  // they must never change. The empty group hides them from --help.
  app.add_option(kSupervisedFlag, flags.command_line.installed_binary)->group("");
  app.add_flag(kAfterCrashFlag, flags.command_line.after_crash)->group("");
  app.add_flag(kFlushOnlyFlag, flags.flush_only)->group("");
  app.add_option(kReadsFormatFlag, flags.queried_state_format)->group("");
  app.footer("The sockets are in $KVKEEP_RUNTIME_DIR, or else /tmp/kvkeep-UID.");
}

// gRPC and protobuf log on the threads that serve calls, so they must not write to standard error
// directly.
void RedirectLibraryLogs() {
  gpr_set_log_function([](gpr_log_func_args* entry) {
    WriteLog(entry->severity == GPR_LOG_SEVERITY_ERROR ? LogSeverity::kWarning : LogSeverity::kInfo,
             absl::StrCat("gRPC: ", entry->message));
  });
  google::protobuf::SetLogHandler(
      [](google::protobuf::LogLevel /*level*/, const char* /*file*/, int /*line*/,
         const std::string& message) { LogWarning("protobuf: %s", message); });
}

// Makes abseil abort at a lock order inversion if KVKEEP_DETECT_DEADLOCKS=1. The check is otherwise
// disabled, because it slows every lock.
void ConfigureDeadlockDetection() {
  const bool is_enabled = absl::NullSafeStringView(std::getenv("KVKEEP_DETECT_DEADLOCKS")) == "1";
  absl::SetMutexDeadlockDetectionMode(is_enabled ? absl::OnDeadlockCycle::kAbort
                                                 : absl::OnDeadlockCycle::kIgnore);
}

// Raises the soft limit on open files to the hard limit, because each client uses several.
void RaiseDescriptorLimit() {
  if (rlimit limit = {}; getrlimit(RLIMIT_NOFILE, &limit) == 0) {
    limit.rlim_cur = limit.rlim_max;
    setrlimit(RLIMIT_NOFILE, &limit);
  }
}

// Runs the server or the supervisor, and returns the supervisor's exit code.
absl::StatusOr<int> RunDaemon(DaemonFlags flags, std::vector<std::string> arguments) {
  CommandLine& command_line = flags.command_line;
  if (command_line.config_file.empty()) {
    KVKEEP_RETURN_IF_ERROR(ResolveSettings(command_line.flags, {}).status());
  }
  command_line.runtime_dir = GetDefaultRuntimeDir();
  ConfigureDeadlockDetection();
  RedirectLibraryLogs();
  RaiseDescriptorLimit();
  std::signal(SIGPIPE, SIG_IGN);
  umask(077);
  if (!command_line.installed_binary.empty()) {
    // The server is executed through /proc/self/fd/N, so its default process name is N.
    prctl(PR_SET_NAME, "kvkeepd-server");
    RunServer(command_line, flags.flush_only);
  }
  return RunSupervisor({.runtime_dir = command_line.runtime_dir,
                        .runs_keeper = flags.role != "server",
                        .starts_servers = flags.role != "keeper",
                        .arguments = std::move(arguments)});
}

int RunMain(int argc, char** argv) {
  const std::string program = std::filesystem::path(argv[0]).filename();
  CLI::App app(
      "Keeps LLM engines' KV caches on the GPU. SIGINT and SIGTERM write the disk backlog, stop "
      "the daemon and free all pools. SIGHUP restarts the server with the installed binary and "
      "keeps all state.",
      program);
  DaemonFlags flags;
  AddDaemonFlags(app, flags);
  try {
    app.parse(argc, argv);
  } catch (const CLI::ParseError& error) {
    return app.exit(error) == 0 ? 0 : kUsageExitCode;
  }
  if (flags.queried_state_format) {
    return SupportsStateFormat(*flags.queried_state_format) ? kReadsFormatExit : 1;
  }
  absl::StatusOr<int> exit_code = 0;
  if (!flags.check_only) {
    exit_code = RunDaemon(std::move(flags), {argv, argv + argc});
  } else if (const absl::Status status = CheckConfiguration(flags.command_line); !status.ok()) {
    exit_code = status;
  }
  if (!exit_code.ok()) LogExitError(program, exit_code.status().message());
  FlushLog();
  return exit_code.value_or(kCannotStart);
}

}  // namespace
}  // namespace kvkeep

int main(int argc, char** argv) { return kvkeep::RunMain(argc, argv); }
