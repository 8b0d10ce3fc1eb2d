#include "client/cpp/rpc_call.h"

#include <grpcpp/channel.h>
#include <grpcpp/generic/generic_stub.h>
#include <sys/socket.h>

#include "client/cpp/rpc_methods.h"
#include "kernels/base/thread.h"
#include "proto/cpp/conversions.h"

namespace kvkeep::client {
namespace {

using GenericStub = grpc::TemplatedGenericStub<RpcCall::Message, grpc::ByteBuffer>;

constexpr absl::Duration kCancellationTimeout = absl::Milliseconds(20);

}  // namespace

RpcCall::RpcCall(const Endpoint& endpoint, Link link)
    : endpoint_(endpoint), link_(std::move(link)) {
  endpoint.AddAuthorization(context_);
}

void RpcCall::Deleter::operator()(RpcCall* call) const {
  if (!call->finished()) call->context_.TryCancel();
  while (call->pending_count_ > 0 && call->PollQueue(kCancellationTimeout)) {
  }
  if (call->pending_count_ == 0) {
    delete call;
    return;
  }
  // A write to a full socket remains pending after the cancellation, and gRPC uses the call until
  // the write completes. If no thread can be started, the call is leaked.
  absl::StatusOr<std::thread> thread = StartThread([call] {
    while (call->pending_count_ > 0) call->PollQueue(absl::Hours(1));
    delete call;
  });
  if (thread.ok()) thread->detach();
}

RpcCall::Ptr RpcCall::StartUnaryCall(const Endpoint& endpoint, Link link, const char* path,
                                     const Message& request) {
  Ptr call(new RpcCall(endpoint, std::move(link)));
  call->unary_ = GenericStub(call->link_->channel)
                     .PrepareUnaryCall(&call->context_, path, request, &call->queue_);
  call->unary_->StartCall();
  call->state_ = State::kFinishing;
  call->unary_->Finish(&call->response_, &call->status_, call->AddOperation());
  return call;
}

RpcCall::Ptr RpcCall::StartStream(const Endpoint& endpoint, Link link, const char* path) {
  Ptr call(new RpcCall(endpoint, std::move(link)));
  // The headers are sent with the first write, so StartCall adds no completion event.
  call->context_.set_initial_metadata_corked(true);
  call->stream_ =
      GenericStub(call->link_->channel).PrepareCall(&call->context_, path, &call->queue_);
  call->stream_->StartCall(nullptr);
  return call;
}

void* RpcCall::AddOperation() {
  ++pending_count_;
  return this;
}

void RpcCall::StartWrite(const Message& request, bool is_last) {
  if (!is_last) return stream_->Write(request, AddOperation());
  // This write can fail after the daemon has sent all responses, so its tag marks it as ignorable.
  AddOperation();
  stream_->WriteLast(request, {}, /*tag=*/&stream_);
}

void RpcCall::StartRead() { stream_->Read(&response_, AddOperation()); }

void RpcCall::RequestFinish() {
  if (state_ == State::kOpen) state_ = State::kClosing;
}

bool RpcCall::PollQueue(absl::Duration timeout) {
  void* tag = nullptr;
  bool ok = false;
  const gpr_timespec poll_timeout =
      gpr_time_from_nanos(absl::ToInt64Nanoseconds(timeout), GPR_TIMESPAN);
  if (queue_.AsyncNext(&tag, &ok, poll_timeout) != grpc::CompletionQueue::GOT_EVENT) return false;
  --pending_count_;
  if (!ok && tag == this && state_ != State::kFinishing) state_ = State::kFailed;
  return true;
}

absl::Status RpcCall::ShutDownLinkIfStale(Deadline& deadline) {
  v1::GetStatusResponse response;
  const auto request_time = std::chrono::steady_clock::now();
  absl::Status status = [&] {
    KVKEEP_ASSIGN_OR_RETURN(Link new_link, endpoint_.DialGrpc(&deadline));
    const Ptr probe =
        StartUnaryCall(endpoint_, std::move(new_link), kGetStatusRpc.path, v1::GetStatusRequest());
    KVKEEP_RETURN_IF_ERROR(probe->WaitForOperations(deadline));
    return probe->ParseResponse(response);
  }();
  if (absl::IsCancelled(status) || absl::IsDeadlineExceeded(status)) return status;
  link_->timed_out = false;
  const auto earliest_start = request_time - std::chrono::seconds(response.uptime_seconds() + 1);
  if (status.ok() && earliest_start > link_->first_seen_time.load()) {
    shutdown(link_->socket.get(), SHUT_RDWR);
  }
  return absl::OkStatus();
}

absl::Status RpcCall::WaitForCompletion(Deadline& deadline) {
  if (link_->timed_out && !finished()) KVKEEP_RETURN_IF_ERROR(ShutDownLinkIfStale(deadline));
  absl::Status status = WaitForOperations(deadline);
  // Over TCP, keepalive pings detect a terminated server.
  if (absl::IsDeadlineExceeded(status) && !endpoint_.remote()) link_->timed_out = true;
  return status;
}

absl::Status RpcCall::WaitForOperations(Deadline& deadline) {
  while (true) {
    while (pending_count_ > 0) {
      KVKEEP_RETURN_IF_ERROR(
          deadline.WaitUntil([&](absl::Duration timeout) { return PollQueue(timeout); }));
    }
    if (state_ == State::kOpen || state_ == State::kFinishing) return absl::OkStatus();
    if (state_ == State::kClosing) stream_->WritesDone(AddOperation());
    state_ = State::kFinishing;
    StartRead();  // The status is not delivered while a response is unread.
    stream_->Finish(&status_, AddOperation());
  }
}

absl::Status RpcCall::GetStatus() const {
  return ToStatus(status_.error_code(), status_.error_message());
}

absl::Status RpcCall::ParseResponse(Message& response) {
  if (response_.Valid() &&
      grpc::SerializationTraits<Message>::Deserialize(&response_, &response).ok()) {
    if (!link_->has_responded) {
      link_->first_seen_time = std::chrono::steady_clock::now();
      link_->has_responded = true;
    }
    return absl::OkStatus();
  }
  return Internal("the daemon did not send a valid %s", response.GetTypeName());
}

bool IsRejection(const absl::Status& status) {
  return absl::IsUnauthenticated(status) || absl::IsPermissionDenied(status) ||
         absl::IsResourceExhausted(status);
}

}  // namespace kvkeep::client
