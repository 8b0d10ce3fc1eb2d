// The names of the scopes that are in use, and the times at which scopes were dropped. The cache
// itself stores only tags.
#pragma once

#include <cstddef>
#include <map>
#include <string>

#include "absl/time/time.h"
#include "kvkeep/v1/stored.pb.h"
#include "server/cache/cache.h"

namespace kvkeep {

// A component of PoolState. Deterministic and not thread-safe.
class ScopeTable {
 public:
  // Records the name of a scope in which `cache` has just added a sequence or pin. It occasionally
  // prunes unused names, in amortized constant time.
  void AddName(ScopeTag tag, const std::string& name, const Cache& cache);
  // Returns the name of `tag`, or null if it is unknown. The name is known while a sequence or pin
  // uses `tag`, unless all of those come from a snapshot of state format 1 or 2.
  const std::string* FindName(ScopeTag tag) const;

  // Records a drop. Only the kMaxDropCount most recently dropped scopes are retained.
  void RecordDrop(ScopeTag tag, absl::Time time);
  // Returns the time of the latest retained drop of `tag`, or absl::InfinitePast().
  absl::Time GetDropTime(ScopeTag tag) const;

  void SaveSnapshot(const Cache& cache, v1::StoredPoolState& snapshot) const;
  void LoadSnapshot(const v1::StoredPoolState& snapshot);

 private:
  static constexpr size_t kMaxDropCount = 1 << 16;
  static constexpr size_t kMinPruneInterval = 1024;

  std::map<ScopeTag, std::string> ListUsedNames(const Cache& cache) const;

  std::map<ScopeTag, std::string> names_;
  size_t prune_threshold_ = kMinPruneInterval;
  std::map<ScopeTag, absl::Time> drop_times_;
};

}  // namespace kvkeep
