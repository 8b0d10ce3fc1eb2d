#include "server/rpc/metrics.h"

#include <algorithm>
#include <ranges>

#include "server/state/lease_operations.h"

namespace kvkeep {
namespace {

constexpr std::array kCallBoundsSeconds = {1e-5, 3e-5, 1e-4, 3e-4, 1e-3, 3e-3,
                                           0.01, 0.03, 0.1,  1.0,  10.0};

absl::string_view GetRejectionReason(const v1::Refusal& refusal) {
  switch (static_cast<absl::StatusCode>(refusal.code())) {
    case absl::StatusCode::kResourceExhausted:
      return refusal.shortfall_pages() > 0 ? "out_of_pages" : "limit";
    case absl::StatusCode::kInvalidArgument:
    case absl::StatusCode::kOutOfRange:
    case absl::StatusCode::kFailedPrecondition:
    case absl::StatusCode::kAlreadyExists:
      return "invalid";
    case absl::StatusCode::kNotFound:
      return "not_found";
    case absl::StatusCode::kPermissionDenied:
      return "denied";
    default:
      return "other";
  }
}

size_t GetRejectionIndex(absl::string_view reason) {
  const auto& reasons = PoolMetrics::kRejectionReasons;
  return std::find(reasons.begin(), reasons.end(), reason) - reasons.begin();
}

}  // namespace

void Histogram::ObserveDuration(absl::Duration latency) {
  latency = std::max(latency, absl::ZeroDuration());  // The clock may have been set back.
  ++counts_[std::ranges::lower_bound(bounds_, absl::ToDoubleSeconds(latency)) - bounds_.begin()];
  sum_nanoseconds_ += absl::ToInt64Nanoseconds(latency);
}

void PoolMetrics::RecordRejection(const v1::Refusal& refusal) {
  ++rejections[GetRejectionIndex(GetRejectionReason(refusal))];
}

void PoolMetrics::RecordRequest(const v1::ScheduleRequest& request,
                                const v1::ScheduleResponse& response, absl::Duration latency) {
  bool has_step = false;
  bool has_lease_order = false;
  for (const auto& [order, result] : std::views::zip(request.orders(), response.results())) {
    has_step |= result.has_step();
    has_lease_order |= IsLeaseOperation(order);
    if (result.lease().pages_size() < order.allocate_pages().count()) {
      ++rejections[GetRejectionIndex("out_of_pages")];
    }
  }
  if (has_step) {
    step_latency.ObserveDuration(latency);
  } else if (has_lease_order) {
    lease_latency.ObserveDuration(latency);
  }
  failed_steps += response.failures_size();
  if (response.has_refusal()) RecordRejection(response.refusal());
}

void Metrics::ObserveCall(const char* method, absl::StatusCode code, absl::Duration latency) {
  const absl::MutexLock lock(&mutex_);
  calls_.try_emplace({method, code}, kCallBoundsSeconds).first->second.ObserveDuration(latency);
}

std::vector<std::pair<Metrics::CallKey, const Histogram*>> Metrics::ListCallHistograms() {
  std::vector<std::pair<CallKey, const Histogram*>> calls;
  const absl::MutexLock lock(&mutex_);
  calls.reserve(calls_.size());
  for (const auto& [call, histogram] : calls_) calls.emplace_back(call, &histogram);
  return calls;
}

std::shared_ptr<PoolMetrics> Metrics::GetPoolMetrics(uint64_t id) {
  const absl::MutexLock lock(&mutex_);
  std::shared_ptr<PoolMetrics>& counts = pools_[id];
  if (counts == nullptr) counts = std::make_shared<PoolMetrics>();
  return counts;
}

void Metrics::RemovePoolMetrics(uint64_t id) {
  const absl::MutexLock lock(&mutex_);
  pools_.erase(id);
}

}  // namespace kvkeep
