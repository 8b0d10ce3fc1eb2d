// Reads a config's RoPE parameters, accepting the key names of transformers 4 and 5.
#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "server/model/config_reader.h"
#include "server/model/families.h"
#include "server/model/model_spec.h"
#include "server/model/rope_spec.h"

namespace kvkeep {

struct RopeConfig {
  int32_t rotary_dim = 0;
  double theta = 0;
  RopeSpec table;
  std::optional<RopeSpec> window_table;  // Set if windowed layers use a separate table.
  std::vector<int32_t> mrope_axes;
  int32_t usable_tokens = 0;
  double mla_scale = 1;  // YaRN's correction, which MLA models apply to the softmax scale.
  // The JSON objects that the parameters came from. Any unread key in them is unsupported.
  std::vector<ConfigObject> sources;
};

// REQUIRES: the head sizes and max_position_embeddings of `model` are set. Errors are reported to
// the document of `config`.
RopeConfig ReadRopeConfig(const ConfigObject& config, const Family& family, const ModelSpec& model);

}  // namespace kvkeep
