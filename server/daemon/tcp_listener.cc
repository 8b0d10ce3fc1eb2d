#include "server/daemon/tcp_listener.h"

#include <sys/mman.h>
#include <sys/socket.h>

#include "kernels/base/call_with_timeout.h"
#include "server/base/log.h"
#include "server/rpc/tcp_socket.h"

namespace kvkeep {
namespace {

constexpr char kTcpListenerEntry[] = "tcp";

// A socket from a replaced container listens in a network namespace that is no longer reachable.
bool IsInThisNetworkNamespace(const Fd& listener) {
  const auto get_cookie = [](const Fd& socket) {
    uint64_t cookie = 0;  // SO_NETNS_COOKIE fails before Linux 5.14.
    socklen_t bytes = sizeof(cookie);
    getsockopt(socket.get(), SOL_SOCKET, SO_NETNS_COOKIE, &cookie, &bytes);
    return cookie;
  };
  const Fd probe_socket(socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0));
  return !probe_socket.valid() || get_cookie(listener) == get_cookie(probe_socket);
}

bool HasSamePort(const Fd& listener, const std::string& address) {
  const absl::StatusOr<HostPort> bound = GetBoundAddress(listener);
  const absl::StatusOr<HostPort> requested = ParseHostPort(address);
  return bound.ok() && requested.ok() && bound->port == requested->port;
}

absl::StatusOr<AccessFiles> ReadStoredAccessFiles(const Fd& memfd) {
  v1::StoredAccessFiles contents;
  if (lseek(memfd.get(), 0, SEEK_SET) != 0 || !contents.ParseFromFileDescriptor(memfd.get())) {
    return absl::DataLossError(
        "the keeper's copy of the TCP listener's credentials and certificates is corrupt");
  }
  KVKEEP_ASSIGN_OR_RETURN(CredentialSet credentials,
                          CredentialSet::ParseText(contents.credentials()));
  return AccessFiles{std::move(contents), std::move(credentials)};
}

}  // namespace

absl::StatusOr<std::optional<TcpListener>> TcpListener::Open(const ListenOptions& options,
                                                             StoreEntries& entries, Store& store) {
  v1::StoredListener previous;
  absl::StatusOr<std::vector<Fd>> entry_fds = TakeEntry(entries, kTcpListenerEntry, previous);
  std::vector<Fd> previous_fds = entry_fds.ok() ? *std::move(entry_fds) : std::vector<Fd>();
  v1::StoredListener stored;
  stored.set_address(options.address);
  for (const std::string& path :
       {options.credentials, options.tls_cert, options.tls_key, options.client_ca}) {
    stored.add_paths(path);
  }
  if (!previous_fds.empty() && (previous_fds.size() != 2 || options.address.empty())) {
    previous_fds.clear();
    store.RemoveEntry(kTcpListenerEntry);
  }
  if (options.address.empty()) return std::nullopt;

  absl::StatusOr<AccessFiles> files =
      CallWithTimeout("reading the listener's credentials and certificates", kFileReadTimeout,
                      [options] { return AccessFiles::LoadFiles(options); });
  if (!files.ok() && !previous_fds.empty() &&
      previous.SerializeAsString() == stored.SerializeAsString()) {
    LogWarning("%s; using the last version of the files that loaded", files.status().message());
    files = ReadStoredAccessFiles(previous_fds[1]);
  }
  KVKEEP_RETURN_IF_ERROR(files.status());
  const bool is_reusable = !previous_fds.empty() && previous.address() == options.address &&
                           IsInThisNetworkNamespace(previous_fds[0]);
  absl::StatusOr<Fd> bound_socket =
      is_reusable ? std::move(previous_fds[0]) : BindTcpSocket(options.address);
  // The previous socket is closed only if it may have caused the failure, because another process
  // could bind its port before a rollback.
  if (!bound_socket.ok() && !previous_fds.empty() &&
      HasSamePort(previous_fds[0], options.address)) {
    previous_fds.clear();
    store.RemoveEntry(kTcpListenerEntry);
    bound_socket = BindTcpSocket(options.address);
  }
  KVKEEP_ASSIGN_OR_RETURN(Fd socket, std::move(bound_socket));
  KVKEEP_ASSIGN_OR_RETURN(const HostPort bound, GetBoundAddress(socket));
  if (!IsLoopback(bound.host) && !files->has_tls()) {
    return InvalidArgument(
        "%s is not a loopback address, so --listen requires --tls-cert and --tls-key", bound.host);
  }
  const Fd memfd(memfd_create("kvkeep-access", MFD_CLOEXEC));
  if (listen(socket.get(), SOMAXCONN) != 0 || !memfd.valid() ||
      !files->contents.SerializeToFileDescriptor(memfd.get())) {
    return MakeErrnoError("cannot listen on " + bound.ToString());
  }
  KVKEEP_RETURN_IF_ERROR(
      store.PutEntry(kTcpListenerEntry, stored.SerializeAsString(), {socket.get(), memfd.get()}));
  return TcpListener{std::move(socket), bound.ToString(), *std::move(files)};
}

}  // namespace kvkeep
