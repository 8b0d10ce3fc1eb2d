// Helpers for the commands that connect to a daemon.
#pragma once

#include <string>
#include <vector>

#include "absl/strings/str_cat.h"
#include "client/cli/command.h"
#include "client/cli/json_object.h"
#include "client/cli/progress_indicator.h"
#include "client/cli/terminal.h"
#include "client/cpp/client.h"
#include "kernels/base/byte_size.h"
#include "kernels/base/status_macros.h"

namespace kvkeep::cli {

using absl::StrCat;
using absl::StrFormat;
using client::Client;

absl::StatusOr<Client> ConnectToDaemon(const Arguments& arguments);
// Opens the pool that kPoolOperand names, which registers this process as a client.
absl::StatusOr<client::Pool> OpenPool(const Arguments& arguments);
// Returns the value of kLimitFlag.
absl::StatusOr<int64_t> GetListLimit(const Arguments& arguments);

// Prints `json` if --json is set, and `line` otherwise. Always returns OK.
absl::Status PrintResult(const Arguments& arguments, const JsonObject& json,
                         const std::string& line);

// Returns the pool's status with the PoolInfo fields at the top level, where scripts expect `name`.
JsonObject MakePoolJson(const v1::PoolStatus& pool);
// Formats the current size of the pool's pages, as "8 GiB", or "2 x 8 GiB" for two shards.
std::string FormatPoolSize(const v1::PoolStatus& pool);
// Describes the conditions that block the pending `resize`.
std::string DescribePendingResize(const v1::ResizeStatus& resize);

Table MakeClientTable(const v1::ListClientsResponse& list);

}  // namespace kvkeep::cli
