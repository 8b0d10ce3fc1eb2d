// Limits the host memory that the sequences of all pools use, as Cache::GetSequenceBytes counts it.
#pragma once

#include <cstdint>

#include "absl/status/status.h"

namespace kvkeep {

// One pool's share of a process-wide limit. An instance is not thread-safe.
class SequenceBudget {
 public:
  // The limit is a fraction of `host_memory_limit_bytes`, or of the process's rlimits if they are
  // lower.
  explicit SequenceBudget(int64_t host_memory_limit_bytes);
  SequenceBudget(const SequenceBudget&) = delete;
  SequenceBudget& operator=(const SequenceBudget&) = delete;
  ~SequenceBudget() { SetUsage(0); }

  // Records that the pool's sequences use `bytes`.
  void SetUsage(int64_t bytes);

  // Returns kResourceExhausted if `client_bytes` + `added_bytes` would exceed the budget that
  // remains for all other clients.
  absl::Status CheckGrowth(int64_t client_bytes, int64_t added_bytes) const;

 private:
  const int64_t limit_bytes_;
  int64_t usage_bytes_ = 0;
};

}  // namespace kvkeep
