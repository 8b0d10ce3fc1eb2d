#include "server/peers/drop_filter.h"

#include "absl/time/clock.h"

namespace kvkeep {
namespace {

// Tolerates clock rates that differ by twice the NTP limit.
constexpr double kClockRateMargin = 0.999;

}  // namespace

void SetScopeDropAge(Pool& pool, const std::string& scope, v1::LoanRequest& request) {
  // If the drop log cannot be read, any earlier page may have been dropped.
  const absl::Time drop_time = pool.FindScopeDropTime(ComputeScopeTag(scope)).value_or(absl::Now());
  if (drop_time == absl::InfinitePast()) return;
  request.set_scope_drop_age_seconds(absl::ToDoubleSeconds(absl::Now() - drop_time));
}

DropFilter::DropFilter(Pool& pool, const std::string& scope, const v1::LoanRequest& request) {
  if (!request.has_scope_drop_age_seconds()) return;
  // Network latency only makes the cutoff later, which is safe. The comparison also rejects NaN.
  const double age_seconds =
      request.scope_drop_age_seconds() > 0 ? request.scope_drop_age_seconds() : 0;
  const absl::Time cutoff = absl::Now() - absl::Seconds(kClockRateMargin * age_seconds);
  if (pool.FindScopeDropTime(ComputeScopeTag(scope)).value_or(absl::InfinitePast()) <= cutoff) {
    cutoff_ = cutoff;
  }
}

}  // namespace kvkeep
