// Opens gRPC channels to a daemon's TCP listener, for remote clients and peers.
#pragma once

#include <memory>
#include <string>

#include "absl/status/statusor.h"

namespace grpc {
class Channel;
class ChannelCredentials;
class ClientContext;
}  // namespace grpc

namespace kvkeep {

// All fields except `token` are file paths. Any field may be empty.
struct DialOptions {
  std::string token;
  std::string token_file;
  std::string cert;
  std::string key;
  std::string ca;
};

class TcpDialer {
 public:
  // Reads the files that `options` names, and does not connect. TLS is used unless the host is a
  // loopback address and neither `ca` nor `cert` is set.
  static absl::StatusOr<TcpDialer> Create(const std::string& address, const DialOptions& options);

  const std::string& address() const { return address_; }
  bool tls() const { return tls_; }
  // Adds the bearer token, if there is one, to the metadata of `context`.
  void AddAuthorization(grpc::ClientContext& context) const;
  // Returns a channel that connects on its first RPC, without the backoff of earlier channels.
  std::shared_ptr<grpc::Channel> DialChannel() const;

 private:
  std::string address_;
  std::string target_;  // The address in gRPC's target syntax.
  std::string authorization_;
  bool tls_ = false;
  std::shared_ptr<grpc::ChannelCredentials> credentials_;
};

}  // namespace kvkeep
