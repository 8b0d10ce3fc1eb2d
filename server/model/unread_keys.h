// Rejects a config that has a cache-related key which its family does not read.
#pragma once

#include "server/model/config_reader.h"
#include "server/model/families.h"
#include "server/model/model_spec.h"
#include "server/model/rope_config.h"

namespace kvkeep {

// Call after all other keys have been read. An unread key is accepted if its value is not truthy,
// if its value agrees with `model`, or if its name is unrelated to the cache. Errors are reported
// to the document of `config`.
void CheckUnreadKeys(const ConfigObject& config, const Family& family, const RopeConfig& rope,
                     const ModelSpec& model);

}  // namespace kvkeep
