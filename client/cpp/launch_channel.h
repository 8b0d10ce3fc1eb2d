// Sends one client's launches to the daemon. Internal; thread-safe.
//
// If a call times out or is interrupted before the daemon has claimed the launch's ticket, the
// launch never runs. After the claim the kernels cannot be stopped, so the launch is abandoned: the
// call returns, and this class keeps the launch's memory allocated until the kernels finish.
#pragma once

#include <atomic>
#include <cstdint>
#include <memory>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"
#include "client/cpp/connection.h"
#include "kvkeep/v1/compute.pb.h"
#include "proto/cpp/launch_tickets.h"

namespace kvkeep::client {

// The memory that the daemon accesses during one launch.
struct LaunchMemory {
  bool writes_buffers = false;     // An output is in a buffer from Client::CreateBuffer.
  bool writes_ipc_memory = false;  // An output is in the caller's cudaMalloc memory.
  std::shared_ptr<void> staging;   // Owns the staging buffer, if there is one.
};

class LaunchChannel {
 public:
  // `connection` must be local, and must outlive this object.
  explicit LaunchChannel(Connection& connection) : connection_(connection) {}
  // Does not block. Leaks the tensor owners of abandoned launches that may still be running.
  ~LaunchChannel();

  // Maps the launch tickets in advance, so that no step waits for the keeper's response.
  absl::Status MapTickets();

  // Sets the ticket of `request`, sends it, and returns the launch's status. Sets `abandoned` if
  // the daemon may still access `memory` on return.
  absl::Status SendLaunch(v1::LaunchRequest& request, const LaunchMemory& memory, bool& abandoned);

  // Blocks until all abandoned launches have finished. Call it before a step or a launch reads the
  // caller's tensors. Returns kAborted, once, if such a launch wrote directly to the caller's
  // tensors, because it may have overwritten values that the caller stored after the interruption.
  absl::Status WaitForAbandonedLaunches() ABSL_LOCKS_EXCLUDED(mutex_);

 private:
  struct AbandonedLaunch {
    RpcCall::Ptr call;
    LaunchMemory memory;
    std::shared_ptr<void> tensor_owner;
  };

  // Returns null if the daemon's release has no launch tickets.
  absl::StatusOr<std::shared_ptr<LaunchTickets>> GetTickets(Deadline& deadline);
  // Returns OK once the daemon no longer accesses the tensors of `call`, or the deadline's error.
  absl::Status WaitForKernels(RpcCall& call, Deadline& deadline);
  void AddAbandonedLaunch(AbandonedLaunch launch) ABSL_LOCKS_EXCLUDED(mutex_);

  Connection& connection_;

  InterruptibleMutex tickets_mutex_;
  bool tickets_requested_ ABSL_GUARDED_BY(tickets_mutex_) = false;
  std::shared_ptr<LaunchTickets> tickets_ ABSL_GUARDED_BY(tickets_mutex_);

  InterruptibleMutex wait_mutex_
      ABSL_ACQUIRED_BEFORE(mutex_);  // Serializes WaitForAbandonedLaunches.
  // The number of abandoned launches, including the launch that WaitForAbandonedLaunches has
  // dequeued and is waiting for.
  std::atomic<int> abandoned_count_ = 0;
  absl::Mutex mutex_;
  std::vector<AbandonedLaunch> abandoned_launches_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace kvkeep::client
