#include "client/python/src/dlpack.h"

#include <array>

namespace kvkeep::dlpack {

const ExchangeApi* FindExchangeApi(PyTypeObject* type) {
  // The cache owns a reference to each type, so that no other type can reuse its address.
  struct CacheEntry {
    PyTypeObject* type;
    const ExchangeApi* api;
  };
  static std::array<CacheEntry, 8> cache = {};
  static size_t insertion_count = 0;
  for (const CacheEntry& entry : cache) {
    if (entry.type == type) return entry.api;
  }
  const auto* api = PeekCapsule<ExchangeApi>(
      nanobind::getattr(nanobind::handle(type), "__dlpack_c_exchange_api__", nanobind::none()));
  while (api != nullptr && api->version.major != 1) api = api->older;
  Py_INCREF(type);
  Py_XDECREF(std::exchange(cache[insertion_count++ % cache.size()], CacheEntry{type, api}).type);
  return api;
}

}  // namespace kvkeep::dlpack
