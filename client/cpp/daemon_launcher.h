// Launches a step's kernels in the daemon. Internal; not thread-safe.
#pragma once

#include <cstdint>
#include <optional>

#include "client/cpp/launch_request.h"
#include "client/cpp/launcher.h"
#include "client/cpp/pool_impl.h"
#include "client/cpp/worker_memory.h"

namespace kvkeep::client {

// Queues appends in one request, which FlushWork sends. The daemon runs a step's page operations
// with the step's first request.
class DaemonLauncher final : public Launcher {
 public:
  // `pool` and `memory` must outlive the launcher.
  DaemonLauncher(PoolImpl& pool, uint64_t worker_id, WorkerMemory& memory);

  absl::Status BeginStep(const v1::Plan& plan, const PageOperations& operations,
                         const Tensor& error_flag, Stream stream) override;
  absl::Status LaunchAppend(const RopeAppendArgs& args, const AppendTarget& target) override;
  absl::Status LaunchAppend(const MlaRopeAppendArgs& args, const AppendTarget& target) override;

  bool HasQueuedWork() const override { return request_ || has_page_operations_; }
  absl::Status FlushWork(Stream stream) override;
  bool DiscardAppends() override;

 private:
  LaunchRequest& GetOrCreateRequest();
  template <typename Args>
  absl::Status QueueAppend(const Args& args, const AppendTarget& target);

  ClientImpl& client_;
  WorkerMemory& memory_;
  v1::StepTarget step_target_;  // `step_target_.number()` counts the current step's requests.
  bool has_page_operations_ = false;
  std::optional<LaunchRequest> request_;
};

}  // namespace kvkeep::client
