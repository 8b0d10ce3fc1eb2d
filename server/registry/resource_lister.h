// Lists and releases clients, sequences and pins for an operator. Results are restricted to what
// the caller's credential allows. A client's id is a secret, so listings show a digest of it.
#pragma once

#include "server/registry/client_registry.h"

namespace kvkeep {

class ResourceLister {
 public:
  ResourceLister(const Credential& caller, PoolRegistry& pools, ClientRegistry& clients)
      : caller_(caller), pools_(pools), clients_(clients) {}

  // The counts omit a pool whose lock is unavailable, so that a busy pool does not block the list.
  v1::ListClientsResponse ListClients(const v1::ListClientsRequest& request) const;
  absl::Status ReleaseClient(const std::string& name) const;
  // ListSequences and ListPins copy the entries under the pool's lock, and filter and sort them
  // after releasing it.
  absl::StatusOr<v1::ListSequencesResponse> ListSequences(
      const v1::ListSequencesRequest& request) const;
  absl::StatusOr<v1::ListPinsResponse> ListPins(const v1::ListPinsRequest& request) const;
  // Returns the number of sequences that were released.
  absl::StatusOr<int64_t> ReleaseSequences(const v1::SequenceFilter& filter) const;

 private:
  using ClientNameMap = absl::flat_hash_map<ClientId, std::string>;

  // Returns the clients that the caller may list and that have `name`; an empty `name` matches all
  // clients.
  std::vector<ClientRegistry::ClientSummary> FindClients(const std::string& name) const;
  // Returns the sequences that match `filter`, and adds the names of their clients to `names`.
  std::vector<Cache::SequenceEntry> FindSequences(Pool& pool, const v1::SequenceFilter& filter,
                                                  ClientNameMap& names) const;

  const Credential& caller_;
  PoolRegistry& pools_;
  ClientRegistry& clients_;
};

}  // namespace kvkeep
