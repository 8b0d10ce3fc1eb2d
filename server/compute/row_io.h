// Reads and writes a sequence's rows as bytes, for the ReadSequence and WriteSequence RPCs. Rows
// have the shape [tokens, kv_heads, head_dim] across all shards, and are transferred in chunks.
#pragma once

#include <cstdint>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "kvkeep/v1/scheduler.pb.h"
#include "server/pool/pool.h"

namespace kvkeep {

// Calls `send` for each chunk, and at least once. Returns kCancelled if `send` returns false. The
// pages stay referenced until this function returns.
absl::Status ReadRows(Pool& pool, const v1::ReadSequenceRequest& request,
                      const WaitOptions& wait_options,
                      absl::FunctionRef<bool(const v1::ReadSequenceResponse&)> send);

// Runs the page operations of `plan`, which comes from DaemonOperations::BeginWrite, and appends
// the rows of each layer in turn. `receive` returns the next chunk, or null after the last one.
absl::Status WriteRows(Pool& pool, const v1::Plan& plan, const std::string& dtype_name,
                       absl::FunctionRef<const v1::Rows*()> receive);

}  // namespace kvkeep
