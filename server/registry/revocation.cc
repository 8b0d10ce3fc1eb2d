#include "server/registry/revocation.h"

#include <algorithm>
#include <set>
#include <utility>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "server/auth/permissions.h"
#include "server/base/log.h"

namespace kvkeep {
namespace {

// Older releases did not store scope names. A scope without a name cannot be checked and is
// allowed.
bool HasScopeAccess(const Credential* credential, const Pool& pool, const PoolState& state,
                    ScopeTag scope) {
  if (credential == nullptr || credential->role < Role::kSchedule ||
      !credential->AllowsPool(pool.info().name())) {
    return false;
  }
  const std::string* const name = state.FindScopeName(scope);
  return name == nullptr || credential->AllowsScope(*name);
}

void RevokeSequences(Pool& pool,
                     const absl::flat_hash_map<ClientId, const Credential*>& restricted_clients) {
  std::vector<Cache::SequenceEntry> revoked;
  pool.state().InspectState([&](const PoolState& state) {
    revoked = state.cache().ListSequences();
    std::erase_if(revoked, [&](const Cache::SequenceEntry& sequence) {
      const auto owner = restricted_clients.find(sequence.client);
      return owner == restricted_clients.end() ||
             HasScopeAccess(owner->second, pool, state, sequence.scope);
    });
  });
  v1::Order order;
  v1::Result result;
  for (const Cache::SequenceEntry& sequence : revoked) {
    order.mutable_release()->set_sequence(static_cast<uint64_t>(sequence.id));
    pool.operations().ExecuteOperation(sequence.client, order, result).IgnoreError();
  }
  if (revoked.empty()) return;
  LogInfo("pool %s: released %d sequences that their credentials no longer allow",
          pool.info().name(), revoked.size());
}

void RevokeLeases(Pool& pool,
                  const absl::flat_hash_map<ClientId, const Credential*>& restricted_clients,
                  ClientRegistry& clients) {
  std::vector<ClientId> revoked;
  pool.state().InspectState([&](const PoolState& state) {
    const LeaseTable& leases = state.cache().leases();
    for (const LeaseTable::Entry& lease : leases.ListLeases()) {
      const auto owner = restricted_clients.find(lease.client);
      if (owner == restricted_clients.end() || lease.page_count + lease.min_pages == 0) continue;
      const auto is_allowed = [&](ScopeTag scope) {
        return HasScopeAccess(owner->second, pool, state, scope);
      };
      if (!owner->second->AllowsPool(pool.info().name()) ||
          !std::ranges::all_of(leases.FindLease(lease.client)->ListScopes(), is_allowed)) {
        revoked.push_back(lease.client);
      }
    }
  });
  for (const ClientId client : revoked) {
    LogInfo("pool %s: closing a client of credential %s, which no longer allows its leased pages",
            pool.info().name(), restricted_clients.at(client)->name);
    clients.ReleaseClient(client).IgnoreError();
  }
}

void RevokePins(Pool& pool, const absl::flat_hash_map<uint64_t, const Credential*>& owners) {
  std::set<std::pair<uint64_t, ScopeTag>> revoked;
  pool.state().InspectState([&](const PoolState& state) {
    for (const Cache::PinEntry& pin : state.cache().ListPins()) {
      const auto owner = owners.find(pin.owner);
      const Credential* const credential = owner == owners.end() ? nullptr : owner->second;
      if (pin.owner != 0 && !HasScopeAccess(credential, pool, state, pin.scope)) {
        revoked.emplace(pin.owner, pin.scope);
      }
    }
  });
  for (const auto& [owner, scope] : revoked) pool.operations().EndPins(owner, scope);
  if (revoked.empty()) return;
  LogInfo("pool %s: removed pins that their credentials no longer allow", pool.info().name());
}

}  // namespace

void RevokeAccess(const CredentialSet& credentials, PoolRegistry& pools, ClientRegistry& clients) {
  absl::flat_hash_map<ClientId, const Credential*> restricted_clients;
  for (const ClientRegistry::ClientSummary& client : clients.ListClients()) {
    if (client.credential_name.empty()) continue;
    const Credential* const credential = credentials.FindByName(client.credential_name);
    if (credential == nullptr || credential->role < Role::kSchedule) {
      LogInfo("closing a client of credential %s, which may no longer schedule",
              client.credential_name);
      clients.ReleaseClient(client.id).IgnoreError();
    } else if (IsRestricted(*credential)) {
      restricted_clients[client.id] = credential;
    }
  }
  absl::flat_hash_map<uint64_t, const Credential*> pin_owners;
  for (const Credential& credential : credentials.credentials()) {
    pin_owners[credential.GetPinOwner()] = &credential;
  }
  for (const auto& pool : pools.ListPools()) {
    if (!restricted_clients.empty()) RevokeSequences(*pool, restricted_clients);
    RevokeLeases(*pool, restricted_clients, clients);
    RevokePins(*pool, pin_owners);
  }
}

}  // namespace kvkeep
