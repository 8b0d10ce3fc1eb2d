// The auxiliary outputs of an MLA generation launch; see MlaAttentionSetup.
#pragma once

#include "kernels/ops/internal/addressing.h"

namespace kvkeep::ops {

// A validated Scale, which evaluates to `*address`, or to `value` if `address` is null.
struct ScaleRef {
  KVKEEP_HD float LoadScale() const { return address != nullptr ? *address : value; }

  const float* address = nullptr;
  float value = 1;
};

struct MlaSetupParams {
  uint32_t heads = 0;
  int32_t* cu_q_seqlens = nullptr;
  int32_t* cu_kv_seqlens = nullptr;
  int32_t* tile_counter = nullptr;
  float* bmm1_scale = nullptr;
  float* bmm2_scale = nullptr;
  ScaleRef dequant_q;
  ScaleRef dequant_kv;
  ScaleRef out_scale;
  float softmax_scale = 1;
};

KVKEEP_HD void WriteSetupScalars(const MlaSetupParams& setup) {
  const float dequant_kv = setup.dequant_kv.LoadScale();
  const float bmm1 = setup.dequant_q.LoadScale() * dequant_kv * setup.softmax_scale;
  const float bmm2 = setup.out_scale.LoadScale() * dequant_kv;
  if (setup.tile_counter != nullptr) *setup.tile_counter = 0;
  if (setup.bmm1_scale != nullptr) {
    setup.bmm1_scale[0] = bmm1;
    setup.bmm1_scale[1] = bmm1 * 1.44269504F;
  }
  if (setup.bmm2_scale != nullptr) *setup.bmm2_scale = bmm2;
}

// Returns the length that `sequence` adds to `cu_kv_seqlens`. An invalid length returns kMaxCount,
// which makes every later sum invalid.
KVKEEP_HD int64_t GetSetupLength(const Batch& batch, uint32_t sequence) {
  if (!batch.lengths || sequence >= batch.sequence_count) return 0;
  const int64_t length = batch.lengths[sequence];
  return IsInRange(length, kMaxCount) ? length : kMaxCount;
}

// Writes entry `sequence`, from 0 to batch.sequence_count, of both cumulative sums.
KVKEEP_HD void WriteSetupSums(const MlaSetupParams& setup, const Batch& batch, uint32_t sequence,
                              int64_t lengths_before, int32_t* error_flag) {
  const auto write_sum = [&](int32_t* sums, uint64_t count, uint32_t factor) {
    if (sums == nullptr) return;
    if (count >= kMaxCount || count * factor >= kMaxCount) {
      ReportFault(error_flag, Fault::kLength, sequence);
    } else {
      sums[sequence] = static_cast<int32_t>(count * factor);
    }
  };
  const Indices& starts = batch.query_starts;
  write_sum(setup.cu_q_seqlens,
            starts ? static_cast<uint64_t>(starts[sequence]) - starts[0]
                   : uint64_t{sequence} * batch.new_tokens,
            setup.heads);
  write_sum(setup.cu_kv_seqlens, lengths_before, 1);
}

}  // namespace kvkeep::ops
