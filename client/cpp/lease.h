// Keeps a TCP client open by sending heartbeats, and closes it on destruction. Internal.
#pragma once

#include <grpcpp/channel.h>

#include <cstdint>
#include <memory>
#include <thread>

#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"
#include "absl/time/time.h"
#include "client/cpp/endpoint.h"
#include "kvkeep/v1/scheduler.grpc.pb.h"

namespace kvkeep::client {

class Lease {
 public:
  // Starts the heartbeat thread. `endpoint` must outlive the lease. Heartbeats rely on the
  // channel's automatic reconnection, so that no other call can delay them.
  static absl::StatusOr<std::unique_ptr<Lease>> Create(
      const Endpoint& endpoint, const std::shared_ptr<grpc::Channel>& channel, uint64_t client_id,
      absl::Duration duration);
  ~Lease();

 private:
  Lease(const Endpoint& endpoint, const std::shared_ptr<grpc::Channel>& channel, uint64_t client_id)
      : endpoint_(endpoint), scheduler_stub_(channel), client_id_(client_id) {}

  std::unique_ptr<grpc::ClientContext> MakeContext(absl::Duration timeout) const;
  // Waits for `period`, then sends one heartbeat. Returns false if the client has been closed.
  bool SendHeartbeat(absl::Duration period) ABSL_LOCKS_EXCLUDED(mutex_);

  const Endpoint& endpoint_;
  v1::SchedulerService::Stub scheduler_stub_;
  const uint64_t client_id_;
  absl::Mutex mutex_;
  bool stopping_ ABSL_GUARDED_BY(mutex_) = false;
  std::shared_ptr<grpc::ClientContext> heartbeat_context_ ABSL_GUARDED_BY(mutex_);
  std::thread thread_;
};

}  // namespace kvkeep::client
