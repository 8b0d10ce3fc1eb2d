// Builds one launch request from kernel arguments, and shares their tensors with the daemon.
// Internal; not thread-safe.
#pragma once

#include <cstdint>
#include <vector>

#include "client/cpp/client_impl.h"
#include "kernels/ops/named_arguments.h"

namespace kvkeep::client {

class LaunchRequest {
 public:
  // Creates a request whose operations supply all of their own tensors.
  LaunchRequest() = default;
  // Creates a request whose operations take the cache and the indices from a step.
  explicit LaunchRequest(const v1::StepTarget& step) { *request_.mutable_step() = step; }

  // Adds a kernel launch. The tensors of `args` must remain valid until SendToDaemon returns.
  template <typename Args>
  v1::Operation& AddOperation(Args args);

  // Synchronizes `stream`, sends the request and waits for its kernels. `stream` belongs to the GPU
  // of the tensors or, if none is on a GPU, to `device_id`. Call it at most once.
  absl::Status SendToDaemon(ClientImpl& client, Stream stream, DeviceId device_id = {});

 private:
  struct TensorArgument {
    Tensor tensor;
    bool is_written;
    v1::SharedTensor* message;
    int64_t extent_bytes = 0;
  };
  // A range of the caller's memory, and the offset of its copy in the staging buffer.
  struct StagedRegion {
    const char* begin;
    const char* end;
    int64_t offset;
  };

  void AddTensor(const Tensor& tensor, bool is_written, v1::Argument& argument);
  // Shares each tensor that the daemon can access without a staging buffer. Returns the remaining
  // tensors, in address order.
  absl::StatusOr<std::vector<TensorArgument*>> ShareTensorsInPlace(BufferRegistry& buffers,
                                                                   Device& device);
  // Assigns each of `tensors` an offset in the staging buffer. Overlapping tensors, such as slices
  // of one packed tensor, share a region so that their copies overlap too.
  static std::vector<StagedRegion> AssignStagingOffsets(absl::Span<TensorArgument* const> tensors);
  // Copies `tensors` to a staging buffer, sends the request, and copies the outputs back.
  absl::Status SendWithStaging(ClientImpl& client, Device& device, Stream stream,
                               absl::Span<TensorArgument* const> tensors);

  v1::LaunchRequest request_;
  std::vector<TensorArgument> tensors_;
  LaunchMemory memory_;
};

}  // namespace kvkeep::client
