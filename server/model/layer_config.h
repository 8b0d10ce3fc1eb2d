// Reads which layers of a model have an attention window and which apply RoPE.
#pragma once

#include <cstdint>
#include <vector>

#include "server/model/config_reader.h"
#include "server/model/families.h"
#include "server/model/model_spec.h"

namespace kvkeep {

// Returns one LayerSpec for each layer, with `table` set to 0 if the layer applies RoPE and to -1
// otherwise. Errors are reported to the document of `config`.
std::vector<LayerSpec> ReadLayerConfig(const ConfigObject& config, const Family& family,
                                       int32_t num_layers);

}  // namespace kvkeep
