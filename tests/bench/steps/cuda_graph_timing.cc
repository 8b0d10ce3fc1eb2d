#include "tests/bench/steps/cuda_graph_timing.h"

#ifdef KVKEEP_WITH_CUDA

#include "absl/cleanup/cleanup.h"
#include "kernels/device/cuda_call.h"

namespace kvkeep {
namespace {

cudaStream_t ToCudaStream(Stream stream) { return static_cast<cudaStream_t>(stream.handle); }

}  // namespace

absl::StatusOr<DeviceResource> CaptureGraph(Stream stream, StreamWork work) {
  KVKEEP_RETURN_IF_ERROR(
      KVKEEP_CUDA_CALL(cudaStreamBeginCapture, ToCudaStream(stream), cudaStreamCaptureModeGlobal));
  absl::Status status = work();
  cudaGraph_t graph = nullptr;
  status.Update(KVKEEP_CUDA_CALL(cudaStreamEndCapture, ToCudaStream(stream), &graph));
  const absl::Cleanup destroy = [graph] { cudaGraphDestroy(graph); };
  KVKEEP_RETURN_IF_ERROR(status);
  cudaGraphExec_t executable_graph = nullptr;
  KVKEEP_RETURN_IF_ERROR(KVKEEP_CUDA_CALL(cudaGraphInstantiate, &executable_graph, graph));
  return DeviceResource(executable_graph, 0,
                        [](void* p) { cudaGraphExecDestroy(static_cast<cudaGraphExec_t>(p)); });
}

absl::Status LaunchGraph(const DeviceResource& graph, Stream stream) {
  return KVKEEP_CUDA_CALL(cudaGraphLaunch, static_cast<cudaGraphExec_t>(graph.data()),
                          ToCudaStream(stream));
}

absl::StatusOr<double> TimeOnGpu(Stream stream, StreamWork work) {
  std::array<cudaEvent_t, 2> events = {};
  const absl::Cleanup destroy = [&] {
    for (cudaEvent_t event : events) cudaEventDestroy(event);
  };
  for (cudaEvent_t& event : events) {
    KVKEEP_RETURN_IF_ERROR(KVKEEP_CUDA_CALL(cudaEventCreate, &event));
  }
  KVKEEP_RETURN_IF_ERROR(KVKEEP_CUDA_CALL(cudaEventRecord, events[0], ToCudaStream(stream)));
  KVKEEP_RETURN_IF_ERROR(work());
  KVKEEP_RETURN_IF_ERROR(KVKEEP_CUDA_CALL(cudaEventRecord, events[1], ToCudaStream(stream)));
  KVKEEP_RETURN_IF_ERROR(KVKEEP_CUDA_CALL(cudaEventSynchronize, events[1]));
  float milliseconds = 0;
  KVKEEP_RETURN_IF_ERROR(
      KVKEEP_CUDA_CALL(cudaEventElapsedTime, &milliseconds, events[0], events[1]));
  return milliseconds * 1e3;
}

}  // namespace kvkeep

#else

namespace kvkeep {
namespace {

absl::Status MakeNoCudaError() {
  return absl::UnimplementedError("CUDA graphs and events require a build with KVKEEP_CUDA=ON");
}

}  // namespace

absl::StatusOr<DeviceResource> CaptureGraph(Stream /*stream*/, StreamWork /*work*/) {
  return MakeNoCudaError();
}
absl::Status LaunchGraph(const DeviceResource& /*graph*/, Stream /*stream*/) {
  return MakeNoCudaError();
}
absl::StatusOr<double> TimeOnGpu(Stream /*stream*/, StreamWork /*work*/) {
  return MakeNoCudaError();
}

}  // namespace kvkeep

#endif
