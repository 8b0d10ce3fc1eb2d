// Derives page keys from the keys of an engine that has its own block manager.
#pragma once

#include <cstdint>

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "server/cache/base/page_key.h"

namespace kvkeep {

// Returns the hash that separates the engine keys of `scope` from those of other scopes and pools,
// and from the keys of token prompts.
PageKey ComputeKeyListRoot(const CacheOptions& options, absl::string_view scope);

// Returns the page key of `engine_key`, or kInvalidArgument if its size is out of range.
absl::StatusOr<PageKey> HashEngineKey(const PageKey& root_key, absl::string_view engine_key);

}  // namespace kvkeep
