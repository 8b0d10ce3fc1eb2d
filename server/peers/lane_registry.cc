#include "server/peers/lane_registry.h"

#include "kernels/base/random_id.h"
#include "kernels/base/status_macros.h"

namespace kvkeep {

uint64_t LaneRegistry::RegisterLane(const std::string& credential_name,
                                    const std::shared_ptr<TimedStream>& stream) {
  const uint64_t lane_id = GenerateRandomId();
  const absl::MutexLock lock(&mutex_);
  absl::erase_if(lanes_, [](const auto& lane) { return lane.second.expired(); });
  lanes_[{credential_name, lane_id}] = stream;
  return lane_id;
}

absl::StatusOr<std::shared_ptr<TimedStream>> LaneRegistry::ClaimLane(
    const std::string& credential_name, uint64_t lane_id) {
  const absl::MutexLock lock(&mutex_);
  if (const auto lane = lanes_.extract(std::pair(credential_name, lane_id))) {
    if (std::shared_ptr<TimedStream> stream = lane.mapped().lock()) return stream;
  }
  return NotFound("no Lend stream of credential %s expects a lane with id %d", credential_name,
                  lane_id);
}

}  // namespace kvkeep
