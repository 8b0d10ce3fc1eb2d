// The constant inputs of a pool: its descriptor and the daemon-wide objects that it depends on.
#pragma once

#include <cstdint>
#include <future>
#include <memory>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "kvkeep/v1/stored.pb.h"
#include "server/base/timed_wait.h"
#include "server/cache/cache.h"
#include "server/keeper/store.h"
#include "server/memory/device_executor.h"
#include "server/state/journal.h"
#include "server/tiers/page_source.h"

namespace kvkeep {

class Pool;

// The other daemons from which pools may fetch pages, by their configured names. Implementations
// are thread-safe.
class PeerDirectory {
 public:
  virtual ~PeerDirectory() = default;

  virtual bool empty() const = 0;
  // Returns an error if no peer is configured under `peer_name`.
  virtual absl::Status CheckPeerName(const std::string& peer_name) const = 0;
  // Requests from a peer the pages of the prompt's first `token_count` tokens, of which `pool` and
  // its tiers have `local_token_count`. Returns null, within a bounded time, if the peer has no
  // further page or is unreachable. The caller holds no lock.
  virtual std::unique_ptr<PageSource> RequestPrefix(Pool& pool, const std::string& peer_name,
                                                    const v1::Prompt& prompt_proto,
                                                    const Prompt& prompt, int32_t local_token_count,
                                                    int32_t token_count,
                                                    CancelCheck is_cancelled) = 0;
};

// The objects and settings that all pools of a daemon share. The objects must outlive the pools.
struct PoolDependencies {
  bool HasPeers() const { return peers != nullptr && !peers->empty(); }

  Store* store = nullptr;
  std::vector<DeviceExecutor*> executors;  // Shard i is on executors[i % executors.size()].
  int64_t journal_segment_bytes = Journal::Options().segment_bytes;
  std::launch journal_compaction_policy = Journal::Options().compaction_policy;
  PeerDirectory* peers = nullptr;  // Null if peer transfers are disabled.
  std::string drop_log_directory;  // See DropLog.
};

struct PoolConfig {
  const v1::PoolInfo& info() const { return descriptor.info(); }
  Store& store() const { return *dependencies.store; }

  v1::StoredPool descriptor;
  CacheOptions cache_options;
  std::string entry_name;  // The keeper's entries for the pool are under this name.
  PoolDependencies dependencies;
};

}  // namespace kvkeep
