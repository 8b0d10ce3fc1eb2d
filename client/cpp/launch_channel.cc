#include "client/cpp/launch_channel.h"

#include <algorithm>

#include "client/cpp/tensor_owner_scope.h"

namespace kvkeep::client {
namespace {

// The timeout of a launch that cannot be abandoned. The keeper replaces an unresponsive server
// before this timeout expires.
constexpr absl::Duration kLaunchCompletionTimeout = absl::Minutes(10);

}  // namespace

LaunchChannel::~LaunchChannel() {
  for (AbandonedLaunch& launch : abandoned_launches_) {
    Deadline no_wait(absl::ZeroDuration());
    if (!connection_.is_in_forked_child() && WaitForKernels(*launch.call, no_wait).ok()) continue;
    std::ignore = std::make_unique<std::shared_ptr<void>>(launch.tensor_owner).release();
    // gRPC cannot be used in a forked child.
    if (connection_.is_in_forked_child()) std::ignore = launch.call.release();
  }
}

absl::StatusOr<std::shared_ptr<LaunchTickets>> LaunchChannel::GetTickets(Deadline& deadline) {
  KVKEEP_ASSIGN_OR_RETURN(const InterruptibleMutex::Lock lock,
                          tickets_mutex_.AcquireLock(deadline));
  tickets_mutex_.AssertHeld();
  if (tickets_requested_) return tickets_;
  v1::LocalRequest request;
  request.mutable_launch_tickets();
  v1::LocalResponse response;
  const absl::StatusOr<std::vector<Fd>> descriptors =
      connection_.SendLocalRequest(request, response);
  if (!absl::IsInvalidArgument(descriptors.status())) {
    KVKEEP_RETURN_IF_ERROR(descriptors.status());
    if (descriptors->size() != 1) {
      return Internal("the daemon sent %d launch ticket descriptors, expected 1",
                      descriptors->size());
    }
    KVKEEP_ASSIGN_OR_RETURN(tickets_, LaunchTickets::MapPage(descriptors->front()));
  }
  tickets_requested_ = true;
  return tickets_;
}

absl::Status LaunchChannel::MapTickets() {
  Deadline deadline(connection_.timeout());
  return GetTickets(deadline).status();
}

absl::Status LaunchChannel::WaitForKernels(RpcCall& call, Deadline& deadline) {
  KVKEEP_RETURN_IF_ERROR(call.WaitForCompletion(deadline));
  if (!absl::IsUnavailable(call.GetStatus())) return absl::OkStatus();
  // The old server has exited once a new server responds, or once there is no daemon.
  absl::Status status = connection_.GetLink(call.link(), deadline).status();
  return absl::IsCancelled(status) || absl::IsDeadlineExceeded(status) ? status : absl::OkStatus();
}

absl::Status LaunchChannel::SendLaunch(v1::LaunchRequest& request, const LaunchMemory& memory,
                                       bool& abandoned) {
  KVKEEP_RETURN_IF_ERROR(connection_.CheckConnectionUsable());
  Deadline deadline(connection_.timeout());
  KVKEEP_ASSIGN_OR_RETURN(const std::shared_ptr<LaunchTickets> tickets, GetTickets(deadline));
  RpcCall::Link link;
  for (int attempt = 1; attempt <= kMaxAttempts; ++attempt) {
    KVKEEP_ASSIGN_OR_RETURN(link, connection_.GetLink(link, deadline));
    if (tickets != nullptr) request.set_ticket(tickets->IssueTicket());
    RpcCall::Ptr call = RpcCall::StartUnaryCall(connection_.endpoint(), link, kLaunchPath, request);
    absl::Status wait_status = call->WaitForCompletion(deadline);
    const bool started = tickets == nullptr || !tickets->ClaimTicket(request.ticket());
    if (!started) KVKEEP_RETURN_IF_ERROR(wait_status);
    if (started && wait_status.ok()) wait_status = WaitForKernels(*call, deadline);

    if (!wait_status.ok()) {
      std::shared_ptr<void> tensor_owner = TensorOwnerScope::RequestOwner();
      abandoned = true;
      if (memory.writes_ipc_memory && tensor_owner == nullptr) {
        const InterruptScope uninterruptible(nullptr);
        Deadline completion(kLaunchCompletionTimeout);
        abandoned = !WaitForKernels(*call, completion).ok();
        if (abandoned) wait_status = absl::DataLossError(wait_status.message());
      }
      if (abandoned) {
        AddAbandonedLaunch({std::move(call), memory, std::move(tensor_owner)});
        return AnnotateStatus(wait_status,
                              "the launch has started and may still write its outputs");
      }
    }
    if (absl::Status status = call->GetStatus(); !absl::IsUnavailable(status)) return status;
    KVKEEP_RETURN_IF_ERROR(wait_status);
    // A started launch outside a step is not retried: kernels rotate in place, and the daemon
    // detects a duplicate only within a step.
    if (started && request.step().number() == 0) break;
  }
  KVKEEP_RETURN_IF_ERROR(connection_.GetLink(link, deadline).status());
  return connection_.MakeServerLostError();
}

void LaunchChannel::AddAbandonedLaunch(AbandonedLaunch launch) {
  const absl::MutexLock lock(&mutex_);
  abandoned_launches_.push_back(std::move(launch));
  ++abandoned_count_;
}

absl::Status LaunchChannel::WaitForAbandonedLaunches() {
  if (abandoned_count_ == 0) return absl::OkStatus();
  KVKEEP_RETURN_IF_ERROR(connection_.CheckConnectionUsable());
  std::vector<AbandonedLaunch> launches;  // Destroyed last: a tensor owner may call the library.
  Deadline deadline(connection_.timeout());
  KVKEEP_ASSIGN_OR_RETURN(const InterruptibleMutex::Lock wait_lock,
                          wait_mutex_.AcquireLock(deadline));
  {
    const absl::MutexLock lock(&mutex_);
    launches.swap(abandoned_launches_);
  }
  bool wrote_caller_memory = false;
  for (AbandonedLaunch& launch : launches) {
    if (const absl::Status status = WaitForKernels(*launch.call, deadline); !status.ok()) {
      const absl::MutexLock lock(&mutex_);
      std::ranges::move(launches, std::back_inserter(abandoned_launches_));
      return AnnotateStatus(status, "an interrupted launch is still running");
    }
    wrote_caller_memory |= launch.memory.writes_buffers || launch.memory.writes_ipc_memory;
  }
  abandoned_count_ -= std::ssize(launches);
  if (!wrote_caller_memory) return absl::OkStatus();
  return absl::AbortedError(
      "an interrupted launch has finished, and may have overwritten values stored in its output "
      "tensors since the interruption; store them again and retry this call");
}

}  // namespace kvkeep::client
