#include "server/rpc/admission_controller.h"

#include <grpc/grpc_security_constants.h>
#include <grpcpp/server_context.h>

#include "absl/strings/match.h"
#include "proto/cpp/tcp_access.h"

namespace kvkeep {
namespace {

using grpc::experimental::ServerRpcInfo;

absl::string_view ToStringView(const grpc::string_ref& text) { return {text.data(), text.size()}; }

}  // namespace

class AdmissionController::AnonymousCallInterceptor final : public grpc::experimental::Interceptor {
 public:
  AnonymousCallInterceptor(AdmissionController& controller, grpc::ServerContextBase& context,
                           const char* method)
      : controller_(controller), context_(context), method_(method) {}

  void Intercept(grpc::experimental::InterceptorBatchMethods* batch) override {
    using Hook = grpc::experimental::InterceptionHookPoints;
    if (batch->QueryInterceptionHookPoint(Hook::POST_RECV_INITIAL_METADATA) &&
        !AdmitOrRegisterCall()) {
      context_.TryCancel();
    }
    // The handler has returned, and its context is about to be destroyed.
    if (batch->QueryInterceptionHookPoint(Hook::PRE_SEND_STATUS)) anonymous_call_ = nullptr;
    batch->Proceed();
  }

 private:
  bool AdmitOrRegisterCall() {
    if (const absl::StatusOr<const Credential*> caller = controller_.AuthenticateCaller(context_);
        caller.ok()) {
      permit_ = controller_.AcquirePermit(**caller);
      return permit_.ok();
    }
    anonymous_call_ = controller_.anonymous_calls_.RegisterCall(method_, context_.peer(),
                                                                [this] { context_.TryCancel(); });
    return anonymous_call_ != nullptr;
  }

  AdmissionController& controller_;
  grpc::ServerContextBase& context_;
  const std::string method_;
  absl::StatusOr<CallPermit> permit_;
  AnonymousCallLimiter::Registration anonymous_call_;
};

absl::StatusOr<const Credential*> AdmissionController::AuthenticateCaller(
    const grpc::ServerContextBase& context) const {
  const std::string peer = context.peer();
  // Only AddInsecureChannelFromFd uses the "fd:" prefix, and it receives only Unix socket
  // connections.
  if (peer.starts_with("fd:")) return &Credential::GetLocalCredential();
  KVKEEP_ASSIGN_OR_RETURN(const Credential* const caller, FindCredential(context));
  if (authentication_observer_) authentication_observer_(peer);
  return caller;
}

absl::StatusOr<const Credential*> AdmissionController::FindCredential(
    const grpc::ServerContextBase& context) const {
  const auto header = context.client_metadata().find(kTokenKey);
  if (header != context.client_metadata().end()) {
    const absl::string_view value = ToStringView(header->second);
    const Credential* const caller =
        absl::StartsWithIgnoreCase(value, kTokenPrefix)
            ? credentials_.FindByToken(value.substr(sizeof(kTokenPrefix) - 1))
            : nullptr;
    if (caller != nullptr) return caller;
    return absl::UnauthenticatedError("the token is not in the daemon's credentials file");
  }
  // The handshake has verified any certificate against --client-ca.
  const auto tls = context.auth_context();
  const auto names =
      tls ? tls->FindPropertyValues(GRPC_X509_CN_PROPERTY_NAME) : std::vector<grpc::string_ref>();
  if (!names.empty()) {
    if (const Credential* const caller = credentials_.FindBySubject(ToStringView(names[0])))
      return caller;
    return absl::UnauthenticatedError(
        "the certificate's common name is not a subject in the daemon's credentials file");
  }
  return absl::UnauthenticatedError("a call over TCP requires a token or a client certificate");
}

absl::StatusOr<AdmissionController::CallPermit> AdmissionController::AcquirePermit(
    const Credential& caller) {
  const int limit = caller.is_local() ? kMaxLocalCalls : kMaxCredentialCalls;
  const absl::MutexLock lock(&mutex_);
  int& call_count = call_counts_[&caller];
  if (call_count >= limit) {
    return ResourceExhausted("%s has reached the limit of %d concurrent calls and streams",
                             caller.is_local() ? "the Unix socket" : "credential " + caller.name,
                             limit);
  }
  ++call_count;
  return CallPermit(&caller, {this});
}

void AdmissionController::PermitReleaser::operator()(const Credential* caller) const {
  const absl::MutexLock lock(&controller->mutex_);
  --controller->call_counts_[caller];
}

absl::StatusOr<AdmissionController::CallPermit> AdmissionController::AdmitCall(
    const grpc::ServerContextBase& context) {
  KVKEEP_ASSIGN_OR_RETURN(const Credential* const caller, AuthenticateCaller(context));
  return AcquirePermit(*caller);
}

std::unique_ptr<grpc::experimental::ServerInterceptorFactoryInterface>
AdmissionController::CreateInterceptorFactory() {
  struct Factory final : grpc::experimental::ServerInterceptorFactoryInterface {
    explicit Factory(AdmissionController& controller) : controller(controller) {}
    grpc::experimental::Interceptor* CreateServerInterceptor(ServerRpcInfo* call) override {
      if (!absl::StartsWith(call->method(), "/grpc.")) return nullptr;
      return new AnonymousCallInterceptor(controller, *call->server_context(), call->method());
    }
    AdmissionController& controller;
  };
  return std::make_unique<Factory>(*this);
}

}  // namespace kvkeep
