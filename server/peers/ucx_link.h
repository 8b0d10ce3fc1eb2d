// A DataLink over UCX, which provides neither encryption nor authentication. LoadUcxLibrary and
// CreateUcxLink report errors as kFailedPrecondition.
#pragma once

#include <memory>
#include <string>

#include "absl/time/time.h"
#include "server/peers/data_link.h"

namespace kvkeep {

// Loads UCX and returns its version.
absl::StatusOr<std::string> LoadUcxLibrary();

// Creates a link that opens ports only on the comma-separated `devices`.
absl::StatusOr<std::unique_ptr<DataLink>> CreateUcxLink(const std::string& devices,
                                                        absl::Duration timeout);

}  // namespace kvkeep
