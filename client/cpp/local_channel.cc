#include "client/cpp/local_channel.h"

#include <poll.h>
#include <sys/socket.h>

#include "kernels/base/thread.h"
#include "proto/cpp/conversions.h"
#include "proto/cpp/local_socket.h"
#include "proto/cpp/plan_ring.h"

namespace kvkeep::client {
namespace {

v1::LocalRequest MakeDetachRequest(uint64_t worker_id) {
  v1::LocalRequest request;
  request.mutable_detach()->set_worker(worker_id);
  return request;
}

}  // namespace

absl::StatusOr<std::shared_ptr<LocalChannel>> LocalChannel::Open(const Endpoint& endpoint,
                                                                 Deadline& deadline) {
  // Until the hello request is processed, the socket closes if the server that accepted it exits.
  for (int attempt = 1; attempt <= kMaxAttempts; ++attempt) {
    KVKEEP_ASSIGN_OR_RETURN(const Fd pid_fd, OpenSelfPidFd());
    KVKEEP_ASSIGN_OR_RETURN(Fd socket, endpoint.DialLocalSocket());
    auto channel = std::make_shared<LocalChannel>(endpoint, std::move(socket));
    v1::LocalRequest request;
    request.mutable_hello()->set_ring_version(PlanRing::kVersion);
    v1::LocalResponse response;
    KVKEEP_ASSIGN_OR_RETURN(const InterruptibleMutex::Lock lock,
                            channel->call_mutex_.AcquireLock(deadline));
    channel->call_mutex_.AssertHeld();
    const absl::Status status =
        channel->ExchangePackets(request, response, {pid_fd.get()}, deadline).status();
    channel->client_id_ = response.client();
    if (status.ok()) return channel;
    if (!absl::IsUnavailable(status) || !HasHungUp(channel->socket_)) return status;
  }
  return endpoint.MakeRejectedError();
}

absl::Status LocalChannel::MakeDisconnectedError() const {
  return endpoint_.MakeUnavailableError("has stopped, or has released this client");
}

absl::Status LocalChannel::CheckSocketConnected() const {
  return HasHungUp(socket_) ? MakeDisconnectedError() : absl::OkStatus();
}

void LocalChannel::DiscardStaleResponse(v1::LocalResponse& response) {
  if (response.has_worker()) EnqueueCleanup(MakeDetachRequest(response.worker().id()));
  response.Clear();
}

absl::StatusOr<std::vector<Fd>> LocalChannel::ExchangePackets(v1::LocalRequest& request,
                                                              v1::LocalResponse& response,
                                                              absl::Span<const int> descriptors,
                                                              Deadline& deadline) {
  request.set_number(++last_request_number_);
  // Packets that are already queued are restart notices, or responses to abandoned requests.
  while (PollSocket(socket_, POLLIN, absl::ZeroDuration()) &&
         ReceivePacket(socket_, response).ok()) {
    DiscardStaleResponse(response);
  }
  for (int attempt = 1; attempt <= kMaxAttempts; ++attempt) {
    KVKEEP_RETURN_IF_ERROR(WaitForSocket(socket_, POLLOUT, deadline));
    if (!SendPacket(socket_, request, descriptors).ok()) return MakeDisconnectedError();
    for (bool server_replaced = false; !server_replaced;) {
      KVKEEP_RETURN_IF_ERROR(WaitForSocket(socket_, POLLIN, deadline));
      absl::StatusOr<std::vector<Fd>> received = ReceivePacket(socket_, response);
      if (absl::IsUnavailable(received.status())) return MakeDisconnectedError();
      if (response.number() == request.number()) {
        if (received.ok()) KVKEEP_RETURN_IF_ERROR(ToStatus(response.code(), response.message()));
        return received;
      }
      server_replaced = response.number() == 0;
      if (server_replaced) KVKEEP_RETURN_IF_ERROR(received.status());
      DiscardStaleResponse(response);
    }
  }
  return endpoint_.MakeUnavailableError(absl::StrFormat(
      "restarted its server during each of %d attempts of a local request", kMaxAttempts));
}

absl::StatusOr<std::vector<Fd>> LocalChannel::SendRequest(v1::LocalRequest request,
                                                          v1::LocalResponse& response,
                                                          Deadline& deadline) {
  KVKEEP_ASSIGN_OR_RETURN(const InterruptibleMutex::Lock lock, call_mutex_.AcquireLock(deadline));
  call_mutex_.AssertHeld();
  absl::StatusOr<std::vector<Fd>> descriptors = ExchangePackets(request, response, {}, deadline);
  // Detaching worker 0 has no effect, but its exchange receives the late response to the attach.
  if (request.has_attach() && response.number() != request.number()) {
    EnqueueCleanup(MakeDetachRequest(/*worker_id=*/0));
  }
  return descriptors;
}

absl::Status LocalChannel::SendCleanupRequest(const v1::LocalRequest& request, Deadline& deadline) {
  const bool has_backlog = [&] {
    const absl::MutexLock lock(&mutex_);
    return thread_running_;
  }();
  if (!has_backlog || InterruptScope::IsActive()) {
    v1::LocalResponse response;
    const absl::Status status = SendRequest(request, response, deadline).status();
    if (response.number() != 0 || absl::IsUnavailable(status)) return status;
  }
  EnqueueCleanup(request);
  return absl::OkStatus();
}

void LocalChannel::EnqueueCleanup(const v1::LocalRequest& request) {
  const absl::MutexLock lock(&mutex_);
  cleanup_queue_.push_back(request);
  if (thread_running_) return;
  // If no thread can be started, the next EnqueueCleanup tries again.
  absl::StatusOr<std::thread> thread =
      StartThread([self = shared_from_this()] { self->SendQueuedCleanups(); });
  thread_running_ = thread.ok();
  if (thread.ok()) thread->detach();
}

void LocalChannel::SendQueuedCleanups() {
  const InterruptScope interrupt_on_shutdown([this] { return shut_down_.load(); });
  while (true) {
    v1::LocalRequest request;
    {
      const absl::MutexLock lock(&mutex_);
      thread_running_ = !cleanup_queue_.empty() && !shut_down_;
      if (!thread_running_) return;
      request = std::move(cleanup_queue_.front());
      cleanup_queue_.pop_front();
    }
    v1::LocalResponse response;
    Deadline deadline(absl::InfiniteDuration());
    SendRequest(std::move(request), response, deadline).IgnoreError();
  }
}

void LocalChannel::ShutDownSocket() {
  shut_down_ = true;
  shutdown(socket_.get(), SHUT_WR);
}

absl::Status LocalChannel::WaitForHangup(Deadline& deadline) {
  KVKEEP_ASSIGN_OR_RETURN(const InterruptibleMutex::Lock lock, call_mutex_.AcquireLock(deadline));
  v1::LocalResponse stale_response;
  do {
    KVKEEP_RETURN_IF_ERROR(WaitForSocket(socket_, POLLIN, deadline));
  } while (ReceivePacket(socket_, stale_response).ok());
  return absl::OkStatus();
}

}  // namespace kvkeep::client
