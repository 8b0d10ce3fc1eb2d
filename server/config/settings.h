// The daemon's settings. Each is both a flag of kvkeepd and a key of its configuration file.
#pragma once

#include <map>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "kernels/base/tensor.h"
#include "server/auth/access_files.h"
#include "server/config/peer_options.h"

namespace kvkeep {

struct ServerOptions {
  std::vector<DeviceId> devices;
  std::string metrics_address;  // HOST:PORT, or empty to disable the metrics endpoint.
  ListenOptions listen;
  PeerOptions peers;
};

// The definition of one setting.
struct Setting {
  // The key in the configuration file. The flag's name has hyphens in place of underscores.
  const char* key;
  // The value's placeholder in --help. In the configuration file, a value of type "FILE" is
  // relative to that file's directory.
  const char* value_type;
  const char* help;
  // Parses one value into `options`.
  absl::Status (*set_value)(const std::string& text, ServerOptions& options);
  const char* default_value = nullptr;
  bool is_list = false;  // The flag may be repeated, and a value may be comma-separated.

  std::string GetFlagName() const;
  // Calls `set_value` for `text`, or for each of its comma-separated items if `is_list` is set.
  absl::Status ApplyValue(const std::string& text, ServerOptions& options) const;
};

absl::Span<const Setting> GetAllSettings();

// Maps a setting's key to its unparsed values.
using SettingValues = std::map<std::string, std::vector<std::string>>;

// Builds the options from flags, file values and defaults, in that order of precedence. A flag
// replaces all of the file's values for its key.
absl::StatusOr<ServerOptions> ResolveSettings(const SettingValues& flag_values,
                                              const SettingValues& file_values);

// The command line of a server process.
struct CommandLine {
  SettingValues flags;
  std::string config_file;  // Empty if there is no configuration file.
  std::string runtime_dir;
  std::string installed_binary;  // The binary that a restart executes.
  bool after_crash = false;      // The previous server ended with a fatal signal or error.
};

}  // namespace kvkeep
