// An array indexed by PageId, and memory prefetching for loops over pages.
#pragma once

#include <cstdint>
#include <vector>

#include "server/cache/base/types.h"

namespace kvkeep {

// The padding page is never allocated, so its id serves as the null page id.
inline constexpr PageId kNoPage{0};

constexpr int32_t ToPageNumber(PageId page) { return static_cast<int32_t>(page); }

// The number of iterations by which a loop over pages prefetches ahead.
inline constexpr int32_t kPrefetchDistance = 12;

inline void PrefetchMemory(const void* address) {
  __builtin_prefetch(address);
  // GCC treats a function that only prefetches as having no side effect, and removes calls to it.
  asm volatile("");
}

// Stores one value for each page id from 0 to `capacity`.
template <typename T>
class PageArray {
 public:
  explicit PageArray(int32_t capacity) : values_(static_cast<size_t>(capacity) + 1) {}

  T& operator[](PageId page) { return values_[ToPageNumber(page)]; }
  const T& operator[](PageId page) const { return values_[ToPageNumber(page)]; }
  void PrefetchEntry(PageId page) const { PrefetchMemory(&values_[ToPageNumber(page)]); }

 private:
  std::vector<T> values_;
};

}  // namespace kvkeep
