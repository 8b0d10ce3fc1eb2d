#include "kernels/step/step_prologue_epilogue.h"

#include <atomic>

#include "kernels/base/status_macros.h"
#include "kernels/step/step_epilogue_impl.h"

namespace kvkeep {

#ifndef KVKEEP_WITH_CUDA
absl::Status LaunchStepPrologue(const UploadRange* /*ranges*/, int32_t /*range_count*/,
                                const int32_t* /*source_words*/, DeviceId device,
                                Stream /*stream*/) {
  return FailedPrecondition("cannot upload a plan to %s: kvkeep was built without CUDA",
                            GetName(device));
}
#endif

absl::Status LaunchStepEpilogue(const StepEpilogueArgs& args, [[maybe_unused]] DeviceId device,
                                [[maybe_unused]] Stream stream) {
#ifdef KVKEEP_WITH_CUDA
  if (device.is_cuda()) return LaunchStepEpilogueOnCuda(args, device, stream);
#endif
  ClearSlots(args, 0, 1);
  ReportErrorFlag(args, *args.error_flag, CheckMarkers(args, 0, 1));
  if (args.result_words != nullptr) std::atomic_ref(args.result_words[1]) = args.outcome;
  std::atomic_ref(*args.completion_counter) = args.completion_count;
  return absl::OkStatus();
}

}  // namespace kvkeep
