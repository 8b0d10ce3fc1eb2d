// Limits on the cache's inputs. A call that exceeds a limit returns an error that states the limit.
#pragma once

#include <cstdint>

namespace kvkeep {

inline constexpr int32_t kMaxScopeBytes = 1024;
inline constexpr int32_t kMaxDigestBytes = 256;
inline constexpr int32_t kMaxGroups = 256;
// The maximum sequence length, even with relative positions. Sums of lengths fit in 32 bits.
inline constexpr int32_t kMaxSequenceTokens = 2'000'000'000;
inline constexpr int32_t kMaxPageTokens = 1 << 20;

inline constexpr int32_t kMaxClientSequences = 1 << 16;
// A released sequence counts against kMaxPoolSequences until its steps have finished.
inline constexpr int32_t kMaxPoolSequences = 1 << 18;

inline constexpr int32_t kMaxUncommittedSteps = 1024;  // The limit for each client.
// kMaxSequenceSteps and kMaxPoolSteps limit the steps that are uncommitted or unfinished.
inline constexpr int32_t kMaxSequenceSteps = 1024;
inline constexpr int32_t kMaxPoolSteps = 1 << 16;
// The number of cancelled steps per client whose status CommitStep and TakeFailures can report.
inline constexpr int32_t kMaxRetainedCancelledSteps = 2 * kMaxUncommittedSteps;

inline constexpr int32_t kMaxTreeNodes = 256;
inline constexpr int32_t kMaxLookahead = 4096;
// The number of tokens of a sequence's last step that PopTokens can remove. Windowed layer groups
// retain the pages needed to continue from the shorter length.
inline constexpr int32_t kPoppableTokens = 32;

inline constexpr int32_t kMaxEngineKeyBytes = 256;
inline constexpr int32_t kMaxKeyListKeys = 1 << 20;
inline constexpr int32_t kMaxLeaseRefs = 1 << 26;        // The limit for all leases of a pool.
inline constexpr int32_t kMaxPendingReleases = 1 << 16;  // The limit for each client.
inline constexpr uint64_t kMaxFence = INT64_MAX;

inline constexpr int32_t kMaxReads = 4096;
inline constexpr int32_t kMaxPins = 1 << 16;
inline constexpr int64_t kMaxPinnedPages = 1 << 24;  // A page counts once for each of its pins.
inline constexpr int32_t kMaxPriority = 100;         // The minimum priority is -kMaxPriority.

}  // namespace kvkeep
