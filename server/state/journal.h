// The write-ahead log of one PoolState, in shared memory that the keeper holds: a snapshot, and the
// records since then in two alternating segments.
//
// Appending a record is a memory copy. When a segment is large enough it is closed, and a
// background thread compacts it: it loads the old snapshot, replays the segment, and saves a new
// snapshot. Thus the live state is never paused for a snapshot, the journal's size is bounded, and
// the recovery code is exercised continuously.
#pragma once

#include <array>
#include <atomic>
#include <cstdint>
#include <future>
#include <memory>
#include <string>
#include <thread>

#include "kernels/device/device.h"
#include "server/keeper/store.h"
#include "server/state/pool_state.h"
#include "server/state/snapshot_files.h"

namespace kvkeep {

// Not thread-safe, except for PrefaultPages. JournaledState's `state_mutex` guards it.
class Journal {
 public:
  struct Options {
    Store* store = nullptr;
    std::string entry_name;  // The keeper's entries for the journal are under this name.
    PoolStateOptions pool_state;
    // A segment is closed at this size, or at a larger size if the snapshot is large.
    int64_t segment_bytes = 8 << 20;
    // With std::launch::deferred, a segment is compacted on the appending thread when it is next
    // needed, which makes a simulation deterministic. That also happens if no thread can start.
    std::launch compaction_policy = std::launch::async;
  };

  // Creates an empty journal, and stores it in the keeper.
  static absl::StatusOr<std::unique_ptr<Journal>> Create(Options options);
  // Opens the journal in `entries`, and sets `state` to the state after its last complete record.
  // Returns kDataLoss on any corruption, including a record whose result digest differs on replay.
  static absl::StatusOr<std::unique_ptr<Journal>> RecoverFromKeeper(
      Options options, StoreEntries& entries, std::unique_ptr<PoolState>& state);
  ~Journal();

  // Faults in the memory for the next `record_bytes` of records, so that AppendRecord takes no page
  // faults under a lock. Thread-safe.
  void PrefaultPages(int64_t record_bytes) const;
  // REQUIRES: `state` has just applied `record`.
  void AppendRecord(const v1::Record& record, const PoolState& state);
  // Saves a snapshot of `state`, so that recovery has no record to replay.
  absl::Status WriteCheckpoint(const PoolState& state);
  // Prevents the journal from adding entries to the keeper, and from saving compacted snapshots.
  void StopKeeperWrites();

 private:
  struct Segment;

  explicit Journal(Options options);

  // Maps `segment_fds`, and takes the snapshot's entry from `entries`.
  absl::Status OpenFiles(absl::Span<const Fd> segment_fds, StoreEntries& entries);
  Segment& GetSegment(uint64_t generation) const;
  // Empties the segment of `generation`, and appends later records to it.
  void StartSegment(uint64_t generation);
  // Starts a new segment and compacts the current one, unless the last compaction is still running.
  void MaybeRotateSegment(const PoolState& state, int64_t segment_end);
  absl::StatusOr<std::unique_ptr<PoolState>> LoadSnapshot() const;
  absl::Status ReplaySegment(uint64_t generation, PoolState& state) const;
  absl::Status CompactSegment(uint64_t generation);
  void StartCompaction();
  void WaitForCompaction();

  const Options options_;
  std::array<DeviceResource, 2> segments_;
  uint64_t generation_ = 0;  // The generation of the segment that receives records.
  int64_t rotation_threshold_bytes_ = 0;

  // Until WaitForCompaction, only the compaction uses `snapshot_` and the closed segment.
  std::unique_ptr<SnapshotFiles> snapshot_;
  std::future<absl::Status> compaction_;
  std::thread compaction_thread_;
  absl::Status compaction_status_;
  std::atomic<bool> are_keeper_writes_stopped_ = false;
};

}  // namespace kvkeep
