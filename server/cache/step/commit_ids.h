// Distributes the token ids of a commit among the sequences of its step.
#pragma once

#include <cstdint>
#include <vector>

#include "absl/status/status.h"
#include "absl/types/span.h"
#include "server/cache/base/requests.h"
#include "server/cache/sequence/step_record.h"

namespace kvkeep {

// Overwrites `member_ids` with one span of `request.ids`, possibly empty, for each member of the
// step's batch.
absl::Status SplitCommitIds(const CommitRequest& request, const StepRecord& step,
                            std::vector<absl::Span<const uint32_t>>& member_ids);

}  // namespace kvkeep
