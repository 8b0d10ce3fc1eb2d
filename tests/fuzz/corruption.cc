#include "tests/fuzz/corruption.h"

#include <unistd.h>

#include <algorithm>
#include <cstring>

#include "kernels/base/status_macros.h"

namespace kvkeep::fuzz {

void ApplyPatch(const Patch& patch, absl::Span<char> bytes) {
  const int64_t size = std::ssize(bytes);
  if (size == 0) return;
  const auto target = bytes.subspan((patch.offset() % size + size) % size, 1 << patch.width() % 4);
  const int64_t value = patch.value();
  std::memcpy(target.data(), &value, target.size());
}

void GenerateRandomPatches(Action::Corruption& corruption, std::minstd_rand& random) {
  corruption.Clear();
  const uint32_t kind = random() % 4;
  // Entry 0 is the pool's descriptor, which has the longest value.
  corruption.set_entry(kind == 0 && random() % 4 != 0 ? 0 : random() % 8);
  for (uint32_t remaining_count = 1 + random() % (kind > 1 ? 16 : 2); remaining_count > 0;
       --remaining_count) {
    Patch& patch = *(kind == 0   ? corruption.add_value()
                     : kind == 1 ? corruption.add_memory()
                                 : corruption.add_snapshot());
    // The offsets skip the middle of a snapshot, which holds the eviction policy's statistics.
    patch.set_offset(static_cast<int32_t>(random() % 2048) - 1024);
    patch.set_value(random() % 4 == 0 ? random() : random() % 16);
  }
}

absl::Status ForgeRecords(const Action::Corruption& corruption, const Journal::Options& options,
                          StoreEntries entries) {
  if (corruption.records().empty() && corruption.snapshot().empty()) return absl::OkStatus();
  std::unique_ptr<PoolState> state;
  KVKEEP_ASSIGN_OR_RETURN(const auto journal, Journal::RecoverFromKeeper(options, entries, state));
  absl::Status first_error;
  for (const Patch& patch : corruption.snapshot()) {
    std::string bytes = state->SaveSnapshot();
    ApplyPatch(patch, absl::MakeSpan(bytes));
    auto loaded = PoolState::LoadSnapshot(options.pool_state, bytes);
    if (loaded.ok()) state.swap(*loaded);
    first_error.Update(loaded.status());
  }
  if (!corruption.snapshot().empty()) KVKEEP_RETURN_IF_ERROR(journal->WriteCheckpoint(*state));
  for (const v1::Record& record : corruption.records()) {
    const absl::Status status = state->ReplayRecord(record);
    if (status.ok()) journal->AppendRecord(record, *state);
    first_error.Update(status);
  }
  return first_error;
}

void CorruptEntries(const Action::Corruption& corruption, StoreEntries& entries) {
  if (entries.empty()) return;
  const auto entry = std::next(entries.begin(), corruption.entry() % entries.size());
  for (const Patch& patch : corruption.value())
    ApplyPatch(patch, absl::MakeSpan(entry->second.value));
  for (const Fd& fd : entry->second.fds) {
    char prefix[2048];
    const ssize_t bytes = std::max<ssize_t>(pread(fd.get(), prefix, sizeof(prefix), 0), 0);
    for (const Patch& patch : corruption.memory()) ApplyPatch(patch, absl::MakeSpan(prefix, bytes));
    if (pwrite(fd.get(), prefix, bytes, 0) != bytes) std::abort();
  }
  if (corruption.remove_entry()) entries.erase(entry);
}

}  // namespace kvkeep::fuzz
