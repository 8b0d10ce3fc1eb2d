// The state that all handles of one client share. Internal; thread-safe.
#pragma once

#include <atomic>
#include <cstdint>
#include <memory>

#include "absl/container/flat_hash_map.h"
#include "absl/container/flat_hash_set.h"
#include "absl/synchronization/mutex.h"
#include "client/cpp/buffer_registry.h"
#include "client/cpp/connection.h"
#include "client/cpp/launch_channel.h"

namespace kvkeep::client {

class PoolImpl;

struct ClientImpl : std::enable_shared_from_this<ClientImpl> {
  // Client::Connect sets `connection`, `launches` and `buffers`, which are constant afterwards.
  std::shared_ptr<Connection> connection;
  std::unique_ptr<LaunchChannel> launches;
  std::shared_ptr<BufferRegistry> buffers;

  // The counter starts at a random value, so that one client's sequence ids are invalid in another
  // client.
  std::atomic<uint64_t> last_sequence_id = 0;

  absl::Mutex pools_mutex;
  // The open pools, keyed by id. The client owns them, so that deferred work outlives their
  // handles.
  absl::flat_hash_map<uint64_t, std::shared_ptr<PoolImpl>> pools ABSL_GUARDED_BY(pools_mutex);
  // The pools for which the client has created a PageLease.
  absl::flat_hash_set<uint64_t> leased_pool_ids ABSL_GUARDED_BY(pools_mutex);
};

}  // namespace kvkeep::client
