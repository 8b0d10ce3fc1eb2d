#include "server/cache/index/key_list.h"

#include "kernels/base/status_macros.h"
#include "server/cache/base/limits.h"

namespace kvkeep {

PageKey ComputeKeyListRoot(const CacheOptions& options, absl::string_view scope) {
  // The root of a token prompt has five integers after the scope, so no scope makes the two equal.
  return ExtraKeyBuilder().AddPoolOptions(options).AddString(scope).BuildKey();
}

absl::StatusOr<PageKey> HashEngineKey(const PageKey& root_key, absl::string_view engine_key) {
  if (engine_key.empty() || engine_key.size() > kMaxEngineKeyBytes) {
    return InvalidArgument("a page key has %d bytes; expected 1 to %d", engine_key.size(),
                           kMaxEngineKeyBytes);
  }
  return ExtraKeyBuilder().AddString(engine_key).BuildKey(root_key);
}

}  // namespace kvkeep
