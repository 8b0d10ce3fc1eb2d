// Replays the requests of a trace sequentially against a Cache, and counts the prefix hits.
#pragma once

#include <array>
#include <cstdint>
#include <memory>
#include <vector>

#include "absl/status/statusor.h"
#include "server/cache/cache.h"
#include "server/replay/trace.h"

namespace kvkeep {

class Tier;

// Index 0 is for the host tier, and index 1 for the disk tier.
using PerTierCounts = std::array<int64_t, 2>;

struct ReplayOptions {
  int64_t capacity_tokens = 0;  // Rounded down to whole pages.
  int32_t page_tokens = 16;
  EvictionKind eviction = EvictionKind::kDefault;
  PerTierCounts tier_tokens = {};  // The capacity of each tier; 0 disables it.
};

struct ReplayResult {
  double hit_rate() const {
    return input_tokens == 0 ? 0
                             : static_cast<double>(hit_tokens) / static_cast<double>(input_tokens);
  }

  int64_t capacity_pages = 0;
  int64_t requests = 0;
  int64_t oversized_requests = 0;  // Requests larger than the pool, which count as misses.
  int64_t input_tokens = 0;
  int64_t hit_tokens = 0;
  PerTierCounts loaded_tokens = {};  // The part of `hit_tokens` that was loaded from each tier.
  int64_t evicted_pages = 0;
};

class Replayer {
 public:
  static constexpr int64_t kMaxPages = 1 << 24;  // kMaxPages pages use about 2.3 GB of host memory.

  static absl::StatusOr<Replayer> Create(const ReplayOptions& options);

  Replayer(Replayer&&) noexcept;
  ~Replayer();

  // Admits `request`, runs one step for its uncached tokens and releases its sequence. The tiers
  // complete all resulting writes before ServeRequest returns.
  absl::Status ServeRequest(const TraceRequest& request);
  const ReplayResult& result() const { return result_; }

 private:
  Replayer(CacheOptions options, int32_t page_tokens);

  // Sets `tokens_` to the synthetic token ids of `request`.
  void EncodeTokens(const TraceRequest& request);
  // Loads the part of the prefix that only the tiers have, and then admits `prompt`.
  absl::StatusOr<SequenceState> LoadPrefixAndAdmitPrompt(Prompt prompt);

  std::array<std::unique_ptr<Tier>, 2> tiers_;
  Cache cache_;
  int32_t page_tokens_;
  std::vector<uint32_t> tokens_;
  Plan plan_;
  ReplayResult result_;
};

}  // namespace kvkeep
