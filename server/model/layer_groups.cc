#include "server/model/layer_groups.h"

#include <limits>
#include <map>
#include <utility>

namespace kvkeep {
namespace {

// The cost of one group, as a fraction of the pool's memory: every step updates each group's page
// table.
constexpr double kGroupCost = 0.02;

using LayersByWindow = std::map<std::pair<GroupOptions::Kind, int32_t>, std::vector<int32_t>>;

double ComputeGroupingCost(const LayersByWindow& layers_by_window, int32_t page_layers,
                           int32_t max_tokens) {
  double groups = 0;
  double layers = 0;
  double long_rows = 0;
  double long_padding = 0;
  for (const auto& [window, layer_indices] : layers_by_window) {
    const int64_t count = std::ssize(layer_indices);
    const int64_t window_group_count = (count + page_layers - 1) / page_layers;
    const double tokens = window.second > 0 ? window.second : max_tokens;
    groups += window_group_count;
    layers += count;
    long_rows += count * tokens;
    long_padding += (window_group_count * page_layers - count) * tokens;
  }
  const double short_waste = groups * page_layers / layers - 1;
  return short_waste + long_padding / long_rows + kGroupCost * groups;
}

}  // namespace

LayerGroups GroupLayers(absl::Span<const LayerSpec> layers, int32_t max_tokens) {
  LayersByWindow layers_by_window;
  for (int32_t i = 0; i < std::ssize(layers); ++i) {
    layers_by_window[{layers[i].kind, layers[i].window_tokens}].push_back(i);
  }
  LayerGroups result;
  double best_cost = std::numeric_limits<double>::infinity();
  for (int32_t size = 1; size <= std::ssize(layers); ++size) {
    if (const double cost = ComputeGroupingCost(layers_by_window, size, max_tokens);
        cost < best_cost) {
      best_cost = cost;
      result.page_layers = size;
    }
  }
  result.layers.resize(layers.size());
  for (const auto& [window, layer_indices] : layers_by_window) {
    for (int32_t i = 0; i < std::ssize(layer_indices); ++i) {
      const int32_t index = i % result.page_layers;
      if (index == 0) result.groups.push_back({window.first, window.second});
      result.layers[layer_indices[i]] = {.group = static_cast<int32_t>(result.groups.size()) - 1,
                                         .index = index,
                                         .table = layers[layer_indices[i]].table};
    }
  }
  return result;
}

}  // namespace kvkeep
