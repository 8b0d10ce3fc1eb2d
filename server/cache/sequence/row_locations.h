// Maps the committed tokens of a sequence to the slots that store their rows.
#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "absl/status/statusor.h"
#include "server/cache/sequence/sequence.h"

namespace kvkeep {

struct RowLocations {
  // An unfinished step that writes some of the requested rows. If set, the other fields are empty.
  std::optional<StepId> blocked_by;
  std::vector<int32_t> slots;
  std::vector<PageId> pages;  // The pages that contain `slots`.
};

// Locates the rows of tokens [begin, end) in layer group `group`, omitting the tokens that have
// left a window. Adds no page references.
absl::StatusOr<RowLocations> LocateRows(const Sequence& sequence, int32_t page_tokens,
                                        int32_t group, int32_t begin, int32_t end);

}  // namespace kvkeep
