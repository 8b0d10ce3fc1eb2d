// The interface through which a Worker runs the kernels of a step. Internal; not thread-safe.
#pragma once

#include <cstdint>

#include "absl/status/status.h"
#include "kernels/step/pool_view.h"
#include "kvkeep/v1/local.pb.h"

namespace kvkeep::client {

// The arguments that all appends share.
struct AppendTarget {
  int32_t layer = 0;
  bool skips_rope = false;
  Stream stream;
};

// An implementation may queue work until FlushWork. Arguments are already bound to the pool.
class Launcher {
 public:
  virtual ~Launcher() = default;

  // Begins a step, and launches or queues its page copies, row moves and zeroing.
  virtual absl::Status BeginStep(const v1::Plan& plan, const PageOperations& operations,
                                 const Tensor& error_flag, Stream stream) = 0;
  // Launches or queues one layer's append. The tensors must stay valid while it is queued.
  virtual absl::Status LaunchAppend(const RopeAppendArgs& args, const AppendTarget& target) = 0;
  virtual absl::Status LaunchAppend(const MlaRopeAppendArgs& args, const AppendTarget& target) = 0;

  virtual bool HasQueuedWork() const = 0;
  // Runs the queued work after the work on `stream`, and empties the queue even on error.
  virtual absl::Status FlushWork(Stream stream) = 0;
  // Discards the queued appends. Returns whether any append was queued.
  virtual bool DiscardAppends() = 0;
};

}  // namespace kvkeep::client
