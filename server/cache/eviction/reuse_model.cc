#include "server/cache/eviction/reuse_model.h"

#include <algorithm>
#include <cmath>
#include <numeric>

namespace kvkeep {
namespace {

// The decay factor per epoch. Its half-life is the release of 32 times the pool's capacity.
constexpr double kDecayPerEpoch = 1 - 0.693 / (32 * ReuseModel::kEpochsPerCapacity);
// Weights of the prior, as multiples of the capacity: the amount of data at which a class's own
// observations determine the level of its reuse rate near an age, and the shape of its rate curve.
constexpr double kLevelPriorWeight = 0.004;
constexpr double kShapePriorWeight = 15;
constexpr int32_t kNeighbourBucketCount = 5;
constexpr double kMinGainOverLru = 1.02;
constexpr double kEpsilon = 1e-12;

// Approximates 1 - exp(-expected_count), the probability of at least one Poisson event. The C
// library's exp is avoided because its rounding can differ between CPUs.
double ComputeEventProbability(double expected_count) {
  const double odds =
      expected_count *
      (1 + expected_count / 2 * (1 + expected_count / 3 * (1 + expected_count / 4)));
  return odds / (1 + odds);
}

}  // namespace

void ReuseModel::EndEpoch(int64_t cached_page_count) {
  auto remaining_capacity = static_cast<double>(cached_page_count);
  lru_age_ = kHorizonEpochs;
  for (int32_t bucket = 0; bucket < kBucketCount; ++bucket) {
    std::array<int32_t, kClassCount> idle_page_counts = {};
    for (int32_t age = kBucketEdges[bucket]; age < kBucketEdges[bucket + 1]; ++age) {
      const auto& idle_counts = idle_page_counts_[(epoch_ - age) % kHorizonEpochs];
      for (int32_t class_index = 0; class_index < kClassCount; ++class_index) {
        idle_page_counts[class_index] += idle_counts[class_index];
      }
      if (remaining_capacity < 0) continue;
      const double count = std::accumulate(idle_counts.begin(), idle_counts.end(), 0);
      // The pages are about to age by one epoch. Assuming that no page is evicted in that epoch
      // biases the estimate toward LRU.
      if (count > remaining_capacity) lru_age_ = age + remaining_capacity / count + 1;
      remaining_capacity -= count;
    }
    for (int32_t class_index = 0; class_index < kClassCount; ++class_index) {
      idle_epochs_[class_index][bucket] =
          idle_epochs_[class_index][bucket] * kDecayPerEpoch + idle_page_counts[class_index];
      reuses_[class_index][bucket] *= kDecayPerEpoch;
    }
  }
  hits_ *= kDecayPerEpoch;
  lru_hits_ *= kDecayPerEpoch;
  idle_page_counts_[++epoch_ % kHorizonEpochs] = {};
}

void ReuseModel::CancelIdleInterval(int32_t page_class, uint64_t age) {
  if (age < kHorizonEpochs) --idle_page_counts_[(epoch_ - age) % kHorizonEpochs][page_class];
}

void ReuseModel::RecordReuse(int32_t page_class, uint64_t age, bool is_hit) {
  if (age >= kHorizonEpochs) return;
  CancelIdleInterval(page_class, age);
  ++reuses_[page_class][kBucketOfAge[age]];
  hits_ += is_hit;
  lru_hits_ += std::clamp(lru_age_ - static_cast<double>(age), 0.0, 1.0);
}

bool ReuseModel::IsOutperformingLru() const { return hits_ > lru_hits_ * kMinGainOverLru; }

// Returns the total idle epochs. On average, a reused page was idle for half of its last epoch.
double ReuseModel::ComputeExposure(int32_t page_class, int32_t bucket) const {
  return idle_epochs_[page_class][bucket] + reuses_[page_class][bucket] / 2;
}

// Returns the reuses per idle epoch in each age bucket. One request affects many pages, so the
// counts of `page_class` are noisy. The estimates are therefore shrunk toward `overall_rates`,
// scaled by the class's relative reuse rate at neighbouring ages.
ReuseModel::BucketValues ReuseModel::EstimateReuseRates(int32_t page_class,
                                                        const BucketValues& overall_rates) const {
  BucketValues rates;
  for (int32_t bucket = 0; bucket < kBucketCount; ++bucket) {
    double observed = kLevelPriorWeight * capacity_;
    double expected = observed;
    for (int32_t neighbour = std::max(0, bucket - kNeighbourBucketCount);
         neighbour < std::min(kBucketCount, bucket + kNeighbourBucketCount + 1); ++neighbour) {
      observed += reuses_[page_class][neighbour];
      expected += ComputeExposure(page_class, neighbour) * overall_rates[neighbour];
    }
    const double weight =
        kShapePriorWeight * capacity_ * (kBucketEdges[bucket + 1] - kBucketEdges[bucket]);
    rates[bucket] =
        (reuses_[page_class][bucket] + weight * overall_rates[bucket] * observed / expected) /
            (ComputeExposure(page_class, bucket) + weight) +
        kEpsilon;
  }
  return rates;
}

void ReuseModel::UpdateHitDensities() {
  if (last_update_epoch_ == epoch_) return;
  last_update_epoch_ = epoch_;
  BucketValues overall_rates;
  for (int32_t bucket = 0; bucket < kBucketCount; ++bucket) {
    double reuses = 0;
    double exposure = kEpsilon;
    for (int32_t class_index = 0; class_index < kClassCount; ++class_index) {
      reuses += reuses_[class_index][bucket];
      exposure += ComputeExposure(class_index, bucket);
    }
    overall_rates[bucket] = reuses / exposure;
  }
  for (int32_t class_index = 0; class_index < kClassCount; ++class_index) {
    const BucketValues rates = EstimateReuseRates(class_index, overall_rates);
    // The hit probability and the expected residency, in each age bucket, of a page that enters the
    // bucket.
    BucketValues hit_probability;
    BucketValues residency_epochs;
    for (int32_t bucket = 0; bucket < kBucketCount; ++bucket) {
      hit_probability[bucket] = ComputeEventProbability(
          rates[bucket] * (kBucketEdges[bucket + 1] - kBucketEdges[bucket]));
      residency_epochs[bucket] = hit_probability[bucket] / rates[bucket];
    }
    double density_limit = INFINITY;
    for (int32_t bucket = 0; bucket < kBucketCount; ++bucket) {
      double max_density = 0;
      double hits = 0;
      double epochs = 0;
      double survival_probability = 1;
      for (int32_t last_bucket = bucket; last_bucket < kBucketCount; ++last_bucket) {
        hits += survival_probability * hit_probability[last_bucket];
        epochs += survival_probability * residency_epochs[last_bucket];
        survival_probability *= 1 - hit_probability[last_bucket];
        max_density = std::max(max_density, hits / epochs);
      }
      density_limit = std::min(density_limit, max_density);
      // A page has at least the reuse count of the later pages of its prefix, and must be evicted
      // after them.
      hit_densities_[class_index][bucket] = std::max<float>(
          density_limit,
          class_index % kReuseCountLevels == 0 ? 0 : hit_densities_[class_index - 1][bucket]);
    }
  }
}

void ReuseModel::SerializeState(Archive& archive, int32_t epoch_pages) {
  archive.SerializeRaw(epoch_, last_update_epoch_, reuses_, idle_epochs_, hit_densities_, lru_age_,
                       hits_, lru_hits_);
  for (auto& counts : idle_page_counts_) {
    // A count can be negative, because a false match in the ghost cache ends an idle interval that
    // never began.
    for (int32_t& count : counts) archive.SerializeInt(count, -epoch_pages, epoch_pages);
  }
}

}  // namespace kvkeep
