// The base class of the kvkeep.v1 services. It wraps each handler: it authenticates the caller and
// checks the role before reading the request, records the call's latency and status code, and
// converts the handler's status to grpc::Status.
#pragma once

#include <google/protobuf/message.h>

#include <functional>
#include <string>

#include "kernels/base/status_macros.h"
#include "proto/cpp/grpc_message.h"
#include "server/peers/timed_stream.h"
#include "server/rpc/raw_service.h"
#include "server/rpc/services.h"

namespace kvkeep {

// One authenticated call. It is valid until its handler returns.
struct ServerCall {
  // Reads and parses the next request. Returns kCancelled if the caller has closed its side of the
  // stream or has disconnected.
  absl::Status ReadRequest(google::protobuf::Message& request) const;
  // Buffers `response`, which gRPC sends together with the call's status.
  void WriteLastResponse(const google::protobuf::Message& response) const;
  // Returns an adapter of `stream` for RunWithTimedStream.
  BlockingStream CreateBlockingStream() const;

  const Credential& caller;
  grpc::ServerContext& context;
  ByteStream& stream;
};

class AuthenticatedService : public RawService {
 protected:
  // `service_name` is the service's full name, such as "kvkeep.v1.AdminService".
  AuthenticatedService(const ServiceBackend& backend, const char* service_name)
      : backend_(backend), service_name_(service_name) {}

  // Registers a method whose `handler` reads and writes its own messages. `method` must be a string
  // literal.
  template <typename Service>
  void AddStreamingMethod(const char* method, Role required_role,
                          absl::Status (Service::*handler)(const ServerCall&)) {
    AddHandler(method, required_role, std::bind_front(handler, static_cast<Service*>(this)));
  }

  // Registers a method with one request and one response.
  template <typename Service, typename Request, typename Response>
  void AddUnaryMethod(const char* method, Role required_role,
                      absl::Status (Service::*handler)(const ServerCall&, const Request&,
                                                       Response&)) {
    AddHandler(method, required_role, [this, handler](const ServerCall& call) {
      Request request;
      Response response;
      KVKEEP_RETURN_IF_ERROR(call.ReadRequest(request));
      KVKEEP_RETURN_IF_ERROR((static_cast<Service*>(this)->*handler)(call, request, response));
      call.WriteLastResponse(response);
      return absl::OkStatus();
    });
  }

  // Returns "/package.Service/Method".
  std::string GetMethodPath(const char* method) const;
  // Authenticates the caller, counts the call towards its limit and checks `required_role`.
  absl::StatusOr<AdmissionController::CallPermit> AdmitCall(const grpc::ServerContext& context,
                                                            const char* method,
                                                            Role required_role) const;
  // Registers `call` with the client `client_id`, so that closing the client cancels the call.
  absl::StatusOr<std::unique_ptr<ClientCall>> RegisterClientCall(const ServerCall& call,
                                                                 uint64_t client_id) const;

  const ServiceBackend& backend_;

 private:
  void AddHandler(const char* method, Role required_role,
                  std::function<absl::Status(const ServerCall&)> handler);

  const char* const service_name_;
};

}  // namespace kvkeep
