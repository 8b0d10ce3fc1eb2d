// The handlers of scheduler.proto. schedule_stream.h reads and writes the Schedule streams.
#pragma once

#include <grpcpp/support/async_stream.h>

#include "server/rpc/authenticated_service.h"

namespace kvkeep {

// Sets `response` to reject the whole request `number` with `error`, which notifies the client that
// none of its operations was applied.
void RejectRequest(const absl::Status& error, uint64_t number, v1::ScheduleResponse& response);

class SchedulerService final : public AuthenticatedService {
 public:
  using AsyncStream = grpc::ServerAsyncReaderWriter<grpc::ByteBuffer, grpc::ByteBuffer>;

  explicit SchedulerService(const ServiceBackend& backend);

  // Makes `queue` deliver `tag` when the next Schedule call has arrived in `context` and `stream`.
  void AcceptStream(grpc::ServerContext& context, AsyncStream& stream,
                    grpc::ServerCompletionQueue& queue, void* tag);
  // Authenticates a new Schedule stream and checks its role.
  absl::StatusOr<AdmissionController::CallPermit> AdmitStream(const grpc::ServerContext& context);

  // Returns whether `request` has an operation that may wait for I/O or for a step, or that scans
  // the whole pool.
  bool MayBlock(const v1::ScheduleRequest& request) const;
  // Executes the operations of `request`. All results and errors are returned in `response`.
  void HandleScheduleRequest(const Credential& caller, const v1::ScheduleRequest& request,
                             v1::ScheduleResponse& response);

 private:
  // The references that a Schedule request holds while it executes.
  struct RequestTarget {
    std::shared_ptr<RegisteredClient> client;
    std::shared_ptr<Pool> pool;  // Null for a heartbeat, which only renews the client's lease.
    RegisteredClient::RequestGuard guard;
  };

  // Finds the client and the pool, and waits for the client's previous request to that pool.
  absl::StatusOr<RequestTarget> AcquireTarget(const Credential& caller,
                                              const v1::ScheduleRequest& request);

  absl::Status OpenClient(const ServerCall& call, const v1::OpenClientRequest& request,
                          v1::OpenClientResponse& response);
  absl::Status CloseClient(const ServerCall& call, const v1::CloseClientRequest& request,
                           v1::CloseClientResponse& response);
  absl::Status ScheduleOnce(const ServerCall& call, const v1::ScheduleOnceRequest& request,
                            v1::ScheduleOnceResponse& response);
  absl::Status WaitStep(const ServerCall& call, const v1::WaitStepRequest& request,
                        v1::WaitStepResponse& response);
  absl::Status ReadSequence(const ServerCall& call);
  absl::Status ReadSequenceRows(
      const ServerCall& call, const v1::ReadSequenceRequest& request,
      absl::FunctionRef<bool(const v1::ReadSequenceResponse&)> send_chunk);
  absl::Status WriteSequence(const ServerCall& call);

  const int schedule_method_index_;
};

}  // namespace kvkeep
