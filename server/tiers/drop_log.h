// A durable log of the drops for one pool name, stored outside disk_dir. A disk tier's files record
// the last drop that was applied to them, and apply the later ones when they are next opened.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"
#include "absl/time/time.h"
#include "server/cache/base/page_key.h"
#include "server/tiers/disk_executor.h"

namespace kvkeep {

// Returns the directory for the drop logs of the daemon in `runtime_dir`, derived from environment
// variables, or an empty string if none is set. Does not access the file system.
std::string GetDropLogDirectory(const std::string& runtime_dir);

// The log file exists only once the pool has had a disk tier or peers. Error messages contain no
// path. Thread-safe.
class DropLog {
 public:
  static constexpr uint64_t kNoEpoch = 0;

  struct Drop {
    uint64_t epoch = kNoEpoch;  // Unix time in nanoseconds, increased if necessary to be monotonic.
    std::optional<ScopeTag> scope;  // std::nullopt means all scopes.
  };

  // An empty `directory` disables the log.
  DropLog(std::string directory, const std::string& pool_name);

  // Returns the drops, oldest first. Creates a missing file, and logs a warning if that fails.
  absl::StatusOr<std::vector<Drop>> CreateOrReadLog(CancelCheck is_cancelled);
  // Returns the time of the latest drop of `scope`, or absl::InfinitePast(). Only the first
  // successful call reads the file, so drops that are appended later are not reported.
  absl::StatusOr<absl::Time> FindEarlierDropTime(ScopeTag scope, CancelCheck is_cancelled)
      ABSL_LOCKS_EXCLUDED(mutex_);
  // Records a drop durably and returns its epoch. Returns kNoEpoch if the file does not exist.
  absl::StatusOr<uint64_t> AppendDrop(std::optional<ScopeTag> scope, CancelCheck is_cancelled);

 private:
  const std::string directory_;
  const std::string path_;
  DiskExecutor executor_;

  absl::Mutex mutex_;  // Never held during I/O.
  std::optional<std::map<ScopeTag, uint64_t>> earlier_epochs_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace kvkeep
