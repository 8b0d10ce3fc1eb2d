#include "proto/cpp/tcp_access.h"

#include <arpa/inet.h>

#include <algorithm>

#include "absl/strings/ascii.h"
#include "absl/strings/numbers.h"
#include "absl/strings/strip.h"
#include "kernels/base/file_reader.h"

namespace kvkeep {
namespace {

bool IsNameCharacter(char c) { return absl::ascii_isalnum(c) || c == '.' || c == '_' || c == '-'; }

}  // namespace

bool IsValidTokenText(absl::string_view token) {
  return token.size() <= kMaxTokenBytes && std::ranges::all_of(token, absl::ascii_isgraph);
}

bool IsValidName(absl::string_view name, size_t max_bytes) {
  return !name.empty() && name.size() <= max_bytes && std::ranges::all_of(name, IsNameCharacter);
}

std::string HostPort::ToString() const {
  return absl::StrFormat("%s:%d", host.contains(':') ? "[" + host + "]" : host, port);
}

absl::StatusOr<HostPort> ParseHostPort(absl::string_view address) {
  const size_t colon_index = address.rfind(':');
  absl::string_view host = address.substr(0, colon_index);
  const bool is_bracketed = absl::ConsumePrefix(&host, "[");
  const auto is_host_character = [&](char c) {
    return IsNameCharacter(c) || (is_bracketed && (c == ':' || c == '%'));
  };
  uint32_t port = 0;
  if (colon_index == absl::string_view::npos ||
      (is_bracketed && !absl::ConsumeSuffix(&host, "]")) || host.empty() ||
      !std::ranges::all_of(host, is_host_character) ||
      !absl::SimpleAtoi(address.substr(colon_index + 1), &port) || port > UINT16_MAX) {
    return InvalidArgument("the address %s is not HOST:PORT, as in 127.0.0.1:9478 or [::1]:9478",
                           Quote(address));
  }
  return HostPort{std::string(host), port};
}

bool IsLoopback(const std::string& host) {
  in_addr ipv4 = {};
  in6_addr ipv6 = {};
  if (inet_pton(AF_INET, host.c_str(), &ipv4) == 1) return ntohl(ipv4.s_addr) >> 24 == 127;
  return inet_pton(AF_INET6, host.c_str(), &ipv6) == 1 &&
         (IN6_IS_ADDR_LOOPBACK(&ipv6) || (IN6_IS_ADDR_V4MAPPED(&ipv6) && ipv6.s6_addr[12] == 127));
}

absl::StatusOr<std::string> ReadAccessFile(const char* description, const std::string& path) {
  if (path.empty()) return std::string();
  absl::StatusOr<std::string> text =
      ReadTextFile(path, kMaxAccessFileBytes, "credential file", description);
  if (!text.ok()) return absl::InvalidArgumentError(text.status().message());
  if (text->empty()) return InvalidArgument("%s is empty", description);
  return text;
}

}  // namespace kvkeep
