#include "server/rpc/authenticated_service.h"

#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"
#include "proto/cpp/conversions.h"
#include "proto/cpp/grpc_message.h"
#include "server/auth/permissions.h"

namespace kvkeep {

absl::Status ServerCall::ReadRequest(google::protobuf::Message& request) const {
  grpc::ByteBuffer bytes;
  if (stream.Read(&bytes)) return ParseBoundedMessage(bytes, request);
  return absl::CancelledError(
      absl::StrCat("the call ended before a ", request.GetTypeName(), " arrived"));
}

void ServerCall::WriteLastResponse(const google::protobuf::Message& response) const {
  stream.WriteLast(SerializeToByteBuffer(response), {});
}

BlockingStream ServerCall::CreateBlockingStream() const {
  const auto to_status = [](bool ok) {
    return ok ? absl::OkStatus() : absl::CancelledError("the caller closed the stream");
  };
  return {.read = [=, *this](grpc::ByteBuffer& bytes) { return to_status(stream.Read(&bytes)); },
          .write = [=, *this](const auto& bytes) { return to_status(stream.Write(bytes)); },
          .cancel = [*this] { context.TryCancel(); }};
}

std::string AuthenticatedService::GetMethodPath(const char* method) const {
  return absl::StrCat("/", service_name_, "/", method);
}

absl::StatusOr<AdmissionController::CallPermit> AuthenticatedService::AdmitCall(
    const grpc::ServerContext& context, const char* method, Role required_role) const {
  KVKEEP_ASSIGN_OR_RETURN(AdmissionController::CallPermit permit,
                          backend_.admission->AdmitCall(context));
  KVKEEP_RETURN_IF_ERROR(CheckRole(*permit, required_role, method));
  return permit;
}

absl::StatusOr<std::unique_ptr<ClientCall>> AuthenticatedService::RegisterClientCall(
    const ServerCall& call, uint64_t client_id) const {
  return backend_.clients.RegisterCall(client_id, call.caller,
                                       [&context = call.context] { context.TryCancel(); });
}

void AuthenticatedService::AddHandler(const char* method, Role required_role,
                                      std::function<absl::Status(const ServerCall&)> handler) {
  AddSyncMethod(GetMethodPath(method), [this, method, required_role, handler = std::move(handler)](
                                           grpc::ServerContext& context, ByteStream& stream) {
    const absl::Time start_time = absl::Now();
    const auto permit = AdmitCall(context, method, required_role);
    const absl::Status status =
        permit.ok() ? handler({**permit, context, stream}) : permit.status();
    backend_.metrics.ObserveCall(method, status.code(), absl::Now() - start_time);
    return ToGrpcStatus(status);
  });
}

}  // namespace kvkeep
