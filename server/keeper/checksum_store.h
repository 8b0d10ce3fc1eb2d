// A Store that adds a checksum to each entry of another store. Thread-safe.
//
// The checksum covers the name, the value and the number of descriptors. It is appended to the
// value as a protobuf field, so any release can still parse the format entry. State of formats 1
// and 2 has no checksums, and remains readable by its own release until EnableChecksums. That call
// stores the checksum of each existing entry in a companion entry named "checksum/HEX".
#pragma once

#include <atomic>
#include <cstdint>
#include <map>
#include <string>
#include <vector>

#include "absl/synchronization/mutex.h"
#include "server/keeper/store.h"

namespace kvkeep {

class ChecksumStore final : public Store {
 public:
  // Verifies `entries`, which are the contents of `store`, and strips their checksums. It does not
  // modify `store`.
  ChecksumStore(Store& store, StoreEntries& entries);

  // Logs each entry that failed its checksum, and removes it from `entries` and from the store. For
  // a pool's entry, only the pool's root entry is removed, so that recovery drops the pool.
  void DropCorruptEntries(StoreEntries& entries);

  // Returns whether new entries get a checksum, which is false for state of an earlier format.
  bool checksums_enabled() const { return checksums_enabled_; }
  // Atomically puts `format_value` as the format entry and makes checksums mandatory.
  absl::Status EnableChecksums(const std::string& format_value) ABSL_LOCKS_EXCLUDED(mutex_);

  absl::Status PutEntry(const std::string& name, const std::string& value,
                        absl::Span<const int> fds) override ABSL_LOCKS_EXCLUDED(mutex_);
  void RemoveEntry(const std::string& name) override { store_.RemoveEntry(name); }

 private:
  absl::Status PutWithChecksum(const std::string& name, std::string value,
                               absl::Span<const int> fds);

  Store& store_;
  std::vector<std::string> corrupt_names_;
  std::vector<std::string> unused_companion_names_;
  std::atomic<bool> checksums_enabled_ = false;

  absl::Mutex mutex_;
  // The checksums of the stored entries, by name. It is used only until checksums are enabled.
  std::map<std::string, uint64_t> pending_checksums_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace kvkeep
