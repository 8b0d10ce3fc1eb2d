// Partitions a model's layers into groups of equal size, so that all pages have the same size.
#pragma once

#include <cstdint>
#include <vector>

#include "absl/types/span.h"
#include "kernels/base/pool_geometry.h"
#include "server/cache/base/types.h"
#include "server/model/model_spec.h"

namespace kvkeep {

struct LayerGroups {
  int32_t page_layers = 0;
  std::vector<GroupOptions> groups;   // Full-attention groups come first.
  std::vector<LayerGeometry> layers;  // Only `group`, `index` and `table` are set.
};

// Layers share a group only if they have the same window, and the last group of each window is
// padded. The group size minimizes the memory lost to padding, for short sequences and for
// sequences of `max_tokens`, plus a cost for each page table. REQUIRES: `layers` is not empty.
LayerGroups GroupLayers(absl::Span<const LayerSpec> layers, int32_t max_tokens);

}  // namespace kvkeep
