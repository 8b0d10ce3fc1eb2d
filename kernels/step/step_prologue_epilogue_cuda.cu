#include "kernels/device/cuda_call.h"
#include "kernels/step/step_epilogue_impl.h"

namespace kvkeep {
namespace {

constexpr int kStepBlockThreads = 256;
constexpr int kWarpThreads = 32;

// Each thread block copies one range.
__global__ void StepPrologueKernel(const UploadRange* ranges, const int32_t* source_words) {
  const UploadRange range = ranges[blockIdx.x];
  int32_t values[UploadRange::kMaxWords / kStepBlockThreads];
  // All loads are issued before the first store, because each load crosses PCIe.
#pragma unroll
  for (int i = 0; i < UploadRange::kMaxWords / kStepBlockThreads; ++i) {
    const int word = i * kStepBlockThreads + threadIdx.x;
    if (word < range.word_count) values[i] = source_words[range.source_index + word];
  }
#pragma unroll
  for (int i = 0; i < UploadRange::kMaxWords / kStepBlockThreads; ++i) {
    const int word = i * kStepBlockThreads + threadIdx.x;
    if (word < range.word_count) range.destination[word] = values[i];
  }
  // A programmatic dependent launch may start as soon as this grid exits, and it reads the plan
  // without waiting for this grid's memory flush.
  __threadfence();
}

__global__ void StepEpilogueKernel(const StepEpilogueArgs args) {
  ClearSlots(args, threadIdx.x, kStepBlockThreads);
  if (threadIdx.x >= kWarpThreads) return;
  // The flag is loaded first, so that its latency overlaps that of the markers' loads.
  const int32_t flag = *args.error_flag;
  const uint32_t marker_rank =
      __reduce_min_sync(~0U, CheckMarkers(args, threadIdx.x, kWarpThreads));
  if (threadIdx.x != 0) return;
  if (ReportErrorFlag(args, flag, marker_rank)) __threadfence_system();
  if (args.result_words != nullptr) args.result_words[1] = args.outcome;
  *args.completion_counter = args.completion_count;
}

}  // namespace

absl::Status LaunchStepPrologue(const UploadRange* ranges, int32_t range_count,
                                const int32_t* source_words, DeviceId device, Stream stream) {
  if (range_count == 0) return absl::OkStatus();
  const ScopedCudaDevice current(device.index);
  StepPrologueKernel<<<range_count, kStepBlockThreads, 0,
                       static_cast<cudaStream_t>(stream.handle)>>>(ranges, source_words);
  return ConvertCudaResult(cudaGetLastError(), "launching StepPrologueKernel");
}

absl::Status LaunchStepEpilogueOnCuda(const StepEpilogueArgs& args, DeviceId device,
                                      Stream stream) {
  const ScopedCudaDevice current(device.index);
  StepEpilogueKernel<<<1, kStepBlockThreads, 0, static_cast<cudaStream_t>(stream.handle)>>>(args);
  return ConvertCudaResult(cudaGetLastError(), "launching StepEpilogueKernel");
}

}  // namespace kvkeep
