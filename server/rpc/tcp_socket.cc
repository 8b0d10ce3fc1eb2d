#include "server/rpc/tcp_socket.h"

#include <netdb.h>
#include <netinet/tcp.h>
#include <sys/socket.h>

#include <array>
#include <memory>

namespace kvkeep {
namespace {

// `query` is getsockname or getpeername.
absl::StatusOr<HostPort> QuerySocketAddress(const Fd& socket,
                                            int (*query)(int, sockaddr*, socklen_t*)) {
  sockaddr_storage storage = {};
  auto* const address = reinterpret_cast<sockaddr*>(&storage);
  socklen_t bytes = sizeof(storage);
  std::array<char, NI_MAXHOST> host;
  std::array<char, NI_MAXSERV> port;
  HostPort result;
  if (query(socket.get(), address, &bytes) != 0 ||
      getnameinfo(address, bytes, host.data(), host.size(), port.data(), port.size(),
                  NI_NUMERICHOST | NI_NUMERICSERV) != 0 ||
      !absl::SimpleAtoi(port.data(), &result.port)) {
    return MakeErrnoError("cannot get the numeric address of a TCP socket");
  }
  result.host = host.data();
  return result;
}

}  // namespace

absl::StatusOr<Fd> BindTcpSocket(const std::string& address) {
  KVKEEP_ASSIGN_OR_RETURN(const HostPort requested, ParseHostPort(address));
  const addrinfo hints = {.ai_socktype = SOCK_STREAM};
  addrinfo* found = nullptr;
  if (const int error = getaddrinfo(requested.host.c_str(), std::to_string(requested.port).c_str(),
                                    &hints, &found)) {
    return InvalidArgument("cannot listen on %s: %s", requested.ToString(), gai_strerror(error));
  }
  const std::unique_ptr<addrinfo, decltype(&freeaddrinfo)> owner(found, freeaddrinfo);
  Fd listener(socket(found->ai_family, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0));
  // Accepted connections inherit these options. A connection whose peer is unreachable or reads no
  // data times out after a minute.
  for (const auto [level, option, value] : {std::array<int, 3>{SOL_SOCKET, SO_REUSEADDR, 1},
                                            {SOL_SOCKET, SO_KEEPALIVE, 1},
                                            {IPPROTO_TCP, TCP_NODELAY, 1},
                                            {IPPROTO_TCP, TCP_KEEPIDLE, 30},
                                            {IPPROTO_TCP, TCP_KEEPINTVL, 10},
                                            {IPPROTO_TCP, TCP_USER_TIMEOUT, 60'000}}) {
    setsockopt(listener.get(), level, option, &value, sizeof(value));
  }
  if (!listener.valid() || bind(listener.get(), found->ai_addr, found->ai_addrlen) != 0) {
    return MakeErrnoError("cannot listen on " + requested.ToString());
  }
  return listener;
}

absl::StatusOr<HostPort> GetBoundAddress(const Fd& socket) {
  return QuerySocketAddress(socket, getsockname);
}

absl::StatusOr<HostPort> GetPeerAddress(const Fd& socket) {
  return QuerySocketAddress(socket, getpeername);
}

}  // namespace kvkeep
