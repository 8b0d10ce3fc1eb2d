// Matches incoming OpenLane calls to the gRPC lanes that a sender has listed in its hello.
// Thread-safe.
#pragma once

#include <cstdint>
#include <memory>
#include <string>

#include "absl/container/flat_hash_map.h"
#include "server/peers/timed_stream.h"

namespace kvkeep {

class LaneRegistry {
 public:
  // Returns a random lane id, which can be claimed until `stream` is destroyed.
  uint64_t RegisterLane(const std::string& credential_name,
                        const std::shared_ptr<TimedStream>& stream) ABSL_LOCKS_EXCLUDED(mutex_);
  // Returns the lane's stream. Only the first claim succeeds, and only for the registered
  // `credential_name`.
  absl::StatusOr<std::shared_ptr<TimedStream>> ClaimLane(const std::string& credential_name,
                                                         uint64_t lane_id)
      ABSL_LOCKS_EXCLUDED(mutex_);

 private:
  absl::Mutex mutex_;
  absl::flat_hash_map<std::pair<std::string, uint64_t>, std::weak_ptr<TimedStream>> lanes_
      ABSL_GUARDED_BY(mutex_);
};

}  // namespace kvkeep
