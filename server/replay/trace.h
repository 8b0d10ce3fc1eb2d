// Parses request traces in Mooncake's format, which has one JSON object per line.
#pragma once

#include <cstdint>
#include <functional>
#include <string>
#include <vector>

#include "absl/status/status.h"

namespace kvkeep {

inline constexpr int32_t kTraceBlockTokens = 512;
inline constexpr int32_t kMaxTraceRequestTokens = 1 << 26;

struct TraceRequest {
  int32_t tokens = 0;
  // One hash id for each block of kTraceBlockTokens input tokens, including a partial last block.
  std::vector<uint64_t> blocks;
};

// Calls `visit` for each request in order, keeping one request in memory at a time. Stops at the
// first error, and adds the file name and line number to its message. LineReader::Open describes
// the values of `path`.
absl::Status ReadTrace(const std::string& path,
                       const std::function<absl::Status(const TraceRequest&)>& visit);

}  // namespace kvkeep
