// The file descriptors that the keeper and the server keep free, so that at RLIMIT_NOFILE new
// requests fail while snapshots and administration continue to work.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string>

#include "absl/status/status.h"

namespace kvkeep {

// The reserves are cumulative: each constant includes the preceding reserves.

// The number of file descriptors that must remain free after any connection is accepted.
inline constexpr int kSnapshotReserve = 8;
// The number of file descriptors that must remain free after a non-evictable connection is
// accepted.
inline constexpr int kAdministrationReserve = 14;
// The number of file descriptors that must remain free after a client, pool, worker, buffer or
// event subscriber is added.
inline constexpr int kReconnectReserve = 18;

// Returns the soft RLIMIT_NOFILE.
int64_t GetDescriptorLimit();

// Returns the number of descriptors that this process can still open, up to `max_count`. It does
// not open any.
int CountFreeDescriptors(int max_count);

// Checks that the keeper entry `name` may grow from `old_count` to `new_count` descriptors, which
// this process has already opened. Snapshots and entries that do not grow are always allowed.
absl::Status CheckDescriptorReserve(const std::string& name, size_t old_count, size_t new_count);

}  // namespace kvkeep
