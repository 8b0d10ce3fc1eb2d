// An online model of page reuse, which estimates the benefit of keeping a page cached.
#pragma once

#include <array>
#include <cstdint>

#include "server/cache/base/archive.h"

namespace kvkeep {

// Time is measured in epochs, each of which is a fixed number of page releases. A page is *idle*
// from its release until its next request, even if it is evicted in between. The model observes
// idle intervals of up to kHorizonEpochs.
class ReuseModel {
 public:
  // The number of epochs in which `capacity` pages are released.
  static constexpr int32_t kEpochsPerCapacity = 16;
  static constexpr int32_t kHorizonEpochs = 256;
  // A page class is a pair of a label, which all pages of a sequence share, and a reuse count.
  static constexpr int32_t kLabelCount = 6;
  static constexpr int32_t kReuseCountLevels = 5;
  static constexpr int32_t kClassCount = kLabelCount * kReuseCountLevels;

  explicit ReuseModel(int32_t capacity) : capacity_(capacity) {}

  uint64_t epoch() const { return epoch_; }
  // Advances to the next epoch. `cached_page_count` is the current number of evictable pages.
  void EndEpoch(int64_t cached_page_count);

  void BeginIdleInterval(int32_t page_class) {
    ++idle_page_counts_[epoch_ % kHorizonEpochs][page_class];
  }
  // Ends an idle interval of `age` epochs without counting a reuse.
  void CancelIdleInterval(int32_t page_class, uint64_t age);
  // Ends an idle interval of `age` epochs with a reuse. `is_hit` is true if the page was still
  // cached.
  void RecordReuse(int32_t page_class, uint64_t age, bool is_hit);

  // Recomputes the table of GetHitDensity, at most once per epoch.
  void UpdateHitDensities();
  // Returns the expected hits per epoch of residency for a page of `page_class` and `age`, assuming
  // the optimal eviction age. The result is non-increasing in `age` and non-decreasing in the reuse
  // count.
  float GetHitDensity(int32_t page_class, uint64_t age) const {
    return age < kHorizonEpochs ? hit_densities_[page_class][kBucketOfAge[age]] : 0;
  }
  // Returns whether the recent hit count exceeds the estimate for LRU by a margin.
  bool IsOutperformingLru() const;

  void SerializeState(Archive& archive, int32_t epoch_pages);

 private:
  // Ages are grouped into logarithmic buckets, two per power of two.
  static constexpr std::array kBucketEdges = {
      0, 1, 2, 3, 4, 6, 8, 11, 16, 23, 32, 45, 64, 91, 128, 181, kHorizonEpochs};
  static constexpr int32_t kBucketCount = kBucketEdges.size() - 1;
  static constexpr auto kBucketOfAge = [] {
    std::array<uint8_t, kHorizonEpochs> buckets = {};
    for (int32_t age = 0, bucket = 0; age < kHorizonEpochs; ++age) {
      buckets[age] = bucket += age == kBucketEdges[bucket + 1];
    }
    return buckets;
  }();
  using BucketValues = std::array<double, kBucketCount>;

  BucketValues EstimateReuseRates(int32_t page_class, const BucketValues& overall_rates) const;
  double ComputeExposure(int32_t page_class, int32_t bucket) const;

  double capacity_;
  uint64_t epoch_ = 0;
  uint64_t last_update_epoch_ = 0;
  // The number of idle pages of each class, in a ring buffer indexed by the epoch of release.
  std::array<std::array<int32_t, kClassCount>, kHorizonEpochs> idle_page_counts_ = {};
  // Exponentially decayed sums by class and age bucket: reuses, and epochs that pages spent idle.
  std::array<BucketValues, kClassCount> reuses_ = {};
  std::array<BucketValues, kClassCount> idle_epochs_ = {};
  std::array<std::array<float, kBucketCount>, kClassCount> hit_densities_ = {};

  double lru_age_ = kHorizonEpochs;  // The age at which LRU would evict a page.
  double hits_ = 0;
  double lru_hits_ = 0;
};

}  // namespace kvkeep
