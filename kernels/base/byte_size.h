// Parses and formats human-readable byte sizes.
#pragma once

#include <cstdint>
#include <string>

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"

namespace kvkeep {

// Parses a size such as "8GiB", "8 gb", "1.5T", "1048576", or "80%" of `total_bytes`. GB is 10^9
// bytes; GiB, Gi and G are 2^30. Returns kInvalidArgument unless the size is from 1 to 2^62 bytes.
absl::StatusOr<int64_t> ParseSize(absl::string_view text, int64_t total_bytes);

// Formats `bytes` with a binary unit, as in "512 B", "8 GiB" or "1.25 MiB".
std::string FormatSize(int64_t bytes);

}  // namespace kvkeep
