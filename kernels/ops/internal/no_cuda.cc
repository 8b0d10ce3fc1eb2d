// The CUDA entry points for a build without the CUDA Toolkit. Each returns kFailedPrecondition.

#include "kernels/base/status_macros.h"
#include "kernels/ops/internal/append_params.h"
#include "kernels/ops/internal/gather_params.h"
#include "kernels/ops/internal/page_params.h"
#include "kernels/ops/internal/transfer_params.h"

namespace kvkeep::ops {
namespace {

absl::Status MakeNoCudaError(int device) {
  return FailedPrecondition("the tensors are on cuda:%d, but kvkeep was built without CUDA",
                            device);
}

}  // namespace

absl::Status AppendOnCuda(const AppendParams&, int device, Stream) {
  return MakeNoCudaError(device);
}
absl::Status RunPageJobsOnCuda(const PageJobParams&, int device, Stream) {
  return MakeNoCudaError(device);
}
absl::Status MoveRowsOnCuda(const MoveParams&, int device, Stream) {
  return MakeNoCudaError(device);
}
absl::Status TransferOnCuda(const TransferParams&, int device, Stream) {
  return MakeNoCudaError(device);
}
absl::Status GatherOnCuda(const GatherParams&, int device, Stream) {
  return MakeNoCudaError(device);
}

}  // namespace kvkeep::ops
