// Builds and launches AppendParams. RopeAppend and MlaRopeAppend describe their tensors as head
// groups, and share the validation and parameter computation in AppendBuilder.
#pragma once

#include "kernels/ops/append_args.h"
#include "kernels/ops/internal/append_params.h"
#include "kernels/ops/tensor_checker.h"

namespace kvkeep::ops {

// The validated tensors of one head group, with matching shapes. A null or absent tensor is unused.
struct HeadGroupSpec {
  const Tensor* source = nullptr;  // [T, heads, dim]
  const Tensor* out = nullptr;     // [T, heads, dim]
  const Tensor* cache = nullptr;   // [pages, N, heads, dim]
  int64_t rotary_dim = 0;
  ScaleRef scale;
  const Tensor* norm_weight = nullptr;  // [dim]
  float norm_epsilon = 0;
  float norm_weight_offset = 0;
};

// Returns the rotary size that `rotation` states or implies, or 0 if it has no angles.
int64_t GetRotaryDim(const Rotation& rotation);

// Builds one launch. Call CheckInput for each input, then SetPlacement, SetRotation, AddHeadGroup
// for each head group, and finally LaunchKernel.
class AppendBuilder {
 public:
  TensorChecker& checker() { return checker_; }
  AppendParams& params() { return params_; }

  // Checks that `tensor` has the type and token count of the earlier inputs, and sets `heads` to
  // its [T, heads, dim] view. Does nothing if `tensor` is absent.
  absl::Status CheckInput(const char* name, const Tensor& tensor, int64_t dim,
                          TensorChecker::Use use, Tensor& heads);
  // Checks that `tensor` can be viewed as [T, head_count, dim], and sets `heads` to that view. Does
  // nothing if `tensor` is absent.
  absl::Status CheckOutput(const char* name, const Tensor& tensor, int64_t head_count, int64_t dim,
                           Tensor& heads);
  absl::Status CheckScale(const char* name, const Scale& scale, ScaleRef& checked);

  // `cache` must have rank 4 or be absent.
  absl::Status SetPlacement(const Placement& placement, const Tensor& cache,
                            int64_t skipped_sequences);
  absl::Status SetRotation(const Rotation& rotation, int64_t rotary_dim);
  void SetWriteMarker(const WriteMarker& marker) {
    params_.marker = {marker.address, marker.value};
  }
  absl::Status AddHeadGroup(const HeadGroupSpec& spec);
  // Performs the remaining checks, and launches the kernel unless `stream` is nullopt.
  absl::Status LaunchKernel(bool settled, const Tensor& error_flag, std::optional<Stream> stream);

 private:
  absl::Status SetBatch(const Placement& placement, int64_t skipped_sequences);
  absl::Status SetAngleTable(const Tensor& table, int64_t pair_count);
  absl::Status SetTokenAngles(const Rotation& rotation, int64_t pair_count);
  absl::Status SetPositions(const Rotation& rotation, int64_t pair_count);

  TensorChecker checker_;
  AppendParams params_;
  const char* first_input_ = nullptr;
  int64_t token_fragments_ = 0;
};

}  // namespace kvkeep::ops
