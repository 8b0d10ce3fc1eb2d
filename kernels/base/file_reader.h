// Reads files that users supply, with a limit on their size.
#pragma once

#include <cstdint>
#include <string>

#include "absl/status/statusor.h"

namespace kvkeep {

inline constexpr int64_t kMaxConfigBytes = 16 << 20;

// Returns the UTF-8 text at `path`, without a byte-order mark and with "\n" line endings. Returns
// kInvalidArgument if the file contains a NUL byte or is larger than `max_bytes`. Error messages
// call the file a `file_kind`, and name it by `display_name` or, if that is null, by its path.
absl::StatusOr<std::string> ReadTextFile(const std::string& path, int64_t max_bytes,
                                         const char* file_kind, const char* display_name = nullptr);

// Returns the contents of a model's config.json, for PoolSpec.config. `path` names the file or the
// model directory that contains it.
absl::StatusOr<std::string> ReadModelConfig(const std::string& path);

}  // namespace kvkeep
