#include "server/tiers/storage_backend.h"

#include <xxhash.h>

#if defined(__x86_64__) && __has_include(<xxh_x86dispatch.h>)
#define XXH_DISPATCH_DISABLE_REPLACE
#include <xxh_x86dispatch.h>
#endif

namespace kvkeep {

uint64_t ComputePageChecksum(const SlotCopy& copy, const char* bytes, int64_t page_bytes) {
#ifdef XXH_DISPATCH_DISABLE_REPLACE
  return XXH3_64bits_withSeed_dispatch(bytes, page_bytes, copy.checksum_seed);
#else
  return XXH3_64bits_withSeed(bytes, page_bytes, copy.checksum_seed);
#endif
}

}  // namespace kvkeep
