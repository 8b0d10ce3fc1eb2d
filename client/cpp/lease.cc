#include "client/cpp/lease.h"

#include <grpcpp/channel.h>

#include "absl/time/clock.h"
#include "kernels/base/thread.h"

namespace kvkeep::client {
namespace {

constexpr absl::Duration kHeartbeatTimeout = absl::Seconds(30);
// If CloseClient fails, the lease expires instead.
constexpr absl::Duration kCloseClientTimeout = absl::Seconds(1);

}  // namespace

absl::StatusOr<std::unique_ptr<Lease>> Lease::Create(const Endpoint& endpoint,
                                                     const std::shared_ptr<grpc::Channel>& channel,
                                                     uint64_t client_id, absl::Duration duration) {
  std::unique_ptr<Lease> lease(new Lease(endpoint, channel, client_id));
  KVKEEP_ASSIGN_OR_RETURN(lease->thread_, StartThread([self = lease.get(), duration] {
                            while (self->SendHeartbeat(duration / 5)) {
                            }
                          }));
  return lease;
}

Lease::~Lease() {
  {
    const absl::MutexLock lock(&mutex_);
    stopping_ = true;
    if (heartbeat_context_ != nullptr) heartbeat_context_->TryCancel();
  }
  if (thread_.joinable()) thread_.join();
  v1::CloseClientRequest request;
  request.set_client(client_id_);
  v1::CloseClientResponse response;
  scheduler_stub_.CloseClient(MakeContext(kCloseClientTimeout).get(), request, &response);
}

std::unique_ptr<grpc::ClientContext> Lease::MakeContext(absl::Duration timeout) const {
  auto context = std::make_unique<grpc::ClientContext>();
  endpoint_.AddAuthorization(*context);
  context->set_deadline(absl::ToChronoTime(absl::Now() + timeout));
  return context;
}

bool Lease::SendHeartbeat(absl::Duration period) {
  std::shared_ptr<grpc::ClientContext> context;
  {
    const absl::MutexLock lock(&mutex_);
    if (mutex_.AwaitWithTimeout(absl::Condition(&stopping_), period)) return false;
    context = heartbeat_context_ = MakeContext(kHeartbeatTimeout);
    context->set_wait_for_ready(true);
  }
  v1::ScheduleOnceRequest request;
  request.mutable_request()->set_client(client_id_);
  v1::ScheduleOnceResponse response;
  scheduler_stub_.ScheduleOnce(context.get(), request, &response);
  return !response.response().has_refusal();
}

}  // namespace kvkeep::client
