#include "client/cpp/plan_reader.h"

#include <thread>

#include "absl/time/clock.h"
#include "kernels/base/status_macros.h"

namespace kvkeep::client {

absl::StatusOr<PlanReader> PlanReader::Create(Device& device, const Fd& ring, int64_t bytes) {
  PlanReader reader;
  KVKEEP_ASSIGN_OR_RETURN(reader.mapping_, GetCpuDevice().MapChunks({&ring, 1}, bytes, bytes));
  KVKEEP_ASSIGN_OR_RETURN(reader.device_header_, device.RegisterHostMemory(reader.mapping_.data(),
                                                                           PlanRing::kHeaderBytes));
  return reader;
}

void PlanReader::WaitForPlan(uint32_t number, absl::Duration timeout) const {
  // The spin limit of 200 us is about one round trip of a scheduler that was waiting for this
  // worker.
  const absl::Time spin_deadline = absl::Now() + std::min(timeout, absl::Microseconds(200));
  while (ring().published_count == number && absl::Now() < spin_deadline) std::this_thread::yield();
  if (ring().published_count == number && !closed()) ring().WaitForPlan(number, timeout);
}

absl::StatusOr<const v1::Plan*> PlanReader::PeekPlan() {
  if (!has_peeked_plan_ && ring().published_count != next_plan_number_) {
    const PlanRing::Entry& entry = ring().entry(next_plan_number_);
    if (!peeked_plan_.ParseFromArray(mapping_.as<char>() + entry.offset, entry.bytes)) {
      return Internal("cannot parse the %d-byte plan of step %d", entry.bytes, entry.step);
    }
    has_peeked_plan_ = true;
  }
  return has_peeked_plan_ ? &peeked_plan_ : nullptr;
}

bool PlanReader::ClaimPlan(v1::Plan& plan) {
  int32_t expected = kPending;
  const bool is_claimed =
      ring().entry(next_plan_number_).state.compare_exchange_strong(expected, kRunning);
  ring().consumed_count = ++next_plan_number_;
  has_peeked_plan_ = false;
  plan.Swap(&peeked_plan_);
  return is_claimed;
}

int32_t* PlanReader::MarkStepQueued(uint32_t number) {
  ring().entry(number).state = kQueued;
  return reinterpret_cast<int32_t*>(&device_header_.as<PlanRing>()->entry(number).error_flag);
}

}  // namespace kvkeep::client
