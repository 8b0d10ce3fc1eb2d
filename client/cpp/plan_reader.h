// The worker's end of its plan ring. Internal; not thread-safe, except where noted.
#pragma once

#include <cstdint>

#include "absl/status/statusor.h"
#include "kernels/device/device.h"
#include "kvkeep/v1/local.pb.h"
#include "proto/cpp/plan_ring.h"

namespace kvkeep::client {

class PlanReader {
 public:
  static absl::StatusOr<PlanReader> Create(Device& device, const Fd& ring, int64_t bytes);

  PlanRing& ring() const { return *mapping_.as<PlanRing>(); }
  bool closed() const { return ring().closed != 0; }
  // Returns the number of the oldest plan that has not been claimed.
  uint32_t next_plan_number() const { return next_plan_number_; }
  // Spins briefly, then blocks until plan `number` is published or `timeout` expires. Thread-safe.
  void WaitForPlan(uint32_t number, absl::Duration timeout) const;

  // Returns the oldest unclaimed plan, or null if there is none.
  absl::StatusOr<const v1::Plan*> PeekPlan();
  bool IsNextPlanCancelled() const { return ring().entry(next_plan_number_).state == kCancelled; }
  // Consumes the plan that PeekPlan returned, and swaps it into `plan`. Returns false if the daemon
  // cancelled the step first.
  bool ClaimPlan(v1::Plan& plan);

  // Sets the state of a claimed step to kQueued. Returns the address for
  // StepEpilogueArgs::result_words.
  int32_t* MarkStepQueued(uint32_t number);

  // Returns the device's address of PlanRing::completed_fence.
  uint64_t* GetFenceAddress() const {
    return reinterpret_cast<uint64_t*>(&device_header_.as<PlanRing>()->completed_fence);
  }

 private:
  PlanReader() = default;

  DeviceResource mapping_;
  DeviceResource device_header_;  // The device's mapping of the ring header.
  uint32_t next_plan_number_ = 0;
  bool has_peeked_plan_ = false;
  v1::Plan peeked_plan_;
};

}  // namespace kvkeep::client
