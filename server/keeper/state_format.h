// The format version of the state that a server stores in the keeper.
#pragma once

#include <cstdint>
#include <string>

#include "server/keeper/store.h"

namespace kvkeep {

// The version is incremented whenever an older server would misread a newer server's state.
inline constexpr int kStateFormat = 3;
inline constexpr char kFormatEntry[] = "format";

constexpr bool SupportsStateFormat(int version) { return version >= 1 && version <= kStateFormat; }

// `kvkeepd --reads-format N` exits with kReadsFormatExit if it supports format N. The code is not
// 0, which an unrelated program might return.
inline constexpr char kReadsFormatFlag[] = "--reads-format";
inline constexpr int kReadsFormatExit = 42;

// Runs `binary` to check that it supports state format `version`, with a timeout of 10 s.
absl::Status CheckBinarySupportsFormat(const std::string& binary, int version);

// Returns an error if this binary cannot read the format of `entries`.
absl::Status CheckStateFormat(const StoreEntries& entries);
// Checks the format, increments the stored start count, and returns its previous value. The format
// version is not raised, so a rollback remains possible.
absl::StatusOr<int32_t> AdoptStateFormat(StoreEntries& entries, Store& store);
// Returns the value of the format entry for kStateFormat.
std::string EncodeStateFormat(int32_t start_count);

}  // namespace kvkeep
