// Translates operations (v1::Order) other than steps and lease operations into calls of Cache.
#pragma once

#include <optional>

#include "kvkeep/v1/orders.pb.h"
#include "server/cache/cache.h"

namespace kvkeep {

// Returns the prompt of `order`, or null if its kind has none.
const v1::Prompt* FindPrompt(const v1::Order& order);
// Returns the peer from which `order` loads pages, or an empty string.
inline const std::string& GetPeerName(const v1::Order& order) {
  if (order.has_acquire_pages()) return order.acquire_pages().peer();
  return order.has_prefetch() ? order.prefetch().peer() : order.admit().peer();
}

// Validates and hashes the prompt or the published keys of `order`, if it has any. This is the slow
// part of an operation, and needs no lock.
absl::StatusOr<std::optional<Prompt>> HashPrompt(const v1::Order& order,
                                                 const CacheOptions& options);

// Returns true if `order` does not modify PoolState.
inline bool IsReadOnly(const v1::Order& order) {
  return order.has_match() || order.has_describe() || order.has_prefetch() || order.has_sync();
}

// Applies `order` to `cache`, and sets the fields of `result` that its kind has. `prompt` is the
// result of HashPrompt, and `now` is the start time of a pin.
absl::Status ApplyOperationToCache(Cache& cache, ClientId client, const v1::Order& order,
                                   const std::optional<Prompt>& prompt, absl::Time now,
                                   v1::Result& result);

// Returns kInvalidArgument if `seconds` is negative or NaN. `description` names the value in the
// error message.
absl::StatusOr<absl::Duration> ParseSeconds(const char* description, double seconds);

}  // namespace kvkeep
