// Shared memory through which a client and the daemon decide whether a launch runs. Thread-safe.
//
// The client issues a ticket and sends it with the launch. The daemon claims the ticket before it
// accesses any tensor, and the client claims it when it stops waiting. Only one claim succeeds, so
// a client that has claimed its own ticket has a guarantee that the launch never runs, even if the
// server is suspended.
#pragma once

#include <atomic>
#include <cstdint>
#include <memory>
#include <utility>

#include "kernels/base/status_macros.h"
#include "kernels/device/device.h"

namespace kvkeep {

class LaunchTickets {
 public:
  static absl::StatusOr<Fd> CreatePage() { return GetCpuDevice().CreateChunk(kPageBytes); }

  static absl::StatusOr<std::shared_ptr<LaunchTickets>> MapPage(const Fd& page) {
    KVKEEP_ASSIGN_OR_RETURN(DeviceResource mapping,
                            GetCpuDevice().MapChunks({&page, 1}, kPageBytes, kPageBytes));
    return std::make_shared<LaunchTickets>(std::move(mapping));
  }

  explicit LaunchTickets(DeviceResource mapping) : mapping_(std::move(mapping)) {}

  // Returns a nonzero ticket. The caller must eventually call ClaimTicket, which frees its slot.
  uint64_t IssueTicket() {
    while (true) {
      const uint64_t ticket = ++last_ticket_;
      uint64_t free_slot = 0;
      if (GetSlot(ticket).compare_exchange_strong(free_slot, ticket)) return ticket;
    }
  }

  // Returns whether this call was the first to claim `ticket`.
  bool ClaimTicket(uint64_t ticket) { return GetSlot(ticket).compare_exchange_strong(ticket, 0); }

 private:
  // kSlotCount exceeds the maximum number of concurrent calls on one connection.
  static constexpr int64_t kSlotCount = 2048;
  static constexpr int64_t kPageBytes = kSlotCount * sizeof(uint64_t);

  std::atomic_ref<uint64_t> GetSlot(uint64_t ticket) const {
    return std::atomic_ref(mapping_.as<uint64_t>()[ticket % kSlotCount]);
  }

  DeviceResource mapping_;
  std::atomic<uint64_t> last_ticket_ = 0;
};

}  // namespace kvkeep
