// Creates the pools that the configuration file declares. An existing pool is never changed or
// deleted to match the file.
#pragma once

#include <vector>

#include "absl/status/status.h"
#include "server/config/config_file.h"
#include "server/keeper/store.h"

namespace kvkeep {

class PoolRegistry;

// Reads the pool's model config and validates every setting that does not depend on the device.
absl::Status CheckDeclaredPool(const DeclaredPool& declared);

// Creates the pools of `declared` that do not exist. Returns one error for each pool that could not
// be created, or that exists with a different spec.
std::vector<absl::Status> EnsureDeclaredPools(const std::vector<DeclaredPool>& declared,
                                              PoolRegistry& pools, StoreEntries& entries);

}  // namespace kvkeep
