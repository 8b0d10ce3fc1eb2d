#include "proto/cpp/tcp_dialer.h"

#include <grpcpp/client_context.h>
#include <grpcpp/create_channel.h>
#include <grpcpp/security/credentials.h>
#include <grpcpp/support/channel_arguments.h>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "kernels/base/status_macros.h"
#include "proto/cpp/local_socket.h"
#include "proto/cpp/tcp_access.h"

namespace kvkeep {
namespace {

absl::StatusOr<std::string> LoadToken(const DialOptions& options) {
  if (!options.token.empty() && !options.token_file.empty()) {
    return absl::InvalidArgumentError("specify token or token_file, not both");
  }
  KVKEEP_ASSIGN_OR_RETURN(const std::string file_text,
                          ReadAccessFile("the token file", options.token_file));
  const absl::string_view token =
      absl::StripAsciiWhitespace(file_text.empty() ? options.token : file_text);
  if (IsValidTokenText(token)) return std::string(token);
  return InvalidArgument(
      "the token must have at most %d ASCII characters and no whitespace, and its file must "
      "contain nothing else",
      kMaxTokenBytes);
}

absl::StatusOr<std::string> ReadPem(const char* description, const std::string& path) {
  KVKEEP_ASSIGN_OR_RETURN(std::string text, ReadAccessFile(description, path));
  if (path.empty() || absl::StrContains(text, "-----BEGIN ")) return text;
  return InvalidArgument("%s is not PEM: it has no \"-----BEGIN\" line", description);
}

}  // namespace

absl::StatusOr<TcpDialer> TcpDialer::Create(const std::string& address,
                                            const DialOptions& options) {
  KVKEEP_ASSIGN_OR_RETURN(const HostPort host_port, ParseHostPort(address));
  TcpDialer dialer;
  dialer.address_ = host_port.ToString();
  KVKEEP_ASSIGN_OR_RETURN(const std::string token, LoadToken(options));
  if (!token.empty()) dialer.authorization_ = kTokenPrefix + token;
  if (options.cert.empty() != options.key.empty()) {
    return absl::InvalidArgumentError("cert and key must be specified together");
  }
  grpc::SslCredentialsOptions pem;
  KVKEEP_ASSIGN_OR_RETURN(pem.pem_root_certs, ReadPem("the CA file", options.ca));
  KVKEEP_ASSIGN_OR_RETURN(pem.pem_cert_chain, ReadPem("the client certificate", options.cert));
  KVKEEP_ASSIGN_OR_RETURN(pem.pem_private_key, ReadPem("the client key", options.key));
  // gRPC would resolve "localhost" through DNS, which could return any address.
  const bool localhost = host_port.host == "localhost";
  dialer.tls_ =
      !options.ca.empty() || !options.cert.empty() || !(localhost || IsLoopback(host_port.host));
  dialer.credentials_ =
      dialer.tls_ ? grpc::SslCredentials(pem) : grpc::InsecureChannelCredentials();
  dialer.target_ = localhost && !dialer.tls_ ? absl::StrFormat("ipv4:127.0.0.1:%d", host_port.port)
                                             : "dns:///" + dialer.address_;
  return dialer;
}

void TcpDialer::AddAuthorization(grpc::ClientContext& context) const {
  if (!authorization_.empty()) context.AddMetadata(kTokenKey, authorization_);
}

std::shared_ptr<grpc::Channel> TcpDialer::DialChannel() const {
  grpc::ChannelArguments arguments;
  for (const auto& [name, value] :
       {std::pair{GRPC_ARG_MAX_RECEIVE_MESSAGE_LENGTH, kMaxMessageBytes},
        // A shared subchannel would keep the reconnect backoff of an earlier channel.
        {GRPC_ARG_USE_LOCAL_SUBCHANNEL_POOL, 1},
        {GRPC_ARG_INITIAL_RECONNECT_BACKOFF_MS, 100},
        {GRPC_ARG_MAX_RECONNECT_BACKOFF_MS, 250},
        // Keepalive pings detect a host that fails without closing its sockets.
        {GRPC_ARG_KEEPALIVE_TIME_MS, 10'000},
        {GRPC_ARG_HTTP2_MAX_PINGS_WITHOUT_DATA, 0},
        // An HTTP proxy would receive the plaintext token of a loopback connection.
        {GRPC_ARG_ENABLE_HTTP_PROXY, 0},
        {GRPC_ARG_SERVICE_CONFIG_DISABLE_RESOLUTION, 1}}) {
    arguments.SetInt(name, value);
  }
  return grpc::CreateCustomChannel(target_, credentials_, arguments);
}

}  // namespace kvkeep
