// The server's state for one client. Thread-safe.
#pragma once

#include <cstdint>
#include <memory>
#include <string>

#include "absl/container/flat_hash_set.h"
#include "absl/container/inlined_vector.h"
#include "absl/synchronization/mutex.h"
#include "proto/cpp/launch_tickets.h"
#include "server/cache/base/types.h"
#include "server/compute/client_memory.h"

namespace kvkeep {

absl::Status MakeClientNotFoundError(uint64_t id);

class RegisteredClient {
 public:
  struct RequestFinisher {
    void operator()(RegisteredClient* client) const;
    uint64_t pool_id = 0;
    bool is_ordered = false;
  };
  // Marks a request as in flight until it is destroyed. It must not outlive the client.
  using RequestGuard = std::unique_ptr<RegisteredClient, RequestFinisher>;

  // The Get*EntryName functions return the names of the client's entries in the keeper.
  std::string GetEntryName() const;
  std::string GetBufferEntryName(uint64_t buffer) const;
  std::string GetLaunchTicketsEntryName() const;

  // Registers a request to the pool `pool_id`, or returns kNotFound if the client is closed. If
  // `is_ordered` is set, it first waits for the client's other ordered request to that pool.
  // Requests to different pools never wait for each other.
  absl::StatusOr<RequestGuard> AcquireRequestGuard(uint64_t pool_id, bool is_ordered)
      ABSL_LOCKS_EXCLUDED(mutex_);
  // Makes all later calls of AcquireRequestGuard fail.
  void RejectRequests() ABSL_LOCKS_EXCLUDED(mutex_);
  // Blocks until no request to the pool `pool_id` is in flight.
  void WaitForRequests(uint64_t pool_id) ABSL_LOCKS_EXCLUDED(mutex_);

  // Records that the client may own state in the pool. AcquireRequestGuard does so implicitly.
  void MarkPoolUsed(uint64_t pool_id) ABSL_LOCKS_EXCLUDED(mutex_);
  // Returns false only if the client owns nothing in the pool, in which case closing the client
  // need not take that pool's lock.
  bool MayHaveUsedPool(uint64_t pool_id) ABSL_LOCKS_EXCLUDED(mutex_);

  absl::Status MapLaunchTickets(const Fd& page) ABSL_LOCKS_EXCLUDED(mutex_);
  // Returns OK if the launch may run, or kCancelled if the client has withdrawn `ticket`. Ticket 0
  // cannot be withdrawn.
  absl::Status ClaimLaunchTicket(uint64_t ticket) ABSL_LOCKS_EXCLUDED(mutex_);

  // The next four fields are set before the client is shared between threads, and never change.
  ClientId id = {};
  // A local client has no lease. It lives until its session on the local socket ends.
  bool is_local = false;
  bool is_recovered = false;    // Whether an earlier server opened the client.
  std::string credential_name;  // The credential that opened the client.
  ClientMemory memory;

 private:
  struct InFlightRequest {
    uint64_t pool_id = 0;
    bool is_ordered = false;
    bool operator==(const InFlightRequest&) const = default;
  };

  absl::Mutex mutex_;
  bool is_closed_ ABSL_GUARDED_BY(mutex_) = false;
  absl::InlinedVector<InFlightRequest, 2> in_flight_requests_ ABSL_GUARDED_BY(mutex_);
  absl::flat_hash_set<uint64_t> used_pool_ids_ ABSL_GUARDED_BY(mutex_);
  std::shared_ptr<LaunchTickets> launch_tickets_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace kvkeep
