// Launches a step's kernels in the worker's own process. Internal; not thread-safe.
#pragma once

#include "client/cpp/launcher.h"
#include "kernels/ops/named_arguments.h"

namespace kvkeep::client {

// Never queues work, sends a message or waits for the GPU.
class LocalLauncher final : public Launcher {
 public:
  explicit LocalLauncher(const PoolView& view) : view_(view) {}

  absl::Status BeginStep(const v1::Plan& /*plan*/, const PageOperations& operations,
                         const Tensor& error_flag, Stream stream) override {
    return view_.RunPageOperations(operations, error_flag, stream);
  }
  absl::Status LaunchAppend(const RopeAppendArgs& args, const AppendTarget& target) override {
    return LaunchKernel(args, target.stream);
  }
  absl::Status LaunchAppend(const MlaRopeAppendArgs& args, const AppendTarget& target) override {
    return LaunchKernel(args, target.stream);
  }

  bool HasQueuedWork() const override { return false; }
  absl::Status FlushWork(Stream /*stream*/) override { return absl::OkStatus(); }
  bool DiscardAppends() override { return false; }

 private:
  const PoolView& view_;
};

}  // namespace kvkeep::client
