// Runs a kvkeepd in a temporary runtime directory, for the demo, tests and benchmarks.
#pragma once

#include <sys/types.h>

#include <memory>
#include <string>

#include "absl/status/statusor.h"
#include "kernels/base/tensor.h"

namespace kvkeep {

class DaemonProcess {
 public:
  // Starts $KVKEEP_BIN/kvkeepd, or the build's kvkeepd, and blocks until it is serving.
  static absl::StatusOr<std::unique_ptr<DaemonProcess>> Start(DeviceId device);
  // Stops the daemon, and removes its runtime directory.
  ~DaemonProcess();

  const std::string& runtime_dir() const { return runtime_dir_; }
  pid_t pid() const { return pid_; }  // The pid of the keeper.

 private:
  DaemonProcess() = default;

  std::string runtime_dir_;
  pid_t pid_ = 0;
};

}  // namespace kvkeep
