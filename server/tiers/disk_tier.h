// Manages the life cycle of a pool's disk tier: opens the files, retrying after a timeout, applies
// the logged drops that are newer than the files' epoch, and removes the files.
#pragma once

#include <atomic>
#include <functional>
#include <memory>
#include <optional>
#include <string>

#include "server/base/task_queue.h"
#include "server/keeper/store.h"
#include "server/memory/page_copier.h"
#include "server/tiers/disk_files.h"
#include "server/tiers/drop_log.h"
#include "server/tiers/tier.h"

namespace kvkeep {

// Calls DiskTierLocation::RemoveUnlockedFiles. After `timeout` it returns kDeadlineExceeded, and
// the removal continues in the background.
absl::Status RemoveUnlockedDiskFiles(const DiskTierLocation& location, absl::Duration timeout);

// Thread-safe. Every call is bounded by the timeouts of disk_files.h.
class DiskTier {
 public:
  struct Options {
    DiskTierLocation location;
    int32_t slot_count = 0;
    EvictionKind eviction = {};
    // The name of the keeper entry (state format 2) that marks the files as having missed a drop.
    // Empty if there is no such entry.
    std::string invalidation_entry_name;
    bool is_recovered = false;  // True if the pool was recovered from a previous server.
    // `on_open` is called once, with no lock held, before the first successful OpenTier returns.
    std::function<void(Tier&)> on_open;
  };

  DiskTier(Options options, const PoolPages& pages, DropLog& drop_log, Store& store);
  ~DiskTier();

  // Returns null until OpenTier has succeeded.
  Tier* tier() const { return tier_.load(); }
  // Returns whether a previous server's files may exist elsewhere, such as on an unmounted disk.
  bool MayHaveAbsentFiles() const { return options_.is_recovered && !found_earlier_files_; }
  const DiskTierLocation& location() const { return options_.location; }

  // Opens the tier unless it is open already. Waits for a concurrent OpenTier to return first.
  absl::Status OpenTier(CancelCheck is_cancelled) ABSL_LOCKS_EXCLUDED(mutex_);
  // Calls OpenTier on a background thread, and retries while it times out or the files are locked.
  void OpenInBackground() ABSL_LOCKS_EXCLUDED(mutex_);
  // Blocks until the first background OpenTier has returned, or until `deadline`.
  void WaitForFirstOpen(absl::Time deadline) ABSL_LOCKS_EXCLUDED(mutex_);

  // Opens the tier if necessary, then calls Tier::DropPages and Tier::WaitForDrops. Sets
  // `page_count` even on failure. Files that cannot be opened or cannot record the drop are
  // removed. Missing files are not an error if the drop is logged, that is, if `epoch` is not
  // DropLog::kNoEpoch.
  absl::Status DropPages(std::optional<ScopeTag> scope, uint64_t epoch, int64_t& page_count,
                         CancelCheck is_cancelled) ABSL_LOCKS_EXCLUDED(mutex_);
  // Opens the tier if necessary, then calls Tier::SyncPages.
  absl::Status SyncPages(CancelCheck is_cancelled);

  // Stops the writer thread and any OpenTier in progress.
  void StopTier() ABSL_LOCKS_EXCLUDED(mutex_);
  absl::Status RemoveFiles(CancelCheck is_cancelled) ABSL_LOCKS_EXCLUDED(mutex_);
  v1::TierStatus GetStatus() const ABSL_LOCKS_EXCLUDED(mutex_);

 private:
  absl::Status OpenFiles(CancelCheck is_cancelled) ABSL_LOCKS_EXCLUDED(mutex_);
  // Applies the logged drops after `epoch` to `tier`, then stores `tier` in `tier_`.
  absl::Status ApplyLoggedDropsAndPublish(std::unique_ptr<Tier>& tier, uint64_t epoch,
                                          CancelCheck is_cancelled) ABSL_LOCKS_EXCLUDED(mutex_);
  absl::Status CheckFilesNotRemoved() const ABSL_LOCKS_EXCLUDED(mutex_);

  const Options options_;
  const PoolPages& pages_;
  DropLog& drop_log_;
  Store& store_;
  DiskExecutor executor_;  // Opens and removes the files.
  std::atomic<Tier*> tier_ = nullptr;
  std::atomic<bool> is_stopping_ = false;
  std::atomic<bool> found_earlier_files_ = false;

  mutable absl::Mutex mutex_;  // Never held during I/O.
  std::shared_ptr<const DiskFiles> files_ ABSL_GUARDED_BY(mutex_);
  std::unique_ptr<Tier> owned_tier_ ABSL_GUARDED_BY(mutex_);
  bool is_opening_ ABSL_GUARDED_BY(mutex_) = false;
  std::optional<absl::Status> open_status_
      ABSL_GUARDED_BY(mutex_);  // The result of the last OpenTier.
  uint64_t drop_count_ ABSL_GUARDED_BY(mutex_) = 0;
  // The epoch and the page count of the last logged drop that removed pages.
  std::pair<uint64_t, int64_t> last_logged_drop_ ABSL_GUARDED_BY(mutex_);
  bool are_open_files_removed_ ABSL_GUARDED_BY(mutex_) = false;

  TaskQueue opener_{1, 1};
};

}  // namespace kvkeep
