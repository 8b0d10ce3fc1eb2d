#include "server/registry/client_registry.h"

#include <sys/socket.h>

#include <algorithm>
#include <vector>

#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"
#include "kernels/base/random_id.h"
#include "kernels/base/status_macros.h"
#include "kernels/base/thread.h"
#include "server/base/log.h"
#include "server/registry/for_each_pool.h"

namespace kvkeep {
namespace {

constexpr absl::Duration kSweepPeriod = absl::Milliseconds(250);
// A sweep delayed by more than kServerPauseThreshold means that the server was paused and could not
// receive lease renewals.
constexpr absl::Duration kServerPauseThreshold = absl::Seconds(1);
constexpr absl::Duration kReleaseTimeout = absl::Seconds(20);

}  // namespace

ClientCall::~ClientCall() {
  const absl::MutexLock lock(&clients_.mutex_);
  const auto entry = clients_.entries_.find(client_id_);
  if (entry != clients_.entries_.end()) std::erase(entry->second.calls, this);
}

bool ClientCall::RenewLease() { return clients_.AcquireClient(client_id_).ok(); }

bool ClientCall::IsClientClosed() const {
  const absl::MutexLock lock(&clients_.mutex_);
  return !clients_.entries_.contains(client_id_);
}

ClientRegistry::ClientRegistry(PoolRegistry& pools)
    : pools_(pools), store_(*pools.dependencies().store) {
  const absl::MutexLock open_lock(&open_mutex_);
  if (const absl::Status status = StartSweeper(); !status.ok()) {
    LogWarning("%s; leases do not expire until the next client is opened", status.message());
  }
}

ClientRegistry::~ClientRegistry() {
  {
    const absl::MutexLock lock(&mutex_);
    is_stopping_ = is_sweep_requested_ = true;
  }
  {
    const absl::MutexLock open_lock(&open_mutex_);
    if (sweeper_.joinable()) sweeper_.join();
  }
  const auto none_expiring = [this]() ABSL_SHARED_LOCKS_REQUIRED(mutex_) {
    return expiring_count_ == 0;
  };
  const absl::MutexLock lock(&mutex_, absl::Condition(&none_expiring));
}

absl::Status ClientRegistry::StartSweeper() {
  if (sweeper_.joinable()) return absl::OkStatus();
  KVKEEP_ASSIGN_OR_RETURN(sweeper_, StartThread([this] { RunSweepLoop(); }));
  return absl::OkStatus();
}

std::shared_ptr<RegisteredClient> ClientRegistry::InsertClient(const v1::StoredClient& stored,
                                                               int socket, bool is_recovered) {
  auto client = std::make_shared<RegisteredClient>();
  client->id = ClientId{stored.id()};
  client->is_local = socket >= 0;
  client->is_recovered = is_recovered;
  client->credential_name = stored.credential();
  ucred peer = {};
  socklen_t bytes = sizeof(peer);
  if (client->is_local) getsockopt(socket, SOL_SOCKET, SO_PEERCRED, &peer, &bytes);
  const absl::MutexLock lock(&mutex_);
  entries_[stored.id()] = {.client = client,
                           .lease = absl::Seconds(stored.lease_seconds()),
                           .idle_since = absl::Now(),
                           .socket = socket,
                           .pid = peer.pid};
  is_sweep_requested_ = true;
  return client;
}

std::vector<LocalConnection> ClientRegistry::RecoverClients(StoreEntries& entries) {
  std::vector<LocalConnection> connections;
  for (StoreEntries client_entries = ExtractTree(entries, "client"); !client_entries.empty();) {
    const std::string name = client_entries.begin()->first;
    StoreEntries tree = ExtractTree(client_entries, name);
    v1::StoredClient stored;
    absl::StatusOr<std::vector<Fd>> fds = TakeEntry(tree, name, stored);
    if (!fds.ok() || stored.id() == 0) {
      store_.RemoveEntry(name);
      continue;
    }
    const std::shared_ptr<RegisteredClient> client =
        InsertClient(stored, fds->size() == 2 ? (*fds)[0].get() : -1, /*is_recovered=*/true);
    if (client->is_local)
      connections.push_back({std::move((*fds)[0]), std::move((*fds)[1]), client});
    if (auto tickets = tree.extract(client->GetLaunchTicketsEntryName())) {
      for (const Fd& page : tickets.mapped().fds) client->MapLaunchTickets(page).IgnoreError();
    }
    while (!tree.empty()) {
      const std::string buffer = tree.begin()->first;
      auto memory = SharedMemory::RecoverFromKeeper(tree, buffer, pools_.dependencies().executors);
      uint64_t id = 0;
      if (!memory.ok() || !absl::SimpleAtoi(buffer.substr(buffer.rfind('/') + 1), &id) ||
          !client->memory.AddBuffer(id, std::move(memory->mapping), memory->executor->device().id())
               .ok()) {
        LogWarning("cannot recover buffer %s; dropping it: %s", buffer, memory.status().message());
        store_.RemoveEntry(buffer);
      }
    }
  }
  return connections;
}

absl::StatusOr<std::shared_ptr<RegisteredClient>> ClientRegistry::OpenClient(
    absl::Duration lease, const Credential& owner, absl::Span<const int> fds) {
  const absl::MutexLock open_lock(&open_mutex_);
  KVKEEP_RETURN_IF_ERROR(StartSweeper());
  const int limit = owner.is_local() ? kMaxLocalClients : kMaxCredentialClients;
  if (CountClientsByOwner(owner) >= limit) {
    return ResourceExhausted("%s has reached the limit of %d clients",
                             owner.is_local() ? "the daemon" : "credential " + owner.name, limit);
  }
  v1::StoredClient stored;
  stored.set_credential(owner.name);
  stored.set_id(GenerateRandomId());
  stored.set_lease_seconds(absl::ToDoubleSeconds(lease));
  KVKEEP_RETURN_IF_ERROR(
      store_.PutEntry(absl::StrCat("client/", stored.id()), stored.SerializeAsString(), fds));
  InsertClient(stored, fds.empty() ? -1 : fds[0], /*is_recovered=*/false);
  return AcquireClient(stored.id());
}

absl::StatusOr<std::shared_ptr<RegisteredClient>> ClientRegistry::OpenClient(
    absl::Duration lease, const Credential& owner) {
  return OpenClient(lease, owner, {});
}

absl::StatusOr<std::shared_ptr<RegisteredClient>> ClientRegistry::OpenLocalClient(
    const Fd& socket, const Fd& process) {
  return OpenClient(absl::InfiniteDuration(), Credential::GetLocalCredential(),
                    {socket.get(), process.get()});
}

absl::StatusOr<std::shared_ptr<RegisteredClient>> ClientRegistry::AcquireClient(
    uint64_t id, const Credential& caller) {
  const absl::MutexLock lock(&mutex_);
  const auto found = entries_.find(id);
  if (found == entries_.end() ||
      (!caller.is_local() && found->second.client->credential_name != caller.name)) {
    return MakeClientNotFoundError(id);
  }
  if (found->second.client->is_local) return found->second.client;
  ++found->second.reference_count;
  const std::shared_ptr<RegisteredClient>& client = found->second.client;
  return std::shared_ptr<RegisteredClient>(client.get(), [this, id, client](RegisteredClient*) {
    const absl::MutexLock lock(&mutex_);
    const auto entry = entries_.find(id);
    if (entry == entries_.end() || --entry->second.reference_count > 0) return;
    entry->second.idle_since = absl::Now();
  });
}

absl::StatusOr<std::unique_ptr<ClientCall>> ClientRegistry::RegisterCall(
    uint64_t id, const Credential& caller, std::function<void()> cancel) {
  KVKEEP_RETURN_IF_ERROR(AcquireClient(id, caller).status());
  auto call = std::make_unique<ClientCall>(*this, id, std::move(cancel));
  const absl::MutexLock lock(&mutex_);
  const auto entry = entries_.find(id);
  if (entry == entries_.end()) return MakeClientNotFoundError(id);
  entry->second.calls.push_back(call.get());
  return call;
}

std::vector<std::shared_ptr<Pool>> ClientRegistry::ListUsedPools(RegisteredClient& client) {
  std::vector<std::shared_ptr<Pool>> pools = pools_.ListPools();
  std::erase_if(pools,
                [&](const auto& pool) { return !client.MayHaveUsedPool(pool->info().id()); });
  return pools;
}

void ClientRegistry::CloseClient(RegisteredClient& client,
                                 absl::FunctionRef<void(Pool&)> before_drop) {
  client.RejectRequests();
  ForEachPool(ListUsedPools(client), [&](Pool& pool) {
    pool.operations().CancelWaits(client.id);
    before_drop(pool);
    client.WaitForRequests(pool.info().id());
    pool.operations().DropClient(client.id);
  });
  if (!client.is_local) store_.RemoveEntry(client.GetEntryName());
  const absl::MutexLock lock(&mutex_);
  if (const auto entry = entries_.extract(static_cast<uint64_t>(client.id))) {
    for (const ClientCall* call : entry.mapped().calls) call->cancel_();
  }
}

absl::Status ClientRegistry::ReleaseClient(ClientId id) {
  const auto key = static_cast<uint64_t>(id);
  std::shared_ptr<RegisteredClient> client;
  {
    const absl::MutexLock lock(&mutex_);
    const auto entry = entries_.find(key);
    if (entry == entries_.end()) return absl::OkStatus();
    client = entry->second.client;
    if (client->is_local) {
      const pid_t pid = entry->second.pid;
      shutdown(entry->second.socket, SHUT_RD);
      const auto is_closed = [&]() ABSL_SHARED_LOCKS_REQUIRED(mutex_) {
        return !entries_.contains(key);
      };
      if (mutex_.AwaitWithTimeout(absl::Condition(&is_closed), kReleaseTimeout))
        return absl::OkStatus();
      return DeadlineExceeded(
          "timed out after %s releasing the client of process %d; it is released when its "
          "in-flight RPC completes",
          absl::FormatDuration(kReleaseTimeout), pid);
    }
  }
  CloseClient(*client);
  return absl::OkStatus();
}

std::vector<ClientRegistry::ClientSummary> ClientRegistry::ListClients() {
  std::vector<ClientSummary> summaries;
  const absl::Time now = absl::Now();
  const absl::MutexLock lock(&mutex_);
  summaries.reserve(entries_.size());
  for (const auto& [id, entry] : entries_) {
    ClientSummary& summary = summaries.emplace_back(
        ClientSummary{ClientId{id}, entry.client->credential_name, entry.pid});
    if (entry.client->is_local) continue;
    summary.lease = entry.lease;
    if (entry.reference_count == 0)
      summary.idle_time = std::max(now - entry.idle_since, absl::ZeroDuration());
  }
  return summaries;
}

int ClientRegistry::CountClients() {
  const absl::MutexLock lock(&mutex_);
  return entries_.size();
}

int ClientRegistry::CountClientsByOwner(const Credential& owner) {
  const absl::MutexLock lock(&mutex_);
  return std::ranges::count_if(entries_, [&](const auto& entry) {
    return entry.second.client->credential_name == owner.name;
  });
}

absl::StatusOr<Fd> ClientRegistry::CreateLaunchTickets(RegisteredClient& client) {
  KVKEEP_ASSIGN_OR_RETURN(Fd page, LaunchTickets::CreatePage());
  KVKEEP_RETURN_IF_ERROR(store_.PutEntry(client.GetLaunchTicketsEntryName(), "", {page.get()}));
  KVKEEP_RETURN_IF_ERROR(client.MapLaunchTickets(page));
  return page;
}

void ClientRegistry::ScheduleImportSweep() {
  const absl::MutexLock lock(&mutex_);
  is_sweep_requested_ = true;
}

// The thread sleeps without a timeout while there is no lease and no open import.
void ClientRegistry::RunSweepLoop() {
  for (bool needs_sweep = false;; needs_sweep = SweepClients()) {
    const absl::MutexLock lock(&mutex_);
    if (!needs_sweep) mutex_.Await(absl::Condition(&is_sweep_requested_));
    const absl::Time sleep_start_time = absl::Now();
    if (mutex_.AwaitWithTimeout(absl::Condition(&is_stopping_), kSweepPeriod)) return;
    if (const absl::Time now = absl::Now(); now - sleep_start_time > kServerPauseThreshold) {
      for (auto& [id, entry] : entries_) entry.idle_since = now;
    }
    is_sweep_requested_ = false;
  }
}

bool ClientRegistry::SweepClients() {
  std::vector<std::shared_ptr<RegisteredClient>> clients;
  std::vector<std::shared_ptr<RegisteredClient>> expired_clients;
  const absl::Time now = absl::Now();
  {
    const absl::MutexLock lock(&mutex_);
    for (auto& [id, entry] : entries_) {
      clients.push_back(entry.client);
      if (!entry.client->is_local && entry.reference_count == 0 &&
          entry.idle_since + entry.lease <= now && !std::exchange(entry.is_expiring, true)) {
        expired_clients.push_back(entry.client);
        ++expiring_count_;
      }
    }
  }
  for (const std::shared_ptr<RegisteredClient>& client : expired_clients)
    CloseExpiredClient(client);
  bool needs_sweep = false;
  for (const std::shared_ptr<RegisteredClient>& client : clients) {
    needs_sweep |= client->memory.CloseImportsUnusedSince(now - ClientMemory::kIdleImportTimeout);
    needs_sweep |= !client->is_local;
  }
  return needs_sweep;
}

void ClientRegistry::CloseExpiredClient(const std::shared_ptr<RegisteredClient>& client) {
  const auto close_client = [this, client] {
    CloseClient(*client);
    const absl::MutexLock lock(&mutex_);
    --expiring_count_;
  };
  absl::StatusOr<std::thread> thread = StartThread(close_client);
  thread.ok() ? thread->detach() : close_client();
}

}  // namespace kvkeep
