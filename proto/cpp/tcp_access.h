// The formats of TCP addresses, bearer tokens and credential files.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string>

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "kernels/base/quote.h"
#include "kernels/base/status_macros.h"

namespace kvkeep {

// An RPC carries its token in the metadata entry "authorization: Bearer TOKEN".
inline constexpr char kTokenKey[] = "authorization";
inline constexpr char kTokenPrefix[] = "Bearer ";
inline constexpr size_t kMaxTokenBytes = 1024;
inline constexpr int kMaxAccessFileBytes = 1 << 20;

// Returns whether `token` has at most kMaxTokenBytes characters, all of them visible ASCII.
bool IsValidTokenText(absl::string_view token);

// Returns whether `name` consists of 1 to `max_bytes` letters, digits, '.', '_' and '-'.
bool IsValidName(absl::string_view name, size_t max_bytes);

struct HostPort {
  // Returns "HOST:PORT", with brackets around an IPv6 address.
  std::string ToString() const;

  std::string host;  // An IPv6 address is stored without brackets.
  uint32_t port = 0;
};

// Parses "HOST:PORT" or "[IPV6]:PORT". Does not resolve the host.
absl::StatusOr<HostPort> ParseHostPort(absl::string_view address);

// Returns whether `host` is a numeric loopback address.
bool IsLoopback(const std::string& host);

// Reads a token, key, certificate or credentials file. Returns an empty string if `path` is empty,
// and kInvalidArgument for every failure. Errors name the file by `description`, because `path` may
// be a secret that was passed by mistake.
absl::StatusOr<std::string> ReadAccessFile(const char* description, const std::string& path);

}  // namespace kvkeep
