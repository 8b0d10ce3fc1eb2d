// Stores a pool's latest snapshot in two memfds that the keeper holds. Saves alternate between the
// files, so a save needs neither a new descriptor nor a response from the keeper, and a crash
// during a save leaves the previous snapshot intact.
//
// Each file is either empty, or a SnapshotHeader followed by the snapshot's bytes.
#pragma once

#include <array>
#include <cstdint>
#include <memory>
#include <string>

#include "absl/synchronization/mutex.h"
#include "kernels/device/device.h"
#include "server/keeper/store.h"

namespace kvkeep {

struct SnapshotHeader {
  // The generation of the first journal segment that the snapshot does not cover. It is 0 while the
  // file is incomplete.
  uint64_t next_generation = 0;
  int64_t bytes = 0;
  uint64_t checksum = 0;
};

// Returns a checksum of `data` that is seeded with its position in the journal, so that stale data
// from another generation or offset fails verification.
uint64_t ComputeJournalChecksum(absl::string_view data, uint64_t generation, int64_t offset);

// Not thread-safe, except for StopKeeperWrites.
class SnapshotFiles {
 public:
  // Takes the entry `entry_name` from `entries`. If there is none, there is no snapshot yet. An
  // entry of state format 1 or 2 remains in `store` until the first SaveSnapshot.
  static absl::StatusOr<std::unique_ptr<SnapshotFiles>> Open(Store& store, std::string entry_name,
                                                             StoreEntries& entries);

  // Stores the two files in the keeper, unless it already has them.
  absl::Status PersistDescriptors() ABSL_LOCKS_EXCLUDED(mutex_);
  // Prevents later calls of PersistDescriptors and SaveSnapshot from adding an entry to the keeper.
  void StopKeeperWrites() ABSL_LOCKS_EXCLUDED(mutex_);

  bool has_snapshot() const { return current_file_ != nullptr; }
  uint64_t next_generation() const { return has_snapshot() ? header_.next_generation : 1; }
  int64_t snapshot_bytes() const { return header_.bytes; }

  struct Snapshot {
    DeviceResource mapping;
    absl::string_view bytes;
  };
  // Returns kDataLoss if the snapshot's size or checksum is wrong. REQUIRES: has_snapshot().
  absl::StatusOr<Snapshot> MapSnapshot() const;
  // After an error, the keeper has either this snapshot or the previous one.
  absl::Status SaveSnapshot(absl::string_view bytes, uint64_t next_generation);

 private:
  SnapshotFiles(Store& store, std::string entry_name)
      : store_(store), entry_name_(std::move(entry_name)) {}

  absl::Status ReadHeaders();
  absl::Status CreateFiles();

  Store& store_;
  const std::string entry_name_;
  std::array<Fd, 2> files_;
  Fd headerless_file_;  // The snapshot of state format 1 or 2.
  const Fd* current_file_ = nullptr;
  SnapshotHeader header_;
  bool is_persisted_ = false;

  absl::Mutex mutex_;
  bool are_keeper_writes_stopped_ ABSL_GUARDED_BY(mutex_) = false;
};

}  // namespace kvkeep
