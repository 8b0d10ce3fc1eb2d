// A hash function for ids that clients choose. The salt is secret, so clients cannot construct
// collisions. The salt differs between processes, so no result of the cache may depend on the
// iteration order of a hash table.
#pragma once

#include <cstddef>
#include <cstdint>

#include "absl/numeric/int128.h"

namespace kvkeep {

class SaltedHash {
 public:
  SaltedHash();

  template <typename Id>
  size_t operator()(Id id) const {
    return MixBits(MixBits(static_cast<uint64_t>(id) ^ salt_));
  }

 private:
  static uint64_t MixBits(uint64_t value) {
    const absl::uint128 product = absl::uint128{value} * 0x9e3779b97f4a7c15;
    return absl::Uint128High64(product) ^ absl::Uint128Low64(product);
  }

  uint64_t salt_;
};

}  // namespace kvkeep
