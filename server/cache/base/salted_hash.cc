#include "server/cache/base/salted_hash.h"

#include <random>

namespace kvkeep {

SaltedHash::SaltedHash() {
  static const uint64_t salt = [] {
    std::random_device device;
    return std::uniform_int_distribution<uint64_t>()(device);
  }();
  salt_ = salt;
}

}  // namespace kvkeep
