// The index file and the pages file of a pool's disk tier. docs/design/formats.md describes their
// format. Every function that accesses the file system can block, and must run in a DiskExecutor
// job.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "kernels/base/fd.h"
#include "server/tiers/storage_backend.h"

namespace kvkeep {

// The time for which a disk may make no progress before the caller gets an error or a miss.
inline constexpr absl::Duration kDiskReadTimeout = absl::Seconds(5);
// The timeout for opening or removing a tier's files, and for accessing the drop log.
inline constexpr absl::Duration kDiskMetadataTimeout = absl::Seconds(10);
inline constexpr absl::Duration kDiskWriteTimeout = absl::Seconds(20);

struct DiskTierLocation {
  // Returns a description of the tier for error and log messages.
  std::string GetDisplayName() const;
  // Returns `status` with `directory` replaced by a placeholder, for unprivileged callers.
  absl::Status RedactPath(const absl::Status& status) const;
  // Returns the size of the file system that contains `directory`, or its nearest existing
  // ancestor.
  absl::StatusOr<int64_t> GetFileSystemBytes() const;
  // Removes the files durably. Returns kAborted if a process has locked them, and kNotFound if
  // `directory` does not exist.
  absl::Status RemoveUnlockedFiles() const;

  std::string directory;
  std::string pool_name;
};

// Returns whether `status`, from DiskFiles::Open, reports a lack of disk space.
bool IsDiskFull(const absl::Status& status);

// The open files. The object is immutable, and therefore thread-safe.
class DiskFiles {
 public:
  static constexpr int kFormat = 1;

  struct OpenResult {
    std::shared_ptr<const DiskFiles> files;
    std::vector<SlotEntry> slot_table;
    uint64_t drop_epoch = 0;  // The epoch of the last drop that was applied to the files.
    bool is_new = false;      // True if the files did not exist or were empty.
  };
  // The index entries of consecutive slots.
  struct EntryRun {
    int32_t first_slot = 0;
    std::vector<SlotEntry> entries;
  };

  static int64_t ComputeSlotBytes(int64_t page_bytes);

  // Creates the directory and the files if necessary, locks the files, and reserves space for
  // `slot_count` slots, or for as many as fit. Returns kAborted if another process holds the lock.
  static absl::StatusOr<OpenResult> Open(const DiskTierLocation& location, int64_t slot_bytes,
                                         int32_t slot_count);

  const Fd& pages_file() const { return pages_file_; }
  int64_t slot_bytes() const { return slot_bytes_; }

  absl::Status WriteEntries(const EntryRun& run) const;
  absl::Status WriteHeader(uint64_t drop_epoch) const;
  // Zeroes `slot_count` slots from `first_slot`, and keeps their disk space reserved.
  absl::Status DiscardSlots(int32_t first_slot, int64_t slot_count) const;
  absl::Status SyncFiles() const;
  absl::Status CheckFilesLinked() const;
  // Removes the files durably, or truncates them if they have been renamed. Files that another
  // daemon has since created at the same paths are not removed.
  absl::Status RemoveFiles() const;

 private:
  DiskFiles(DiskTierLocation location, int64_t slot_bytes)
      : location_(std::move(location)), slot_bytes_(slot_bytes) {}

  // Returns the drop epoch, or std::nullopt if the index file is new or its header is corrupt.
  absl::StatusOr<std::optional<uint64_t>> ReadHeader() const;
  // Resizes both files for at most `slot_count` slots, and returns the number of slots that fit.
  absl::StatusOr<int32_t> ResizeFiles(int32_t slot_count) const;

  const DiskTierLocation location_;
  const int64_t slot_bytes_;
  Fd index_file_;
  Fd pages_file_;
};

}  // namespace kvkeep
