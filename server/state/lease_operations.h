// Applies the page lease operations, and keeps each lease consistent with its bound workers.
#pragma once

#include <cstdint>
#include <optional>

#include "kvkeep/v1/orders.pb.h"
#include "server/cache/cache.h"
#include "server/state/worker_table.h"

namespace kvkeep {

// Returns true if ApplyLeaseOperation handles the kind of `order`.
inline bool IsLeaseOperation(const v1::Order& order) {
  return order.has_allocate_pages() || order.has_publish_pages() || order.has_acquire_pages() ||
         order.has_release_pages() || order.has_bind_workers() || order.has_reserve_pages();
}

// Applies `order`, and sets the fields of `result` that its kind has. `prompt` is the result of
// HashPrompt. On error nothing is changed.
absl::Status ApplyLeaseOperation(Cache& cache, WorkerTable& workers, ClientId client,
                                 const v1::Order& order, const std::optional<Prompt>& prompt,
                                 v1::Result& result);

// Returns true if `worker` may access the pages of a lease.
bool MayAccessLeasedPages(const Cache& cache, const v1::StoredWorker& worker);

// Closes the lease of `client`, and releases its pages unless a worker may still access them.
void CloseClientLease(Cache& cache, const WorkerTable& workers, ClientId client);
// Updates the leases whose pages `worker` could access, after its removal from `workers`.
void HandleWorkerRemoval(Cache& cache, const WorkerTable& workers, const v1::StoredWorker& worker);

}  // namespace kvkeep
