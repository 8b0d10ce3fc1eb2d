// The server's counters and histograms, for Prometheus and `kvkeep top`. Thread-safe. Counters are
// atomic and the mutex is held only for lookups, so a reader does not delay a step.
#pragma once

#include <array>
#include <atomic>
#include <cstdint>
#include <map>
#include <memory>
#include <utility>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/status/status.h"
#include "absl/strings/string_view.h"
#include "absl/synchronization/mutex.h"
#include "absl/time/time.h"
#include "absl/types/span.h"
#include "kvkeep/v1/scheduler.pb.h"

namespace kvkeep {

using Counter = std::atomic<int64_t>;

class Histogram {
 public:
  explicit Histogram(absl::Span<const double> bounds_seconds)
      : bounds_(bounds_seconds), counts_(bounds_.size() + 1) {}

  void ObserveDuration(absl::Duration latency);

  absl::Span<const double> bounds() const { return bounds_; }
  // The counts are not cumulative. The last bucket has no upper bound.
  const std::vector<Counter>& counts() const { return counts_; }
  double sum_seconds() const { return sum_nanoseconds_ / 1e9; }

 private:
  absl::Span<const double> bounds_;
  std::vector<Counter> counts_;
  Counter sum_nanoseconds_ = 0;
};

struct PoolMetrics {
  static constexpr std::array kStepBoundsSeconds = {2e-6, 5e-6, 1e-5, 2e-5, 5e-5, 1e-4, 2e-4, 5e-4,
                                                    1e-3, 2e-3, 5e-3, 0.01, 0.03, 0.1,  1.0};
  static constexpr std::array kRejectionReasons = {"out_of_pages", "limit",  "invalid",
                                                   "not_found",    "denied", "other"};

  // The bytes copied into and out of the pool.
  struct TransferBytes {
    Counter inbound = 0;
    Counter outbound = 0;
  };

  void RecordRejection(const v1::Refusal& refusal);
  // Records a Schedule request. An allocation that returns fewer pages than it requested counts as
  // an "out_of_pages" rejection.
  void RecordRequest(const v1::ScheduleRequest& request, const v1::ScheduleResponse& response,
                     absl::Duration latency);

  Histogram step_latency{kStepBoundsSeconds};
  Histogram lease_latency{kStepBoundsSeconds};  // Requests with a lease operation and no step.
  Counter failed_steps = 0;
  std::array<Counter, kRejectionReasons.size()> rejections = {};
  TransferBytes rpc;
  TransferBytes peer;
};

class Metrics {
 public:
  // A method's name, which is a string literal, and the status code that it returned.
  using CallKey = std::pair<absl::string_view, absl::StatusCode>;

  void ObserveCall(const char* method, absl::StatusCode code, absl::Duration latency)
      ABSL_LOCKS_EXCLUDED(mutex_);
  // The returned histograms remain valid for the lifetime of the Metrics object.
  std::vector<std::pair<CallKey, const Histogram*>> ListCallHistograms()
      ABSL_LOCKS_EXCLUDED(mutex_);

  // Returns the metrics of the pool `id`, which it creates on first use.
  std::shared_ptr<PoolMetrics> GetPoolMetrics(uint64_t id) ABSL_LOCKS_EXCLUDED(mutex_);
  void RemovePoolMetrics(uint64_t id) ABSL_LOCKS_EXCLUDED(mutex_);

 private:
  absl::Mutex mutex_;
  std::map<CallKey, Histogram> calls_ ABSL_GUARDED_BY(mutex_);
  absl::flat_hash_map<uint64_t, std::shared_ptr<PoolMetrics>> pools_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace kvkeep
