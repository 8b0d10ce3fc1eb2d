// Authenticates each gRPC call, and limits the number of concurrent calls. Thread-safe.
#pragma once

#include <grpcpp/support/server_interceptor.h>

#include <functional>
#include <memory>
#include <string>

#include "absl/container/flat_hash_map.h"
#include "absl/synchronization/mutex.h"
#include "server/auth/credentials.h"
#include "server/rpc/anonymous_call_limiter.h"

namespace kvkeep {

class AdmissionController {
 public:
  // The limits on concurrent calls, each of which may occupy a thread. A stream is one call.
  static constexpr int kMaxLocalCalls = 8192;
  static constexpr int kMaxCredentialCalls = 512;

  struct PermitReleaser {
    void operator()(const Credential* caller) const;
    AdmissionController* controller;
  };
  // A pointer to the caller's credential. The call counts towards its limit until the CallPermit is
  // destroyed.
  using CallPermit = std::unique_ptr<const Credential, PermitReleaser>;

  explicit AdmissionController(CredentialSet credentials = {})
      : credentials_(std::move(credentials)) {}

  const CredentialSet& credentials() const { return credentials_; }
  // `observer` receives gRPC's peer address for each TCP call that has a valid credential. It must
  // be set before the server starts, must be thread-safe and must not block.
  void SetAuthenticationObserver(std::function<void(const std::string& peer)> observer) {
    authentication_observer_ = std::move(observer);
  }

  // Returns kUnauthenticated for a missing or unknown credential, and kResourceExhausted if the
  // credential is at its limit of concurrent calls.
  absl::StatusOr<CallPermit> AdmitCall(const grpc::ServerContextBase& context)
      ABSL_LOCKS_EXCLUDED(mutex_);

  // Returns the factory of interceptors for the health and reflection services, which need no
  // credential. The interceptors count those calls and cancel the ones that exceed the limits.
  std::unique_ptr<grpc::experimental::ServerInterceptorFactoryInterface> CreateInterceptorFactory();

 private:
  class AnonymousCallInterceptor;

  absl::StatusOr<const Credential*> AuthenticateCaller(
      const grpc::ServerContextBase& context) const;
  absl::StatusOr<const Credential*> FindCredential(const grpc::ServerContextBase& context) const;
  absl::StatusOr<CallPermit> AcquirePermit(const Credential& caller) ABSL_LOCKS_EXCLUDED(mutex_);

  const CredentialSet credentials_;
  std::function<void(const std::string&)> authentication_observer_;
  AnonymousCallLimiter anonymous_calls_;
  absl::Mutex mutex_;
  absl::flat_hash_map<const Credential*, int> call_counts_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace kvkeep
