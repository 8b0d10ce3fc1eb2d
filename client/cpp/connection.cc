#include "client/cpp/connection.h"

#include <pthread.h>

#include <algorithm>

#include "client/cpp/lease.h"
#include "client/cpp/local_channel.h"
#include "kernels/base/quote.h"
#include "proto/cpp/conversions.h"

namespace kvkeep::client {
namespace {

constexpr absl::Duration kTcpConnectTimeout = absl::Seconds(10);
// The timeout of a cleanup request that cannot be interrupted, such as a destructor's request.
constexpr absl::Duration kUninterruptibleCleanupTimeout = absl::Seconds(5);
constexpr size_t kMaxIdleStreams = 4;

// gRPC's threads and epoll set do not survive a fork, and a child shares its parent's sockets.
std::atomic<bool> in_forked_child = false;
std::atomic<bool> process_has_connected = false;

absl::Status WaitForResponse(RpcCall& call, RpcCall::Message& response, Deadline& deadline) {
  KVKEEP_RETURN_IF_ERROR(call.WaitForCompletion(deadline));
  KVKEEP_RETURN_IF_ERROR(call.GetStatus());
  return call.ParseResponse(response);
}

}  // namespace

Connection::Connection(Endpoint endpoint, const ConnectOptions& options)
    : endpoint_(std::move(endpoint)), lease_duration_(options.lease), timeout_(options.timeout) {}

Connection::~Connection() {
  if (local_channel_ != nullptr) local_channel_->ShutDownSocket();
}

absl::StatusOr<std::shared_ptr<Connection>> Connection::Open(const ConnectOptions& options) {
  if (options.lease < absl::Milliseconds(500)) {
    return InvalidArgument("lease must be at least 500ms, not %s",
                           absl::FormatDuration(options.lease));
  }
  if (options.timeout <= absl::ZeroDuration()) {
    return InvalidArgument("timeout must be positive, not %s",
                           absl::FormatDuration(options.timeout));
  }
  KVKEEP_ASSIGN_OR_RETURN(Endpoint endpoint, Endpoint::Create(options));
  const auto delete_unless_forked = [](Connection* connection) {
    if (!in_forked_child) delete connection;
  };
  std::shared_ptr<Connection> connection(new Connection(std::move(endpoint), options),
                                         delete_unless_forked);
  KVKEEP_RETURN_IF_ERROR(connection->CheckConnectionUsable());
  KVKEEP_RETURN_IF_ERROR(connection->OpenFirstLink());
  if (!process_has_connected.exchange(true)) {
    pthread_atfork(nullptr, nullptr, [] { in_forked_child = true; });
  }
  return connection;
}

bool Connection::HasProcessConnected() { return process_has_connected; }

absl::Status Connection::OpenFirstLink() {
  Deadline deadline(std::min(timeout_, kTcpConnectTimeout));
  KVKEEP_ASSIGN_OR_RETURN(const InterruptibleMutex::Lock lock, link_mutex_.AcquireLock(deadline));
  link_mutex_.AssertHeld();
  KVKEEP_ASSIGN_OR_RETURN(link_,
                          remote() ? DialTcp(deadline) : endpoint_.DialGrpc(/*deadline=*/nullptr));
  return absl::OkStatus();
}

bool Connection::is_in_forked_child() const { return in_forked_child; }

absl::Status Connection::CheckConnectionUsable() const {
  if (in_forked_child) {
    return absl::FailedPreconditionError(
        "this process was forked from one that had connected to kvkeep; start it with spawn or "
        "exec instead");
  }
  return closed_ ? absl::FailedPreconditionError("the client has been closed") : absl::OkStatus();
}

absl::Status Connection::CheckLocalConnection() const {
  if (!remote()) return absl::OkStatus();
  return absl::FailedPreconditionError(
      "workers, buffers and launches require the daemon's Unix socket to share memory, but this "
      "client is connected by TCP; connect on the daemon's host without an address");
}

absl::Status Connection::CheckConnectionAlive() const {
  KVKEEP_RETURN_IF_ERROR(CheckConnectionUsable());
  return client_id_ != 0 && !remote() ? local_channel_->CheckSocketConnected() : absl::OkStatus();
}

absl::Status Connection::MakeServerLostError() const {
  return endpoint_.MakeUnavailableError(
      "closed the connection during the call: its server exited, or is at its limit of "
      "connections");
}

// Retries need no backoff: while no server runs, a connection waits in the keeper's listen queue.
// The connection fails only if the next server exits too, or if no daemon is running.
absl::StatusOr<RpcCall::Link> Connection::DialTcp(Deadline& deadline) const {
  absl::Status status;
  for (int attempt = 1; attempt <= kMaxAttempts && !absl::IsDeadlineExceeded(status); ++attempt) {
    RpcCall::Link link = endpoint_.DialTcp();
    const RpcCall::Ptr call =
        RpcCall::StartUnaryCall(endpoint_, link, kGetStatusRpc.path, v1::GetStatusRequest());
    status = call->WaitForCompletion(deadline);
    if (absl::IsCancelled(status)) return status;
    if (status.ok()) status = call->GetStatus();
    if (status.ok()) return link;
    if (IsRejection(status)) return status;
  }
  return endpoint_.MakeUnavailableError(
      absl::StrFormat("cannot be reached %s (%s)",
                      endpoint_.tls() ? "with TLS" : "without TLS; if it uses TLS, specify its CA",
                      EscapeText(status.message())));
}

absl::StatusOr<RpcCall::Link> Connection::GetLink(const RpcCall::Link& failed_link,
                                                  Deadline& deadline) {
  KVKEEP_RETURN_IF_ERROR(CheckConnectionUsable());
  KVKEEP_ASSIGN_OR_RETURN(const InterruptibleMutex::Lock lock, link_mutex_.AcquireLock(deadline));
  link_mutex_.AssertHeld();
  if (link_ != failed_link && !HasHungUp(link_->socket)) return link_;
  KVKEEP_RETURN_IF_ERROR(CheckConnectionAlive());
  KVKEEP_ASSIGN_OR_RETURN(link_, remote() ? DialTcp(deadline) : endpoint_.DialGrpc(&deadline));
  const absl::MutexLock streams_lock(&streams_mutex_);
  idle_streams_.clear();
  return link_;
}

absl::StatusOr<uint64_t> Connection::GetOrOpenClient() {
  KVKEEP_RETURN_IF_ERROR(CheckConnectionUsable());
  if (client_id_ != 0) return client_id_.load();
  Deadline deadline(timeout_);
  KVKEEP_ASSIGN_OR_RETURN(const InterruptibleMutex::Lock lock, open_mutex_.AcquireLock(deadline));
  open_mutex_.AssertHeld();
  KVKEEP_RETURN_IF_ERROR(CheckConnectionUsable());
  if (client_id_ != 0) return client_id_.load();
  if (remote()) {
    KVKEEP_RETURN_IF_ERROR(OpenLease(deadline));
  } else {
    KVKEEP_ASSIGN_OR_RETURN(local_channel_, LocalChannel::Open(endpoint_, deadline));
    client_id_ = local_channel_->client_id();
  }
  return client_id_.load();
}

absl::Status Connection::OpenLease(Deadline& deadline) {
  v1::OpenClientRequest request;
  request.set_lease_seconds(absl::ToDoubleSeconds(lease_duration_));
  // A retry is safe: a client whose response is lost owns nothing, and its lease expires.
  KVKEEP_ASSIGN_OR_RETURN(const auto response, CallRpc(kOpenClientRpc, request));
  KVKEEP_ASSIGN_OR_RETURN(const RpcCall::Link link, GetLink(nullptr, deadline));
  KVKEEP_ASSIGN_OR_RETURN(
      lease_, Lease::Create(endpoint_, link->channel, response.client(), lease_duration_));
  client_id_ = response.client();
  return absl::OkStatus();
}

void Connection::CloseClient() {
  if (in_forked_child || closed_.exchange(true)) return;
  Deadline deadline = Deadline::CreateForCleanup(timeout_);
  // If AcquireLock fails, another thread is opening the client, and the destructor closes the
  // client.
  const absl::StatusOr<InterruptibleMutex::Lock> lock = open_mutex_.AcquireLock(deadline);
  if (lock.ok()) {
    open_mutex_.AssertHeld();
    lease_ = nullptr;
  }
  if (client_id_ == 0 || remote()) return;
  local_channel_->ShutDownSocket();
  local_channel_->WaitForHangup(deadline).IgnoreError();
}

absl::StatusOr<std::vector<Fd>> Connection::SendLocalRequest(v1::LocalRequest request,
                                                             v1::LocalResponse& response) {
  KVKEEP_RETURN_IF_ERROR(CheckConnectionUsable());
  KVKEEP_RETURN_IF_ERROR(CheckLocalConnection());
  if (request.has_detach() || request.has_free_buffer()) {
    Deadline deadline = Deadline::CreateForCleanup(
        InterruptScope::IsActive() ? timeout_ : std::min(timeout_, kUninterruptibleCleanupTimeout));
    KVKEEP_RETURN_IF_ERROR(local_channel_->SendCleanupRequest(request, deadline));
    return std::vector<Fd>();
  }
  Deadline deadline(timeout_);
  absl::StatusOr<std::vector<Fd>> descriptors =
      local_channel_->SendRequest(std::move(request), response, deadline);
  if (!descriptors.ok()) KVKEEP_RETURN_IF_ERROR(CheckConnectionUsable());
  return descriptors;
}

absl::Status Connection::CallWithRetries(
    Deadline& deadline, int max_attempts,
    absl::FunctionRef<absl::Status(const RpcCall::Link&)> call_rpc) {
  RpcCall::Link link;
  for (int attempt = 1; attempt <= max_attempts; ++attempt) {
    KVKEEP_ASSIGN_OR_RETURN(link, GetLink(link, deadline));
    if (absl::Status status = call_rpc(link); !absl::IsUnavailable(status)) return status;
  }
  KVKEEP_RETURN_IF_ERROR(GetLink(link, deadline).status());
  return MakeServerLostError();
}

absl::Status Connection::CallUnaryRpc(const char* path, RpcPolicy policy,
                                      absl::Duration server_wait, const RpcCall::Message& request,
                                      RpcCall::Message& response) {
  // The server rejects a negative `server_wait` immediately.
  Deadline deadline(policy.timeout_factor * timeout_ + std::max(server_wait, absl::ZeroDuration()));
  return CallWithRetries(deadline, policy.max_attempts, [&](const RpcCall::Link& link) {
    const RpcCall::Ptr call = RpcCall::StartUnaryCall(endpoint_, link, path, request);
    return WaitForResponse(*call, response, deadline);
  });
}

absl::StatusOr<RpcCall::Ptr> Connection::TakeScheduleStream(const RpcCall::Link& failed_link,
                                                            Deadline& deadline) {
  if (failed_link == nullptr) {
    const absl::MutexLock lock(&streams_mutex_);
    if (!idle_streams_.empty()) {
      RpcCall::Ptr stream = std::move(idle_streams_.back());
      idle_streams_.pop_back();
      return stream;
    }
  }
  KVKEEP_ASSIGN_OR_RETURN(RpcCall::Link link, GetLink(failed_link, deadline));
  return RpcCall::StartStream(endpoint_, std::move(link), kSchedulePath);
}

void Connection::ReturnScheduleStream(RpcCall::Ptr stream) {
  const absl::MutexLock lock(&streams_mutex_);
  if (idle_streams_.size() < kMaxIdleStreams) idle_streams_.push_back(std::move(stream));
}

absl::Status Connection::ReadSequence(const v1::ReadSequenceRequest& request,
                                      ReadResponseHandler handle_response) {
  Deadline deadline(timeout_ + absl::Seconds(std::max(0.0, request.timeout_seconds())));
  return CallWithRetries(deadline, kMaxAttempts, [&](const RpcCall::Link& link) {
    const RpcCall::Ptr call = RpcCall::StartStream(endpoint_, link, kReadSequencePath);
    call->StartWrite(request, /*is_last=*/true);
    v1::ReadSequenceResponse response;
    for (bool is_first = true;; is_first = false) {
      call->StartRead();
      KVKEEP_RETURN_IF_ERROR(call->WaitForCompletion(deadline));
      if (call->finished()) return call->GetStatus();
      KVKEEP_RETURN_IF_ERROR(call->ParseResponse(response));
      KVKEEP_RETURN_IF_ERROR(handle_response(response, is_first));
      deadline.ResetTimeout();
    }
  });
}

absl::Status Connection::WriteSequence(
    absl::FunctionRef<absl::Status(WriteMessageSender)> send_messages,
    RpcCall::Ptr& abandoned_call) {
  Deadline deadline(timeout_);
  v1::WriteSequenceResponse response;
  absl::Status send_status;
  const auto call_rpc = [&](const RpcCall::Link& link) {
    RpcCall::Ptr call = RpcCall::StartStream(endpoint_, link, kWriteSequencePath);
    absl::Status wait_status;
    send_status = send_messages([&](const v1::WriteSequenceRequest& request) {
      deadline.ResetTimeout();
      call->StartWrite(request);
      wait_status = call->WaitForCompletion(deadline);
      return wait_status.ok() && !call->finished();
    });
    call->RequestFinish();
    if (wait_status.ok()) wait_status = call->WaitForCompletion(deadline);
    if (wait_status.ok()) return WaitForResponse(*call, response, deadline);
    abandoned_call = std::move(call);
    return wait_status;
  };
  const absl::Status status = CallWithRetries(deadline, /*max_attempts=*/1, call_rpc);
  KVKEEP_RETURN_IF_ERROR(send_status);
  return status.ok() ? ToStatus(response.refusal()) : status;
}

}  // namespace kvkeep::client
