// The CPU implementation of a block transfer.
#include <cstring>

#include "kernels/ops/internal/transfer_params.h"

namespace kvkeep::ops {

void TransferOnCpu(const TransferParams& params) {
  for (uint32_t copy = 0; copy < params.copy_count; ++copy) {
    for (const TransferRange& range : absl::MakeSpan(params.ranges, params.range_count)) {
      std::memmove(params.GetDestinationAddress(range, copy), params.GetSourceAddress(range, copy),
                   range.bytes);
    }
  }
}

}  // namespace kvkeep::ops
