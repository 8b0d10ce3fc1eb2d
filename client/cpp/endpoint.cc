#include "client/cpp/endpoint.h"

#include <fcntl.h>
#include <grpcpp/create_channel_posix.h>
#include <grpcpp/support/channel_arguments.h>
#include <poll.h>
#include <sys/socket.h>
#include <unistd.h>

#include <cstdlib>

#include "kernels/base/quote.h"
#include "kernels/base/status_macros.h"
#include "proto/cpp/local_socket.h"

namespace kvkeep::client {
namespace {

void SetDefaultFromEnvironment(const char* variable, std::string& option) {
  const char* const value = std::getenv(variable);
  if (option.empty() && value != nullptr) option = value;
}

}  // namespace

bool PollSocket(const Fd& socket, int16_t events, absl::Duration timeout) {
  pollfd poll_entry = {socket.get(), events};
  const timespec poll_timeout = absl::ToTimespec(timeout);
  return ppoll(&poll_entry, 1, &poll_timeout, nullptr) > 0;
}

absl::Status WaitForSocket(const Fd& socket, int16_t events, Deadline& deadline) {
  return deadline.WaitUntil(
      [&](absl::Duration timeout) { return PollSocket(socket, events, timeout); });
}

bool HasHungUp(const Fd& socket) { return PollSocket(socket, 0, absl::ZeroDuration()); }

absl::StatusOr<Endpoint> Endpoint::Create(const ConnectOptions& options) {
  if (!options.runtime_dir.empty() && !options.address.empty()) {
    return InvalidArgument(
        "specify runtime_dir or address, not both (got runtime_dir=%s, address=%s)",
        Quote(options.runtime_dir), Quote(options.address));
  }
  Endpoint endpoint;
  ConnectOptions tcp_options = options;
  if (options.runtime_dir.empty()) SetDefaultFromEnvironment("KVKEEP_ADDRESS", tcp_options.address);
  if (!tcp_options.address.empty()) {
    KVKEEP_RETURN_IF_ERROR(endpoint.InitializeTcpDialer(std::move(tcp_options)));
    return endpoint;
  }
  // The Unix socket would grant full access to a caller who expects a credential's restrictions.
  if (!(options.token + options.token_file + options.cert + options.key + options.ca).empty()) {
    return absl::InvalidArgumentError(
        "token, token_file, cert, key and ca are for TCP; specify an address too");
  }
  endpoint.runtime_dir_ =
      options.runtime_dir.empty() ? GetDefaultRuntimeDir() : options.runtime_dir;
  endpoint.is_runtime_dir_explicit_ =
      !options.runtime_dir.empty() || std::getenv("KVKEEP_RUNTIME_DIR") != nullptr;
  return endpoint;
}

absl::Status Endpoint::InitializeTcpDialer(ConnectOptions options) {
  if ((options.token + options.token_file + options.cert).empty()) {
    SetDefaultFromEnvironment("KVKEEP_TOKEN", options.token);
    SetDefaultFromEnvironment("KVKEEP_TOKEN_FILE", options.token_file);
    SetDefaultFromEnvironment("KVKEEP_CERT", options.cert);
    SetDefaultFromEnvironment("KVKEEP_KEY", options.key);
  }
  SetDefaultFromEnvironment("KVKEEP_CA", options.ca);
  KVKEEP_ASSIGN_OR_RETURN(
      tcp_dialer_, TcpDialer::Create(options.address, {options.token, options.token_file,
                                                       options.cert, options.key, options.ca}));
  return absl::OkStatus();
}

void Endpoint::AddAuthorization(grpc::ClientContext& context) const {
  if (tcp_dialer_) tcp_dialer_->AddAuthorization(context);
}

absl::Status Endpoint::MakeUnavailableError(const std::string& description) const {
  return Unavailable("the kvkeep daemon %s %s",
                     remote() ? "at " + tcp_dialer_->address() : "in " + EscapePath(runtime_dir_),
                     description);
}

absl::Status Endpoint::MakeRejectedError() const {
  return MakeUnavailableError(
      "closes new connections: it is at its limit of connections, file descriptors or threads; "
      "see its log");
}

std::shared_ptr<ServerLink> Endpoint::DialTcp() const {
  return std::make_shared<ServerLink>(tcp_dialer_->DialChannel());
}

absl::StatusOr<Fd> Endpoint::DialUnixSocket(const char* name, int type) const {
  KVKEEP_ASSIGN_OR_RETURN(Fd fd, DialSocket(runtime_dir_, name, type));
  // Another user could have created the default runtime directory first.
  const ucred peer = GetPeerCredentials(fd);
  if (!is_runtime_dir_explicit_ && peer.uid != geteuid()) {
    return PermissionDenied("the daemon in %s belongs to user %d; set KVKEEP_RUNTIME_DIR to use it",
                            runtime_dir_, peer.uid);
  }
  return fd;
}

absl::StatusOr<Fd> Endpoint::DialLocalSocket() const {
  return DialUnixSocket(kLocalSocket, SOCK_SEQPACKET);
}

absl::StatusOr<std::shared_ptr<ServerLink>> Endpoint::DialGrpc(Deadline* deadline) const {
  Fd socket;
  for (int attempt = 1;; ++attempt) {
    KVKEEP_ASSIGN_OR_RETURN(socket, DialUnixSocket(kGrpcSocket, SOCK_STREAM));
    if (deadline == nullptr) break;
    // A server sends its HTTP/2 settings as soon as it accepts a connection.
    KVKEEP_RETURN_IF_ERROR(WaitForSocket(socket, POLLIN, *deadline));
    if (!HasHungUp(socket)) break;
    if (attempt == kMaxAttempts) return MakeRejectedError();
  }
  fcntl(socket.get(), F_SETFL, O_NONBLOCK);
  Fd grpc_socket = socket.Duplicate();
  if (!grpc_socket.valid()) return MakeErrnoError("connecting to the daemon");
  grpc::ChannelArguments arguments;
  arguments.SetMaxReceiveMessageSize(kMaxMessageBytes);
  return std::make_shared<ServerLink>(
      grpc::CreateCustomInsecureChannelFromFd("kvkeep", grpc_socket.Release(), arguments),
      std::move(socket));
}

}  // namespace kvkeep::client
