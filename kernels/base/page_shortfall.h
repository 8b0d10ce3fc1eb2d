// The status payload that records how many more pages a failed allocation needed.
#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "absl/status/status.h"
#include "absl/strings/cord.h"
#include "absl/strings/numbers.h"
#include "kernels/base/status_macros.h"

namespace kvkeep {

inline constexpr char kShortfallPayload[] = "kvkeep/shortfall";

// Returns `status` with a payload that records a shortfall of `page_count` pages.
inline absl::Status AttachPageShortfall(absl::Status status, int64_t page_count) {
  // Uses the string_view constructor: clang 18 and later mangle the name of Cord's std::string
  // constructor differently from the g++ that built abseil.
  status.SetPayload(kShortfallPayload, absl::Cord(absl::string_view(std::to_string(page_count))));
  return status;
}

// Returns kResourceExhausted, with the shortfall attached, if `needed` exceeds `available`.
inline absl::Status CheckPagesAvailable(int64_t needed, int64_t available) {
  if (needed <= available) return absl::OkStatus();
  return AttachPageShortfall(
      ResourceExhausted("out of pages: need %d, %d are available (free or cached), shortfall %d",
                        needed, available, needed - available),
      needed - available);
}

// Returns the page count that AttachPageShortfall recorded, or nullopt if `status` has none.
inline std::optional<int64_t> GetPageShortfall(const absl::Status& status) {
  const auto payload = status.GetPayload(kShortfallPayload);
  int64_t page_count = 0;
  if (!payload || !absl::SimpleAtoi(std::string(*payload), &page_count)) return std::nullopt;
  return page_count;
}

}  // namespace kvkeep
