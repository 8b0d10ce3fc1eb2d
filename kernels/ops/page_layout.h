// Validates a pool tensor or a list of per-layer tensors, and builds its PageLayout.
#pragma once

#include "kernels/ops/internal/page_params.h"
#include "kernels/ops/tensor_checker.h"

namespace kvkeep::ops {

// Checks that `pool` is [page, layer, kv, token, head, dim], and sets `layout` to describe it.
absl::Status BuildPoolLayout(TensorChecker& checker, const Tensor& pool, PageLayout& layout);

// Checks all of `caches`, and sets `layout` to describe the first kMaxPageTensors of them.
absl::Status BuildCacheListLayout(TensorChecker& checker, absl::Span<const Tensor> caches,
                                  PageLayout& layout);

// Points `layout`, built by BuildCacheListLayout, at the first kMaxPageTensors of `caches`, which
// must be a part of the list that it was built from.
void SelectCaches(absl::Span<const Tensor> caches, PageLayout& layout);

}  // namespace kvkeep::ops
