#include "server/config/configuration.h"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <filesystem>

#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "kernels/base/call_with_timeout.h"
#include "kernels/base/file_reader.h"
#include "kernels/base/quote.h"
#include "proto/cpp/conversions.h"
#include "server/base/log.h"

namespace kvkeep {
namespace {

constexpr int64_t kMaxConfigFileBytes = 1 << 20;
// The keeper entry that stores the configuration file's path and a memfd with the last-known-good
// text.
constexpr char kLastGoodConfigEntry[] = "config/kept";
// The keeper entry that names the configuration source of a starting server. If the entry exists at
// startup, the previous server failed to start.
constexpr char kStartupAttemptEntry[] = "config/trying";
// The keeper entry that stores the configuration file's absolute path, which is needed to resolve
// relative paths in the file after the working directory has been removed.
constexpr char kAbsolutePathEntry[] = "config/path";
constexpr char kFileSource[] = "file";
constexpr char kLastGoodSource[] = "kept";

absl::StatusOr<std::string> ReadConfigText(const std::string& path) {
  return ReadTextFile(path, kMaxConfigFileBytes, "configuration file");
}

std::string GetAbsolutePath(const std::string& path) {
  std::error_code ignored;
  return std::filesystem::absolute(path, ignored);
}

}  // namespace

absl::StatusOr<Configuration> Configuration::ParseText(const CommandLine& command_line,
                                                       std::string text,
                                                       const std::string& absolute_path) {
  Configuration config;
  config.path_ = command_line.config_file;
  config.absolute_path_ = absolute_path;
  config.text_ = std::move(text);
  KVKEEP_ASSIGN_OR_RETURN(config.file_,
                          ConfigFile::ParseDocument(config.text_, config.path_, absolute_path));
  KVKEEP_ASSIGN_OR_RETURN(config.options_,
                          ResolveSettings(command_line.flags, config.file_.settings));
  return config;
}

absl::StatusOr<Configuration> Configuration::LoadFile(const CommandLine& command_line) {
  const std::string& path = command_line.config_file;
  if (path.empty()) return ParseText(command_line, "", "");
  const auto read_file = [path]() -> absl::StatusOr<std::string> {
    if (std::error_code ignored; std::filesystem::is_other(path, ignored)) {
      return InvalidArgument(
          "--config %s is a pipe or a device; it must be a regular file, because a restart reads "
          "it again",
          EscapeText(path));
    }
    return ReadConfigText(path);
  };
  KVKEEP_ASSIGN_OR_RETURN(std::string text, CallWithTimeout("reading " + EscapeText(path),
                                                            kFileReadTimeout, read_file));
  return ParseText(command_line, std::move(text), GetAbsolutePath(path));
}

absl::StatusOr<Configuration> Configuration::SelectConfiguration(
    const CommandLine& command_line, const absl::StatusOr<Configuration>& loaded, bool crashed,
    StoreEntries& entries, Store& store) {
  const StoreEntry& entry = entries[kLastGoodConfigEntry];
  if (entry.fds.empty()) return loaded;
  if (entry.value != command_line.config_file) {
    store.RemoveEntry("config");
    return loaded;
  }
  const auto text = ReadConfigText(absl::StrCat("/proc/self/fd/", entry.fds[0].get()));
  const std::string absolute_path = entries.contains(kAbsolutePathEntry)
                                        ? entries[kAbsolutePathEntry].value
                                        : GetAbsolutePath(command_line.config_file);
  absl::StatusOr<Configuration> last_good =
      text.ok() ? ParseText(command_line, *text, absolute_path) : text.status();
  // After each failed start, the source alternates between the file and the last-known-good text,
  // so that a corrected file is eventually loaded.
  const std::string& failed_source = entries[kStartupAttemptEntry].value;
  const bool use_last_good =
      last_good.ok() &&
      (!loaded.ok() || (failed_source.empty() ? crashed : failed_source == kFileSource));
  KVKEEP_RETURN_IF_ERROR(
      store.PutEntry(kStartupAttemptEntry, use_last_good ? kLastGoodSource : kFileSource, {}));
  KVKEEP_ASSIGN_OR_RETURN(Configuration config, use_last_good ? last_good : loaded);
  config.has_last_good_config_ = true;
  config.has_fallback_ = !use_last_good && last_good.ok() && last_good->text_ != config.text_;
  if (!loaded.ok() || loaded->text_ != config.text_) {
    std::string reason = failed_source.empty()
                             ? "the file has changed since the last restart"
                             : "a server failed to start with the file (see the log)";
    if (!loaded.ok()) reason = std::string(loaded.status().message());
    config.AddProblem(reason + "; using the last-known-good configuration");
  }
  return config;
}

void Configuration::AddProblem(const std::string& problem) {
  LogWarning("%s", problem);
  // A proto string must be valid UTF-8, so text that is not ASCII is escaped.
  const bool is_ascii = std::ranges::all_of(problem, absl::ascii_isascii);
  problems_.push_back(
      TruncateStatusMessage(absl::UnknownError(is_ascii ? problem : EscapeText(problem))));
}

void Configuration::SaveLastKnownGoodConfig(Store& store) {
  const Fd memfd(memfd_create("kvkeep-config", MFD_CLOEXEC));
  if (!memfd.valid() || write(memfd.get(), text_.data(), text_.size()) != std::ssize(text_)) {
    AddProblem(
        std::string(MakeErrnoError("cannot store the configuration file in the keeper").message()));
  } else if (const absl::Status status = store.PutEntry(kLastGoodConfigEntry, path_, {memfd.get()});
             !status.ok()) {
    AddProblem(
        absl::StrCat("cannot store the configuration file in the keeper: ", status.message()));
  }
  store.PutEntry(kAbsolutePathEntry, absolute_path_, {}).IgnoreError();
  store.RemoveEntry(kStartupAttemptEntry);
}

}  // namespace kvkeep
