#include "server/rpc/scheduler_service.h"

#include <algorithm>
#include <utility>

#include "absl/time/clock.h"
#include "kernels/base/page_shortfall.h"
#include "proto/cpp/conversions.h"
#include "proto/cpp/grpc_message.h"
#include "server/auth/permissions.h"
#include "server/compute/row_io.h"
#include "server/state/operations.h"

namespace kvkeep {
namespace {

constexpr double kDefaultLeaseSeconds = 60;
constexpr double kMaxLeaseSeconds = 3600;
constexpr double kDefaultTimeoutSeconds = 30;

template <typename Request>
absl::StatusOr<absl::Duration> GetRequestTimeout(const Request& request) {
  return ParseSeconds("timeout_seconds", request.has_timeout_seconds() ? request.timeout_seconds()
                                                                       : kDefaultTimeoutSeconds);
}

// Sends the chunks of a ReadSequence response, with one write in flight while the next chunk is
// read. A write to a full socket blocks even after a cancellation, so it runs on the stream's I/O
// thread, and the handler's thread can release the pages when the client is closed.
class ChunkSender {
 public:
  ChunkSender(TimedStream& stream, ClientCall& client_call)
      : stream_(stream), client_call_(client_call) {}

  // Waits for the previous write and starts the next. Returns false if the previous write failed.
  bool SendChunk(const v1::ReadSequenceResponse& chunk) {
    const grpc::ByteBuffer bytes = SerializeToByteBuffer(chunk);
    if (!WaitForPendingWrite()) return false;
    stream_.StartWrite(bytes);
    has_pending_write_ = true;
    return true;
  }

  // Returns false if the pending write failed or the client was closed. A successful write renews
  // the client's lease.
  bool WaitForPendingWrite() {
    if (!std::exchange(has_pending_write_, false)) return true;
    const auto is_cancelled = [this] { return client_call_.IsClientClosed(); };
    return stream_.WaitForOldestOperation(absl::InfiniteDuration(), is_cancelled).ok() &&
           client_call_.RenewLease();
  }

 private:
  TimedStream& stream_;
  ClientCall& client_call_;
  bool has_pending_write_ = false;
};

// Writes the rows that `receive` returns into a sequence, and commits them. `read_status` is the
// status of the latest read from the stream.
absl::Status WriteAndCommit(Pool& pool, const v1::WriteHeader& header,
                            absl::FunctionRef<const v1::Rows*()> receive,
                            const absl::Status& read_status, v1::WriteSequenceResponse& response) {
  KVKEEP_RETURN_IF_ERROR(pool.CheckHasSequences("WriteSequence"));
  const ClientId client{header.client()};
  auto write = pool.daemon_operations().BeginWrite(client, header.sequence(), header.tokens());
  if (GetPageShortfall(write.status())) {
    *response.mutable_refusal() = ToRefusal(write.status());
    return absl::OkStatus();
  }
  KVKEEP_RETURN_IF_ERROR(write.status());
  v1::Order order;
  if (!header.ids().empty()) {
    *order.mutable_commit()->mutable_ids() = header.ids();
    order.mutable_commit()->add_sequences(header.sequence());
    order.mutable_commit()->add_counts(header.ids_size());
  }
  const absl::Status write_status = WriteRows(pool, write->plan(), header.dtype(), receive);
  if (!absl::IsCancelled(read_status)) KVKEEP_RETURN_IF_ERROR(read_status);
  KVKEEP_RETURN_IF_ERROR(write_status);
  KVKEEP_RETURN_IF_ERROR(write->CommitRows(order.commit()));
  order.mutable_describe()->set_sequence(header.sequence());
  v1::Result result;
  KVKEEP_RETURN_IF_ERROR(pool.operations().ExecuteOperation(client, order, result));
  *response.mutable_sequence() = result.sequence();
  return absl::OkStatus();
}

int64_t CountRowBytes(const v1::Rows& rows) {
  return std::ssize(rows.keys()) + std::ssize(rows.values());
}

// Returns whether `request` is a single unnumbered sync. Such a request changes no state and its
// response is not cached, so the client's other requests need not wait for it.
bool IsUnorderedSync(const v1::ScheduleRequest& request) {
  return request.number() == 0 && request.orders_size() == 1 && request.orders(0).has_sync();
}

void ExecuteUnorderedSync(Pool& pool, const v1::ScheduleRequest& request,
                          v1::ScheduleResponse& response) {
  const absl::Status status = pool.operations().ExecuteOperation(
      ClientId{request.client()}, request.orders(0), *response.add_results());
  if (status.ok()) return;
  response.clear_results();
  *response.mutable_refusal() = ToRefusal(status);
}

}  // namespace

void RejectRequest(const absl::Status& error, uint64_t number, v1::ScheduleResponse& response) {
  response.Clear();
  response.set_number(number);
  *response.mutable_refusal() = ToRefusal(error);
  response.mutable_refusal()->set_whole_message(true);
}

SchedulerService::SchedulerService(const ServiceBackend& backend)
    : AuthenticatedService(backend, "kvkeep.v1.SchedulerService"),
      schedule_method_index_(AddAsyncMethod(GetMethodPath("Schedule"))) {
  AddUnaryMethod("OpenClient", Role::kSchedule, &SchedulerService::OpenClient);
  AddUnaryMethod("CloseClient", Role::kSchedule, &SchedulerService::CloseClient);
  AddUnaryMethod("ScheduleOnce", Role::kSchedule, &SchedulerService::ScheduleOnce);
  AddUnaryMethod("WaitStep", Role::kSchedule, &SchedulerService::WaitStep);
  AddStreamingMethod("ReadSequence", Role::kSchedule, &SchedulerService::ReadSequence);
  AddStreamingMethod("WriteSequence", Role::kSchedule, &SchedulerService::WriteSequence);
}

void SchedulerService::AcceptStream(grpc::ServerContext& context, AsyncStream& stream,
                                    grpc::ServerCompletionQueue& queue, void* tag) {
  RequestAsyncBidiStreaming(schedule_method_index_, &context, &stream, &queue, &queue, tag);
}

absl::StatusOr<AdmissionController::CallPermit> SchedulerService::AdmitStream(
    const grpc::ServerContext& context) {
  auto permit = AdmitCall(context, "Schedule", Role::kSchedule);
  if (!permit.ok()) {
    backend_.metrics.ObserveCall("Schedule", permit.status().code(), absl::ZeroDuration());
  }
  return permit;
}

bool SchedulerService::MayBlock(const v1::ScheduleRequest& request) const {
  return std::ranges::any_of(request.orders(), [&](const v1::Order& order) {
    if (order.has_admit() || order.has_pin() || order.has_acquire_pages()) {
      const auto pool = backend_.pools.FindPool(request.pool());
      return pool.ok() && (*pool)->operations().MayLoadPrefix(order);
    }
    return order.commit().settle() || order.has_drop_scope() || order.has_clear() ||
           order.has_sync();
  });
}

absl::StatusOr<SchedulerService::RequestTarget> SchedulerService::AcquireTarget(
    const Credential& caller, const v1::ScheduleRequest& request) {
  RequestTarget target;
  KVKEEP_ASSIGN_OR_RETURN(target.client, backend_.clients.AcquireClient(request.client(), caller));
  if (request.pool() == 0 && request.orders().empty()) return target;
  KVKEEP_ASSIGN_OR_RETURN(target.pool, backend_.pools.FindPool(request.pool(), caller));
  if (request.orders_size() > kMaxMessageOrders) {
    return InvalidArgument("ScheduleRequest.orders may have at most %d orders, not %d",
                           kMaxMessageOrders, request.orders_size());
  }
  KVKEEP_ASSIGN_OR_RETURN(
      target.guard, target.client->AcquireRequestGuard(request.pool(), !IsUnorderedSync(request)));
  return target;
}

void SchedulerService::HandleScheduleRequest(const Credential& caller,
                                             const v1::ScheduleRequest& request,
                                             v1::ScheduleResponse& response) {
  const absl::Time start_time = absl::Now();
  response.Clear();
  response.set_number(request.number());
  if (const absl::StatusOr<RequestTarget> target = AcquireTarget(caller, request); !target.ok()) {
    RejectRequest(target.status(), request.orders_size() > kMaxMessageOrders ? 0 : request.number(),
                  response);
  } else if (Pool* const pool = target->pool.get()) {
    const auto [rewritten_request, denial] = AuthorizeScheduleRequest(caller, request);
    if (IsUnorderedSync(request)) {
      ExecuteUnorderedSync(*pool, request, response);
    } else {
      pool->operations().ExecuteRequest(rewritten_request ? *rewritten_request : request, response);
    }
    if (!denial.ok() && !response.has_refusal()) *response.mutable_refusal() = ToRefusal(denial);
    backend_.metrics.GetPoolMetrics(request.pool())
        ->RecordRequest(request, response, absl::Now() - start_time);
  }
  backend_.metrics.ObserveCall("Schedule", static_cast<absl::StatusCode>(response.refusal().code()),
                               absl::Now() - start_time);
}

absl::Status SchedulerService::OpenClient(const ServerCall& call,
                                          const v1::OpenClientRequest& request,
                                          v1::OpenClientResponse& response) {
  const double seconds =
      request.has_lease_seconds() ? request.lease_seconds() : kDefaultLeaseSeconds;
  KVKEEP_ASSIGN_OR_RETURN(const absl::Duration lease, ParseSeconds("lease_seconds", seconds));
  if (seconds > kMaxLeaseSeconds) {
    return InvalidArgument("lease_seconds must be at most %g, not %g", kMaxLeaseSeconds, seconds);
  }
  KVKEEP_ASSIGN_OR_RETURN(const auto client, backend_.clients.OpenClient(lease, call.caller));
  response.set_client(static_cast<uint64_t>(client->id));
  return absl::OkStatus();
}

absl::Status SchedulerService::CloseClient(const ServerCall& call,
                                           const v1::CloseClientRequest& request,
                                           v1::CloseClientResponse& /*response*/) {
  KVKEEP_ASSIGN_OR_RETURN(const auto client,
                          backend_.clients.AcquireClient(request.client(), call.caller));
  backend_.clients.CloseClient(*client);
  return absl::OkStatus();
}

absl::Status SchedulerService::ScheduleOnce(const ServerCall& call,
                                            const v1::ScheduleOnceRequest& request,
                                            v1::ScheduleOnceResponse& response) {
  HandleScheduleRequest(call.caller, request.request(), *response.mutable_response());
  return absl::OkStatus();
}

absl::Status SchedulerService::WaitStep(const ServerCall& call, const v1::WaitStepRequest& request,
                                        v1::WaitStepResponse& /*response*/) {
  KVKEEP_ASSIGN_OR_RETURN(const auto client_call, RegisterClientCall(call, request.client()));
  KVKEEP_ASSIGN_OR_RETURN(const auto pool, backend_.pools.FindPool(request.pool(), call.caller));
  KVKEEP_ASSIGN_OR_RETURN(const absl::Duration timeout, GetRequestTimeout(request));
  // A TCP caller gets the same response for another client's step as for an unknown step.
  if (!call.caller.is_local() &&
      pool->workers().IsStepOwnedByOtherClient(ClientId{request.client()}, request.step())) {
    return absl::OkStatus();
  }
  return pool->workers().WaitForStep(request.step(),
                                     {timeout, [&] { return call.context.IsCancelled(); }},
                                     /*only_if_queued=*/false);
}

absl::Status SchedulerService::ReadSequence(const ServerCall& call) {
  v1::ReadSequenceRequest request;
  KVKEEP_RETURN_IF_ERROR(call.ReadRequest(request));
  KVKEEP_ASSIGN_OR_RETURN(const auto client_call, RegisterClientCall(call, request.client()));
  return RunWithTimedStream(call.CreateBlockingStream(), [&](TimedStream& stream) {
    ChunkSender sender(stream, *client_call);
    const absl::Status read_status =
        ReadSequenceRows(call, request, [&](const auto& chunk) { return sender.SendChunk(chunk); });
    // The last write may block, so it is awaited after the pool and its pages are released.
    const bool is_sent = sender.WaitForPendingWrite();
    KVKEEP_RETURN_IF_ERROR(read_status);
    return is_sent ? absl::OkStatus()
                   : absl::CancelledError("the client closed the ReadSequence stream");
  });
}

absl::Status SchedulerService::ReadSequenceRows(
    const ServerCall& call, const v1::ReadSequenceRequest& request,
    absl::FunctionRef<bool(const v1::ReadSequenceResponse&)> send_chunk) {
  KVKEEP_ASSIGN_OR_RETURN(const auto pool, backend_.pools.FindPool(request.pool(), call.caller));
  KVKEEP_ASSIGN_OR_RETURN(const absl::Duration timeout, GetRequestTimeout(request));
  const auto metrics = backend_.metrics.GetPoolMetrics(request.pool());
  const auto is_cancelled = [&] { return call.context.IsCancelled(); };
  return ReadRows(*pool, request, {timeout, is_cancelled},
                  [&](const v1::ReadSequenceResponse& chunk) {
                    metrics->rpc.outbound += CountRowBytes(chunk.rows());
                    return send_chunk(chunk);
                  });
}

absl::Status SchedulerService::WriteSequence(const ServerCall& call) {
  v1::WriteSequenceRequest first_request;
  absl::Status read_status = call.ReadRequest(first_request);
  if (!absl::IsCancelled(read_status)) KVKEEP_RETURN_IF_ERROR(read_status);
  if (!first_request.has_header())
    return absl::InvalidArgumentError("the first WriteSequenceRequest must set `header`");
  const v1::WriteHeader& header = first_request.header();
  KVKEEP_ASSIGN_OR_RETURN(const auto client_call, RegisterClientCall(call, header.client()));
  KVKEEP_ASSIGN_OR_RETURN(const auto pool, backend_.pools.FindPool(header.pool(), call.caller));
  v1::WriteSequenceRequest rows_request;
  const auto metrics = backend_.metrics.GetPoolMetrics(header.pool());
  const auto receive = [&] {
    read_status = call.ReadRequest(rows_request);
    if (read_status.ok()) metrics->rpc.inbound += CountRowBytes(rows_request.rows());
    return read_status.ok() && client_call->RenewLease() ? &rows_request.rows() : nullptr;
  };
  v1::WriteSequenceResponse response;
  KVKEEP_RETURN_IF_ERROR(WriteAndCommit(*pool, header, receive, read_status, response));
  if (response.has_refusal()) metrics->RecordRejection(response.refusal());
  call.WriteLastResponse(response);
  return absl::OkStatus();
}

}  // namespace kvkeep
