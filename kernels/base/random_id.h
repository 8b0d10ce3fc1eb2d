// Generates ids that cannot be guessed and do not collide with those of earlier daemons.
#pragma once

#include <sys/random.h>

#include <cstdint>
#include <cstdlib>

namespace kvkeep {

// Returns a random id. It is never 0, and fits a signed 64-bit integer for portability.
inline uint64_t GenerateRandomId() {
  uint64_t id = 0;
  if (getrandom(&id, sizeof(id), 0) != sizeof(id)) std::abort();
  return (id >> 2) + 1;
}

}  // namespace kvkeep
