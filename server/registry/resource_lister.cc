#include "server/registry/resource_lister.h"

#include <openssl/sha.h>

#include <algorithm>
#include <array>
#include <fstream>
#include <tuple>

#include "absl/container/flat_hash_set.h"
#include "absl/strings/escaping.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "absl/time/clock.h"
#include "kernels/base/quote.h"
#include "kernels/base/status_macros.h"
#include "proto/cpp/local_socket.h"
#include "server/auth/permissions.h"
#include "server/base/log.h"

namespace kvkeep {
namespace {

constexpr int32_t kMaxListedClients = 1 << 16;

// Returns 48 bits of a digest of the 64-bit `id`, so that even an exhaustive search leaves 65,536
// candidate ids.
std::string ComputeClientName(ClientId id) {
  std::array<unsigned char, SHA256_DIGEST_LENGTH> digest;
  SHA256(reinterpret_cast<const unsigned char*>(&id), sizeof(id), digest.data());
  return absl::BytesToHexString({reinterpret_cast<const char*>(digest.data()), 6});
}

std::string FormatScopeTag(ScopeTag tag) {
  return absl::StrCat(absl::Hex(static_cast<uint64_t>(tag) >> 32, absl::kZeroPad8));
}

std::string ReadProgramName(pid_t pid) {
  std::string name;
  std::getline(std::ifstream(absl::StrCat("/proc/", pid, "/comm")), name, '\0');
  if (name.ends_with('\n')) name.pop_back();
  return EscapeText(name);
}

// Returns an entry for each client that has a sequence, a worker, a leased page or a minimum in
// `pool`. The result is empty if the pool is busy.
absl::flat_hash_map<ClientId, v1::ClientInfo::Use> CollectClientUsage(Pool& pool) {
  std::vector<std::pair<ClientId, int64_t>> sequence_counts;
  std::vector<LeaseTable::Entry> leases;
  std::vector<ClientId> worker_owners;
  pool.state().TryInspectState([&](const PoolState& state) {
    sequence_counts = state.cache().CountSequencesByClient();
    leases = state.cache().leases().ListLeases();
    for (const v1::StoredWorker& worker : state.workers()) {
      if (!worker.retired()) worker_owners.push_back(ClientId{worker.owner()});
    }
  });
  absl::flat_hash_map<ClientId, v1::ClientInfo::Use> usage;
  for (const auto& [id, sequence_count] : sequence_counts) {
    if (sequence_count > 0) usage[id].set_sequences(sequence_count);
  }
  for (const LeaseTable::Entry& lease : leases) {
    if (lease.page_count > 0) usage[lease.client].set_leased_pages(lease.page_count);
    if (lease.min_pages > 0) usage[lease.client].set_min_pages(lease.min_pages);
  }
  for (const ClientId id : worker_owners) {
    v1::ClientInfo::Use& client_usage = usage[id];
    client_usage.set_workers(client_usage.workers() + 1);
  }
  return usage;
}

// Sorts `items` by `key` and keeps the first `limit` items, or all items if `limit` is 0. Returns
// the original item count.
template <typename T, typename Key>
int64_t SortAndTruncate(std::vector<T>& items, int32_t limit, Key key) {
  const int64_t total = std::ssize(items);
  if (limit > 0 && limit < total) {
    std::ranges::nth_element(items, items.begin() + limit, {}, key);
    items.resize(limit);
  }
  std::ranges::sort(items, {}, key);
  return total;
}

// Sets each item's scope to the name of its entry's scope, and removes the items that would then
// exceed the message size limit. A scope that was concurrently removed from the pool gets an empty
// name.
template <typename Entry, typename Info>
void AddScopeNames(Pool& pool, const std::vector<Entry>& entries,
                   google::protobuf::RepeatedPtrField<Info>& items) {
  constexpr size_t kItemHeaderBytes = 8;
  absl::flat_hash_map<ScopeTag, std::string> names;
  for (const Entry& entry : entries) names.try_emplace(entry.scope);
  pool.state().InspectState([&](const PoolState& state) {
    for (auto& [tag, name] : names) {
      if (const std::string* const found = state.FindScopeName(tag)) name = *found;
    }
  });
  size_t bytes = 2 * kItemHeaderBytes;
  for (int index = 0; index < items.size(); ++index) {
    items[index].set_scope(names.at(entries[index].scope));
    bytes += kItemHeaderBytes + items[index].ByteSizeLong();
    if (bytes > kMaxMessageBytes) items.DeleteSubrange(index, items.size() - index);
  }
}

}  // namespace

std::vector<ClientRegistry::ClientSummary> ResourceLister::FindClients(
    const std::string& name) const {
  std::vector<ClientRegistry::ClientSummary> found = clients_.ListClients();
  std::erase_if(found, [&](const ClientRegistry::ClientSummary& client) {
    return (IsRestricted(caller_) && client.credential_name != caller_.name) ||
           (!name.empty() && !absl::EqualsIgnoreCase(ComputeClientName(client.id), name));
  });
  return found;
}

v1::ListClientsResponse ResourceLister::ListClients(const v1::ListClientsRequest& request) const {
  absl::flat_hash_map<ClientId, v1::ClientInfo> infos;
  std::vector<ClientRegistry::ClientSummary> clients = FindClients(request.name());
  for (const ClientRegistry::ClientSummary& client : clients) infos[client.id];
  for (const auto& pool : pools_.ListPools(caller_)) {
    for (auto& [id, usage] : CollectClientUsage(*pool)) {
      const auto found = infos.find(id);
      if (found == infos.end()) continue;
      v1::ClientInfo& info = found->second;
      info.set_sequences(info.sequences() + usage.sequences());
      info.set_workers(info.workers() + usage.workers());
      info.set_leased_pages(info.leased_pages() + usage.leased_pages());
      usage.set_pool(pool->info().name());
      *info.add_pools() = std::move(usage);
    }
  }

  v1::ListClientsResponse response;
  const int32_t limit =
      std::min(request.limit() > 0 ? request.limit() : INT32_MAX, kMaxListedClients);
  // Ties are sorted by name, because an order by id would leak information about the ids.
  for (auto& [id, info] : infos) info.set_name(ComputeClientName(id));
  response.set_total(
      SortAndTruncate(clients, limit, [&](const ClientRegistry::ClientSummary& client) {
        const v1::ClientInfo& info = infos.at(client.id);
        return std::tuple(-info.sequences(), -info.leased_pages(), -info.workers(),
                          absl::string_view(info.name()));
      }));
  for (const ClientRegistry::ClientSummary& client : clients) {
    v1::ClientInfo& info = *response.add_clients() = std::move(infos.at(client.id));
    info.set_credential(client.credential_name);
    info.set_pid(client.pid);
    if (client.pid != 0) info.set_program(ReadProgramName(client.pid));
    info.set_lease_seconds(absl::ToDoubleSeconds(client.lease));
    info.set_idle_seconds(absl::ToDoubleSeconds(client.idle_time));
  }
  return response;
}

absl::Status ResourceLister::ReleaseClient(const std::string& name) const {
  const std::vector<ClientRegistry::ClientSummary> found = FindClients(name);
  if (name.empty() || found.size() != 1) {
    return NotFound("there is no client %s", Quote(name));
  }
  LogInfo("releasing client %s", name);
  return clients_.ReleaseClient(found[0].id);
}

std::vector<Cache::SequenceEntry> ResourceLister::FindSequences(Pool& pool,
                                                                const v1::SequenceFilter& filter,
                                                                ClientNameMap& names) const {
  std::vector<Cache::SequenceEntry> found;
  pool.state().InspectState([&](const PoolState& state) { found = state.cache().ListSequences(); });
  absl::flat_hash_set<ClientId> own_client_ids;
  if (!caller_.scopes.empty()) {
    for (const ClientRegistry::ClientSummary& client : FindClients(""))
      own_client_ids.insert(client.id);
  }
  const ScopeTag scope = ComputeScopeTag(filter.scope());
  std::erase_if(found, [&](const Cache::SequenceEntry& sequence) {
    if ((filter.has_id() && sequence.id != SequenceId{filter.id()}) ||
        (!filter.scope().empty() && sequence.scope != scope) ||
        (!caller_.scopes.empty() && !own_client_ids.contains(sequence.client))) {
      return true;
    }
    std::string& name = names[sequence.client];
    if (name.empty()) name = ComputeClientName(sequence.client);
    return !filter.client().empty() && !absl::EqualsIgnoreCase(name, filter.client());
  });
  return found;
}

absl::StatusOr<v1::ListSequencesResponse> ResourceLister::ListSequences(
    const v1::ListSequencesRequest& request) const {
  KVKEEP_ASSIGN_OR_RETURN(const auto pool, pools_.FindPool(request.filter().pool(), caller_));
  ClientNameMap names;
  std::vector<Cache::SequenceEntry> found = FindSequences(*pool, request.filter(), names);
  v1::ListSequencesResponse response;
  response.set_total(
      SortAndTruncate(found, request.limit(), [](const Cache::SequenceEntry& sequence) {
        return std::pair(-sequence.page_count, sequence.id);
      }));
  for (const Cache::SequenceEntry& sequence : found) {
    v1::SequenceInfo& info = *response.add_sequences();
    info.set_id(static_cast<uint64_t>(sequence.id));
    info.set_client(names.at(sequence.client));
    info.set_scope_tag(FormatScopeTag(sequence.scope));
    info.set_length(sequence.state.length);
    info.set_reserved(sequence.state.reserved);
    info.set_cached_tokens(sequence.state.cached_tokens);
    info.set_failed(sequence.state.failed);
    info.set_pages(sequence.page_count);
    info.set_pending_steps(sequence.pending_step_count);
  }
  AddScopeNames(*pool, found, *response.mutable_sequences());
  return response;
}

absl::StatusOr<int64_t> ResourceLister::ReleaseSequences(const v1::SequenceFilter& filter) const {
  if (!filter.has_id() && filter.client().empty() && filter.scope().empty()) {
    return absl::InvalidArgumentError(
        "the release filter must set a sequence id, a client or a scope");
  }
  KVKEEP_ASSIGN_OR_RETURN(const auto pool, pools_.FindPool(filter.pool(), caller_));
  ClientNameMap names;
  int64_t released_count = 0;
  v1::Order order;
  v1::Result result;
  for (const Cache::SequenceEntry& sequence : FindSequences(*pool, filter, names)) {
    order.mutable_release()->set_sequence(static_cast<uint64_t>(sequence.id));
    const absl::Status status = pool->operations().ExecuteOperation(sequence.client, order, result);
    if (!absl::IsNotFound(status))
      KVKEEP_RETURN_IF_ERROR(status);  // kNotFound: the sequence is already released.
    released_count += status.ok();
  }
  LogInfo("released %d sequences of pool %s", released_count, filter.pool());
  return released_count;
}

absl::StatusOr<v1::ListPinsResponse> ResourceLister::ListPins(
    const v1::ListPinsRequest& request) const {
  KVKEEP_ASSIGN_OR_RETURN(const auto pool, pools_.FindPool(request.pool(), caller_));
  if (!caller_.scopes.empty() &&
      (request.scope().empty() || !caller_.AllowsScope(request.scope()))) {
    return PermissionDenied("ListPinsRequest.scope must be one of the scopes of credential %s: %s",
                            caller_.name, absl::StrJoin(caller_.scopes, ", "));
  }
  std::vector<Cache::PinEntry> found;
  pool->state().InspectState([&](const PoolState& state) { found = state.cache().ListPins(); });
  if (!request.scope().empty()) {
    std::erase_if(found, [scope = ComputeScopeTag(request.scope())](const Cache::PinEntry& pin) {
      return pin.scope != scope;
    });
  }
  v1::ListPinsResponse response;
  response.set_total(SortAndTruncate(found, request.limit(), [](const Cache::PinEntry& pin) {
    return std::pair(-pin.page_count, absl::ToUnixNanos(pin.expiry_time));
  }));
  const absl::Time now = absl::Now();
  for (const Cache::PinEntry& pin : found) {
    v1::PinInfo& info = *response.add_pins();
    info.set_scope_tag(FormatScopeTag(pin.scope));
    info.set_pages(pin.page_count);
    info.set_seconds_left(std::max(absl::ToDoubleSeconds(pin.expiry_time - now), 0.0));
  }
  AddScopeNames(*pool, found, *response.mutable_pins());
  return response;
}

}  // namespace kvkeep
