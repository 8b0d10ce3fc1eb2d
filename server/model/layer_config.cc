#include "server/model/layer_config.h"

#include <algorithm>
#include <string>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "kernels/base/quote.h"

namespace kvkeep {
namespace {

using Kind = GroupOptions::Kind;
using RopeLayers = Family::RopeLayers;
using WindowRule = Family::WindowRule;

void ReportLengthMismatch(const ConfigObject& config, const char* key, size_t length,
                          int32_t layers) {
  config.ReportError(absl::StrFormat("%s has %d entries for %d layers", key, length, layers));
}

// Returns 1 for each layer that applies RoPE. Despite its name, no_rope_layers uses the same
// encoding.
std::vector<int32_t> ReadRopeList(const ConfigObject& config, int32_t layers) {
  config.SkipKeys({"no_rope_layer_interval"});
  std::vector<int32_t> has_rope = config.ReadInts("no_rope_layers", 0, 1);
  if (has_rope.empty()) {
    const int32_t interval =
        config.ReadInt("no_rope_layer_interval", 1, kMaxModelTokens).value_or(4);
    for (int32_t i = 0; i < layers; ++i) has_rope.push_back((i + 1) % interval != 0);
  }
  if (std::ssize(has_rope) < layers) {
    ReportLengthMismatch(config, "no_rope_layers", has_rope.size(), layers);
  }
  has_rope.resize(layers);
  return has_rope;
}

// Returns the window size in tokens, or 0 if the model has no window.
int32_t ReadWindow(const ConfigObject& config, const Family::Windows& windows, const char* key) {
  if (windows.rule == WindowRule::kNone) return 0;
  config.SkipKeys({key});
  if (windows.requires_enable_key && !config.ReadBool("use_sliding_window").value_or(false)) {
    return 0;
  }
  if (config.IsNull(key)) return 0;
  return config.ReadInt(key, 0, kMaxModelTokens).value_or(windows.tokens);
}

std::vector<bool> FindWindowedLayersByRule(const ConfigObject& config,
                                           const Family::Windows& windows,
                                           const std::vector<int32_t>& has_rope) {
  const bool is_periodic =
      windows.rule == WindowRule::kLastIsFull || windows.rule == WindowRule::kFirstIsFull;
  const int32_t rule_parameter =
      windows.rule_parameter_key == nullptr
          ? windows.rule_parameter
          : config.ReadInt(windows.rule_parameter_key, is_periodic, kMaxModelTokens)
                .value_or(windows.rule_parameter);
  const auto is_windowed = [&](int32_t i) {
    switch (windows.rule) {
      case WindowRule::kNone:
        return false;
      case WindowRule::kAll:
        return true;
      case WindowRule::kFromLayer:
        return i >= rule_parameter;
      case WindowRule::kEvenBelow:
        return i % 2 == 0 && i < rule_parameter;
      case WindowRule::kLastIsFull:
        return (i + 1) % rule_parameter != 0;
      case WindowRule::kFirstIsFull:
        return i % rule_parameter != 0;
      case WindowRule::kWithoutRope:
        return has_rope[i] == 0;
      case WindowRule::kChunkedWithRope:
        return has_rope[i] != 0;
    }
    return false;
  };
  std::vector<bool> result(has_rope.size());
  for (int32_t i = 0; i < std::ssize(result); ++i) result[i] = is_windowed(i);
  return result;
}

std::vector<bool> ReadWindowedLayers(const ConfigObject& config, Kind kind, int32_t layers) {
  const std::string windowed_type = absl::StrCat(GetLayerKindName(kind), "_attention");
  std::vector<bool> result;
  for (const std::string& type : config.ReadStrings("layer_types")) {
    if (type != windowed_type && type != "full_attention" && type != "attention") {
      config.ReportError(absl::StrFormat(
          "layer %d in layer_types is %s, but this family supports only full_attention and %s",
          result.size(), Quote(type), windowed_type));
      break;
    }
    result.push_back(type == windowed_type);
  }
  if (std::ssize(result) != layers) {
    ReportLengthMismatch(config, "layer_types", result.size(), layers);
  }
  result.resize(layers);
  return result;
}

}  // namespace

std::vector<LayerSpec> ReadLayerConfig(const ConfigObject& config, const Family& family,
                                       int32_t num_layers) {
  const Family::Windows& windows = family.windows;
  const Kind kind = windows.rule == WindowRule::kChunkedWithRope ? Kind::kChunked : Kind::kSliding;
  const char* key = kind == Kind::kChunked ? "attention_chunk_size" : "sliding_window";
  const int32_t window = ReadWindow(config, windows, key);
  const std::vector<int32_t> has_rope = family.rope_layers == RopeLayers::kListed
                                            ? ReadRopeList(config, num_layers)
                                            : std::vector<int32_t>(num_layers, 1);
  if (windows.rule_parameter_key != nullptr) config.SkipKeys({windows.rule_parameter_key});

  const bool has_list = config.HasKey("layer_types");
  const bool uses_list = windows.reads_layer_types && windows.rule != WindowRule::kNone;
  std::vector<bool> windowed(num_layers);
  if (window > 0 && !(has_list && uses_list)) {
    windowed = FindWindowedLayersByRule(config, windows, has_rope);
  }
  if (has_list) {
    const std::vector<bool> listed_windows = ReadWindowedLayers(config, kind, num_layers);
    if (!uses_list && listed_windows != windowed) {
      config.ReportError(absl::StrFormat(
          "layer_types differs from the windows of the %s family, whose code does not read it",
          GetName(family)));
    }
    windowed = listed_windows;
  }
  // If the layer kind also selects the cos/sin table, a missing window size leaves the table
  // undetermined, so the window size is required even without layer_types.
  const bool needs_window =
      has_list ? std::ranges::contains(windowed, true)
               : family.window_theta != 0 || family.rope_layers == RopeLayers::kWindowed;
  if (window == 0 && needs_window) {
    config.ReportError(absl::StrFormat(
        "some layers have a window, but %1$s specifies no size; give it with --set %1$s=N%2$s", key,
        windows.requires_enable_key ? " --set use_sliding_window=true" : ""));
  }

  const bool full_layers_lack_rope =
      family.rope_layers == RopeLayers::kWindowed ||
      (family.rope_layers == RopeLayers::kWindowedOrAll && window > 0);
  std::vector<LayerSpec> layers(num_layers);
  for (int32_t i = 0; i < num_layers; ++i) {
    if (windowed[i]) layers[i] = {.kind = kind, .window_tokens = window};
    layers[i].table = has_rope[i] != 0 && (windowed[i] || !full_layers_lack_rope) ? 0 : -1;
  }
  return layers;
}

}  // namespace kvkeep
