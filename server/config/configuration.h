// Selects the configuration that a server runs with. The file is read when the daemon starts and at
// each requested restart. The keeper stores the last text with which a server started successfully.
// That text is used after a crash, if the file does not load, or if a server fails to start with
// the file, so an edit never blocks a recovery.
#pragma once

#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "server/config/config_file.h"
#include "server/keeper/store.h"

namespace kvkeep {

class Configuration {
 public:
  // Reads the configuration file, if `command_line` specifies one. Flags override the file's
  // values.
  static absl::StatusOr<Configuration> LoadFile(const CommandLine& command_line);
  // Returns either `loaded`, which is the result of LoadFile, or the last-known-good configuration
  // from `entries`, and records the choice in `store`. `crashed` means that the previous server
  // exited unexpectedly.
  static absl::StatusOr<Configuration> SelectConfiguration(
      const CommandLine& command_line, const absl::StatusOr<Configuration>& loaded, bool crashed,
      StoreEntries& entries, Store& store);

  const ServerOptions& options() const { return options_; }
  const std::vector<DeclaredPool>& declared_pools() const { return file_.pools; }
  bool has_file() const { return !path_.empty(); }
  // Returns whether an earlier server started successfully with any version of the configuration
  // file.
  bool has_last_good_config() const { return has_last_good_config_; }
  // Returns whether the configuration in use differs from the last-known-good text, to which the
  // next server reverts if this server fails to start.
  bool has_fallback() const { return has_fallback_; }

  // The errors that the server tolerated at startup, for `kvkeep status`.
  const std::vector<std::string>& problems() const { return problems_; }
  // Logs `problem` and appends it to problems().
  void AddProblem(const std::string& problem);

  // Stores the text as the last-known-good configuration; a failure is appended to problems(). Call
  // it once the configuration has been applied. REQUIRES: has_file().
  void SaveLastKnownGoodConfig(Store& store);

 private:
  static absl::StatusOr<Configuration> ParseText(const CommandLine& command_line, std::string text,
                                                 const std::string& absolute_path);

  std::string path_;
  std::string absolute_path_;
  std::string text_;
  ConfigFile file_;
  ServerOptions options_;
  bool has_last_good_config_ = false;
  bool has_fallback_ = false;
  std::vector<std::string> problems_;
};

}  // namespace kvkeep
