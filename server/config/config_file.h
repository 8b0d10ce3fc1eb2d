// Parser for the daemon's YAML configuration file.
#pragma once

#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "kvkeep/v1/pool.pb.h"
#include "server/config/settings.h"

namespace kvkeep {

// A pool that the configuration file lists under "pools".
struct DeclaredPool {
  std::string name;
  v1::PoolSpec spec;  // Unlike in an RPC, `spec.config` is a file path, not the file's contents.
};

struct ConfigFile {
  // Parses `text` without accessing the file system. Errors start with `path` and the line number.
  // Relative paths in `text` are resolved against the directory of `absolute_path`.
  static absl::StatusOr<ConfigFile> ParseDocument(const std::string& text, const std::string& path,
                                                  const std::string& absolute_path);

  SettingValues settings;
  std::vector<DeclaredPool> pools;
};

}  // namespace kvkeep
