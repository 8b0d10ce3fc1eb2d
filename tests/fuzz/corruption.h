// Corrupts a pool's stored state.
#pragma once

#include <random>

#include "absl/types/span.h"
#include "server/state/journal.h"
#include "tests/fuzz/inputs.pb.h"

namespace kvkeep::fuzz {

void ApplyPatch(const Patch& patch, absl::Span<char> bytes);

// Replaces `corruption` with patches at random offsets, which field-by-field mutation would take
// long to reach.
void GenerateRandomPatches(Action::Corruption& corruption, std::minstd_rand& random);

// Writes the corrupt records and snapshot through the journal, so that their checksums are valid.
// Returns the first error from replaying or loading them.
absl::Status ForgeRecords(const Action::Corruption& corruption, const Journal::Options& options,
                          StoreEntries entries);

// Patches or removes one of `entries`, without updating any checksum.
void CorruptEntries(const Action::Corruption& corruption, StoreEntries& entries);

}  // namespace kvkeep::fuzz
