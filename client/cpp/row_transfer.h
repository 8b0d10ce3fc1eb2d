// Transfers a sequence's keys and values between the caller and the daemon through gRPC. Internal.
#pragma once

#include <cstdint>

#include "absl/status/statusor.h"
#include "client/cpp/pool_impl.h"
#include "client/cpp/sequence.h"

namespace kvkeep::client {

// Keys and values of shape [layers, tokens, kv_heads, head_dim]. `values` is absent for MLA.
struct RowTensors {
  int64_t token_count() const { return keys.shape[1]; }

  Tensor keys;
  Tensor values;
};

// Checks the arguments of Sequence::Write against `pool`, and adds an omitted head dimension.
absl::StatusOr<RowTensors> ValidateRows(const Tensor& keys, const Tensor& values,
                                        const v1::PoolInfo& pool);

// Implements Sequence::Read. Restarts the transfer if the server is replaced.
absl::StatusOr<KeysAndValues> ReadRows(const SequenceImpl& sequence, int32_t layer,
                                       const ReadOptions& options);

// Sends `rows` once. After kUnavailable, kDeadlineExceeded or kCancelled the daemon may have
// committed them; the pool's next message waits for the outcome.
absl::Status WriteRows(const SequenceImpl& sequence, const RowTensors& rows, TokenIds ids,
                       Stream stream);

}  // namespace kvkeep::client
