// A pool's host tier and disk tier, both optional. Thread-safe.
//
// server/pool/prefix_loader.h describes a load's stages in the pool. TierSet::ContainsKey is called
// with the pool's state_mutex held, and takes TierIndex::mutex_. TierSet::LoadPages is called with
// no lock held, and calls Tier::LoadPages on the host tier and then on the disk tier:
//
//   Stage                                          Locks held
//   1. TierIndex::BeginRead references the slots   TierIndex::mutex_, for 256 slots at a time
//   2. StorageBackend::ReadSlots
//      host: PageCopier copies into the pool       HostBackend::reader_mutex_, then
//                                                  PoolPages::mapping_mutex (shared)
//      disk: a. wait for earlier loads (FIFO)      DiskBackend::read_queue_mutex_ (queue only)
//            b. DiskQueue reads into staging       DiskExecutor's mutex, to submit and await a job
//            c. PageCopier copies into the pool    PoolPages::mapping_mutex (shared)
//   3. TierIndex::EndRead releases the slots       TierIndex::mutex_, for 256 slots at a time
//
// Writes are asynchronous. With state_mutex held, the pool's cache notifies WriteRequestQueue,
// which wakes the tier's writer thread (Tier::mutex_). That thread runs TierWriter, which takes
// TierIndex::mutex_ between copies and never takes state_mutex.
#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <string>

#include "kvkeep/v1/stored.pb.h"
#include "server/tiers/disk_tier.h"

namespace kvkeep {

// Validates the tier options of `spec`, and sets the tier fields of `pool`. `capacity_bytes`, if
// set, replaces the measured sizes of this host's memory and file system.
absl::Status ResolveTierSizes(const v1::PoolSpec& spec, std::optional<int64_t> capacity_bytes,
                              v1::StoredPool& pool);

class TierSet {
 public:
  // `pages` and `store` must outlive the tiers.
  struct Options {
    const v1::StoredPool& descriptor;
    const PoolPages& pages;
    EvictionKind eviction;
    Store& store;
    std::string entry_name;          // The prefix of the pool's keeper entries.
    std::string drop_log_directory;  // Passed to DropLog.
    bool has_peers = false;          // If true, drops are logged even without a disk tier.
    std::function<void(Tier&)> on_disk_open;
  };

  // For a new pool, `entries` is null, and a tier that cannot be opened is an error unless the disk
  // is full. A recovered pool continues without such a tier, and the caller must open disk().
  static absl::StatusOr<std::unique_ptr<TierSet>> Create(const Options& options,
                                                         StoreEntries* entries);

  // host() and disk() return null if that tier is disabled.
  Tier* host() const { return host_.get(); }
  DiskTier* disk() { return disk_ ? &*disk_ : nullptr; }
  DropLog& drop_log() { return drop_log_; }
  bool empty() const { return !host_ && !disk_; }

  // Contains and LoadPages call the Tier methods of the same names, on the fastest tier first.
  bool ContainsKey(const PageKey& key) const;
  void LoadPages(absl::Span<PageLoad> pages, CancelCheck is_cancelled);

  // To drop pages, call LogDrop, drop the pages in the pool, and call DropPages with the logged
  // epoch. DropPages unindexes the pages even if it fails, and sets `page_count` to the largest
  // number of pages dropped from one tier. The error messages of LogDrop, DropPages and SyncTiers
  // contain no path.
  absl::StatusOr<uint64_t> LogDrop(std::optional<ScopeTag> scope, CancelCheck is_cancelled);
  absl::Status DropPages(std::optional<ScopeTag> scope, uint64_t epoch, int64_t& page_count,
                         CancelCheck is_cancelled);
  absl::Status SyncTiers(CancelCheck is_cancelled);

  // Stops the tiers' threads, and cancels all waits for them.
  void StopTiers();
  // Calls StopTiers, and removes the disk tier's files.
  absl::Status DeleteFiles();
  // Calls DeleteFiles if the disk tier is open and stores no page.
  void DeleteFilesIfEmpty();
  void FillStatus(v1::PoolStatus& status) const;

 private:
  explicit TierSet(const Options& options);

  absl::Status OpenHostTier(const Options& options, const std::string& entry_name,
                            StoreEntry entry);

  const int64_t page_bytes_;
  const bool has_peers_;
  DropLog drop_log_;
  std::unique_ptr<Tier> host_;
  absl::Status host_error_;  // The reason why a recovered pool has no host tier.
  std::optional<DiskTier> disk_;
};

}  // namespace kvkeep
