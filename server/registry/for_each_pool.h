// Iterates over pools so that a locked pool does not delay the other pools.
#pragma once

#include <memory>
#include <vector>

#include "absl/functional/function_ref.h"
#include "server/pool/pool.h"

namespace kvkeep {

// Calls `visit` once for each pool, and returns when all calls have returned. When a call blocks,
// another thread continues with the remaining pools, so `visit` must be thread-safe.
void ForEachPool(const std::vector<std::shared_ptr<Pool>>& pools,
                 absl::FunctionRef<void(Pool&)> visit);

}  // namespace kvkeep
