// Conversions between the server's types and their protocol buffer messages.
#pragma once

#include <cstdint>

#include "absl/status/statusor.h"
#include "kvkeep/v1/local.pb.h"
#include "kvkeep/v1/orders.pb.h"
#include "server/cache/base/plan.h"
#include "server/model/pool_spec.h"

namespace kvkeep {

// Validates `spec` and resolves it into a pool geometry. A size in percent refers to
// `device_bytes`.
absl::StatusOr<PoolSpec> ParsePoolSpec(const v1::PoolSpec& spec, int64_t device_bytes);

// Sets every field except the name, the id and the devices.
v1::PoolInfo ToProto(const PoolSpec& spec);
v1::PoolStats ToProto(const CacheStats& stats);
// The SequenceState and Plan overloads overwrite `proto`, and reuse its memory.
void ToProto(const SequenceState& state, v1::SequenceResult& proto);
void ToProto(const Plan& plan, v1::Plan& proto);

}  // namespace kvkeep
