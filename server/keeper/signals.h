// Delivers signals to a poll loop through a signalfd.
#pragma once

#include <initializer_list>

#include "absl/status/statusor.h"
#include "kernels/base/fd.h"

namespace kvkeep {

// Blocks `signal_numbers` in the calling thread and its future threads, and returns a signalfd for
// them.
absl::StatusOr<Fd> WatchSignals(std::initializer_list<int> signal_numbers);
// Returns the next signal number from `signals`, or 0 if the read fails.
int ReadSignal(const Fd& signals);

}  // namespace kvkeep
