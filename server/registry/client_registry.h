// Opens, looks up, expires and closes the daemon's clients. Clients are stored in the keeper, so
// they survive a server restart. Thread-safe.
#pragma once

#include <sys/types.h>

#include <cstdint>
#include <functional>
#include <memory>
#include <string>
#include <thread>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/synchronization/mutex.h"
#include "server/auth/credentials.h"
#include "server/registry/pool_registry.h"
#include "server/registry/registered_client.h"

namespace kvkeep {

// A connection to the local socket. `process` (a pidfd) and `client` are set by its hello request.
struct LocalConnection {
  Fd socket;
  Fd process;
  std::shared_ptr<RegisteredClient> client;
};

class ClientRegistry;

// Registers a long-running RPC of a client, such as a wait for a step or a stream of rows, so that
// closing the client cancels it. The registration does not extend the client's lease.
class ClientCall {
 public:
  ClientCall(ClientRegistry& clients, uint64_t client_id, std::function<void()> cancel)
      : clients_(clients), client_id_(client_id), cancel_(std::move(cancel)) {}
  ClientCall(const ClientCall&) = delete;
  ~ClientCall();

  // Restarts the client's lease; call it for each message. Returns false if the client is closed.
  bool RenewLease();
  bool IsClientClosed() const;

 private:
  friend class ClientRegistry;

  ClientRegistry& clients_;
  const uint64_t client_id_;
  const std::function<void()> cancel_;
};

class ClientRegistry {
 public:
  // The client limits apply per credential, so that no credential can exhaust another credential's
  // quota.
  static constexpr int kMaxLocalClients = 4096;
  static constexpr int kMaxCredentialClients = 256;

  explicit ClientRegistry(PoolRegistry& pools);
  ~ClientRegistry();

  // Restores the clients in `entries` with renewed leases. Returns the connections of the local
  // clients, whose sessions the caller must restart.
  std::vector<LocalConnection> RecoverClients(StoreEntries& entries) ABSL_LOCKS_EXCLUDED(mutex_);

  // Opens a client with a lease. The lease is suspended while a pointer returned by OpenClient or
  // AcquireClient exists, and the client is closed once no such pointer has existed for the
  // duration `lease`.
  absl::StatusOr<std::shared_ptr<RegisteredClient>> OpenClient(
      absl::Duration lease, const Credential& owner = Credential::GetLocalCredential())
      ABSL_LOCKS_EXCLUDED(open_mutex_, mutex_);
  // Opens a client with no lease for a connection to the local socket. `process` is a pidfd.
  absl::StatusOr<std::shared_ptr<RegisteredClient>> OpenLocalClient(const Fd& socket,
                                                                    const Fd& process)
      ABSL_LOCKS_EXCLUDED(open_mutex_, mutex_);
  // Returns kNotFound if there is no client `id`, or if `caller` is a TCP credential other than the
  // one that opened it.
  absl::StatusOr<std::shared_ptr<RegisteredClient>> AcquireClient(
      uint64_t id, const Credential& caller = Credential::GetLocalCredential())
      ABSL_LOCKS_EXCLUDED(mutex_);
  // Registers an RPC of client `id`. If the client is closed first, `cancel` is called with
  // `mutex_` held, so it must not block.
  absl::StatusOr<std::unique_ptr<ClientCall>> RegisterCall(uint64_t id, const Credential& caller,
                                                           std::function<void()> cancel)
      ABSL_LOCKS_EXCLUDED(mutex_);
  // Returns the pools in which `client` may own sequences, steps or workers.
  std::vector<std::shared_ptr<Pool>> ListUsedPools(RegisteredClient& client);
  // Releases the client's sequences and aborts its steps in every pool. `before_drop` is called
  // first for each pool, possibly concurrently. The keeper entry of a local client is left for its
  // session to remove.
  void CloseClient(
      RegisteredClient& client, absl::FunctionRef<void(Pool&)> before_drop = [](Pool&) {})
      ABSL_LOCKS_EXCLUDED(mutex_);
  // Closes client `id` on behalf of an operator, and waits until it is closed. A local client's
  // workers are retired as if it had closed its socket.
  absl::Status ReleaseClient(ClientId id) ABSL_LOCKS_EXCLUDED(mutex_);

  struct ClientSummary {
    ClientId id = {};
    std::string credential_name;
    pid_t pid = 0;  // Set for a local client in this process's PID namespace.
    // `lease` and `idle_time` are zero for a local client.
    absl::Duration lease;
    absl::Duration idle_time;
  };
  std::vector<ClientSummary> ListClients() ABSL_LOCKS_EXCLUDED(mutex_);
  int CountClients() ABSL_LOCKS_EXCLUDED(mutex_);
  int CountClientsByOwner(const Credential& owner) ABSL_LOCKS_EXCLUDED(mutex_);

  // Creates the shared page for a local client's launch tickets, and returns its descriptor.
  absl::StatusOr<Fd> CreateLaunchTickets(RegisteredClient& client);
  // Wakes the sweeper, which closes idle CUDA IPC imports. Call it after a client may have imported
  // an allocation.
  void ScheduleImportSweep() ABSL_LOCKS_EXCLUDED(mutex_);

 private:
  friend class ClientCall;

  struct Entry {
    std::shared_ptr<RegisteredClient> client;
    absl::Duration lease;
    int reference_count = 0;
    bool is_expiring = false;  // Whether a thread is closing the client.
    absl::Time idle_since;
    std::vector<const ClientCall*> calls;
    // A local client's socket, or -1. The session closes the socket only after CloseClient has
    // returned.
    int socket = -1;
    pid_t pid = 0;
  };

  absl::StatusOr<std::shared_ptr<RegisteredClient>> OpenClient(absl::Duration lease,
                                                               const Credential& owner,
                                                               absl::Span<const int> fds);
  // `socket` is -1 for a client that has a lease.
  std::shared_ptr<RegisteredClient> InsertClient(const v1::StoredClient& stored, int socket,
                                                 bool is_recovered) ABSL_LOCKS_EXCLUDED(mutex_);
  absl::Status StartSweeper() ABSL_EXCLUSIVE_LOCKS_REQUIRED(open_mutex_);
  void RunSweepLoop() ABSL_LOCKS_EXCLUDED(mutex_);
  // Closes expired clients and idle imports. Returns whether a lease or an import remains.
  bool SweepClients() ABSL_LOCKS_EXCLUDED(mutex_);
  // Closes `client` on a new thread, so that a busy pool does not delay other clients' expiry.
  void CloseExpiredClient(const std::shared_ptr<RegisteredClient>& client);

  PoolRegistry& pools_;
  Store& store_;
  // Makes the check of the client limit and the insertion atomic.
  absl::Mutex open_mutex_ ABSL_ACQUIRED_BEFORE(mutex_);
  absl::Mutex mutex_;
  absl::flat_hash_map<uint64_t, Entry> entries_ ABSL_GUARDED_BY(mutex_);
  bool is_sweep_requested_ ABSL_GUARDED_BY(mutex_) = false;
  bool is_stopping_ ABSL_GUARDED_BY(mutex_) = false;
  int expiring_count_ ABSL_GUARDED_BY(mutex_) = 0;
  std::thread sweeper_ ABSL_GUARDED_BY(open_mutex_);
};

}  // namespace kvkeep
