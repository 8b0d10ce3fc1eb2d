// The parts of the step epilogue that are compiled for both the CPU and the GPU.
#pragma once

#include <cstdint>

#include "kernels/ops/internal/host_device.h"
#include "kernels/step/step_prologue_epilogue.h"
#include "kernels/step/write_markers.h"

namespace kvkeep {

// Resets columns `first`, `first + stride`, ... of every group's slots to -1.
KVKEEP_HD void ClearSlots(const StepEpilogueArgs& args, int32_t first, int32_t stride) {
  for (int32_t group = 0; group < args.group_count; ++group) {
    for (int32_t i = first; i < args.token_count; i += stride) {
      args.slots[group * args.slot_stride + i] = -1;
    }
  }
}

// A marker fault's rank is (fault << kMarkerLayerBits | layer), so the minimum rank identifies the
// most severe fault and the first layer that has it.
inline constexpr uint32_t kNoMarkerFault = ~0U;
inline constexpr int kMarkerLayerBits = 24;

// Checks and clears markers `first`, `first + stride`, ... and returns their minimum fault rank.
KVKEEP_HD uint32_t CheckMarkers(const StepEpilogueArgs& args, int32_t first, int32_t stride) {
  uint32_t rank = kNoMarkerFault;
  for (int32_t layer = first; layer < args.marker_count; layer += stride) {
    const ops::Fault fault =
        CheckWriteMarker(args.markers[layer], args.token_count, args.applies_rope);
    args.markers[layer] = 0;
    if (fault == ops::Fault::kNone) continue;
    rank = ops::Min(rank, static_cast<uint32_t>(fault) << kMarkerLayerBits | layer);
  }
  return rank;
}

// Writes the kernel error `flag` (the value of `args.error_flag`), or else the marker fault of rank
// `marker_rank`, to `args.result_words`. Returns whether there was an error.
KVKEEP_HD bool ReportErrorFlag(const StepEpilogueArgs& args, int32_t flag, uint32_t marker_rank) {
  if (flag != 0) {
    *args.error_flag = 0;
  } else if (marker_rank != kNoMarkerFault && args.checks_markers) {
    flag = ops::EncodeFault(static_cast<ops::Fault>(marker_rank >> kMarkerLayerBits),
                            marker_rank & ((1U << kMarkerLayerBits) - 1));
  }
  if (flag != 0 && args.result_words != nullptr) args.result_words[0] = flag;
  return flag != 0;
}

absl::Status LaunchStepEpilogueOnCuda(const StepEpilogueArgs& args, DeviceId device, Stream stream);

}  // namespace kvkeep
