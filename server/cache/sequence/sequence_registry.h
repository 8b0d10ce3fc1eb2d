// The clients of a cache and their sequences.
#pragma once

#include <array>
#include <cstdint>
#include <deque>
#include <map>
#include <memory>
#include <optional>
#include <utility>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/container/node_hash_map.h"
#include "absl/status/statusor.h"
#include "server/cache/base/salted_hash.h"
#include "server/cache/sequence/sequence.h"
#include "server/cache/sequence/sequence_memory.h"

namespace kvkeep {

struct ClientRecord {
  // Returns null if the client has no unreleased sequence with this `id`.
  Sequence* FindSequence(SequenceId id) const {
    const auto entry = sequences.find(id);
    return entry == sequences.end() ? nullptr : entry->second;
  }

  absl::flat_hash_map<SequenceId, Sequence*, SaltedHash> sequences;
  // Steps with ids below `first_step` may belong to a removed client that had the same ClientId.
  StepId first_step{UINT64_MAX};
  int32_t uncommitted_step_count = 0;
  // The status that CommitStep returns for each recently cancelled step.
  std::map<StepId, absl::Status> cancelled_steps;
  // The failed steps, with their causes, that Cache::TakeFailures has not returned yet.
  std::deque<std::pair<StepId, absl::Status>> failures;
};

// Owns every sequence from its creation until it is destroyable. A sequence is registered under its
// client and id only until it is released, so the client can reuse the id immediately.
class SequenceRegistry {
 public:
  // Returns null for a client that has not created a sequence.
  ClientRecord* FindClient(ClientId client);
  absl::StatusOr<Sequence*> FindSequence(ClientId client, SequenceId id) const;
  // Returns the client's registered sequences, sorted by id.
  std::vector<Sequence*> ListSequences(ClientId client) const;
  // Returns the client records, whose iteration order is not deterministic.
  const auto& clients() const { return clients_; }
  int64_t registered_count() const { return registered_count_; }
  const SequenceMemory& memory() const { return memory_; }

  // Returns an error if `id` is in use or a sequence limit has been reached.
  absl::Status ValidateNewSequence(ClientId client, SequenceId id) const;
  // Constructs and registers a sequence. `source` is the context or the parent, and `args` are the
  // constructor's arguments after the id. REQUIRES: ValidateNewSequence succeeded.
  template <typename Source, typename... Args>
  Sequence& CreateSequence(ClientId client, SequenceId id, Source& source, Args&&... args) {
    const int32_t index = AllocateIndex();
    Sequence& sequence = GetEntry(index).emplace(source, index, id, std::forward<Args>(args)...);
    memory_.AddSequence(client, sequence);
    RegisterSequence(client, sequence);
    return sequence;
  }
  void UnregisterSequence(ClientId client, SequenceId id);
  // REQUIRES: sequence.is_destroyable().
  void DestroySequence(const Sequence& sequence);
  // REQUIRES: the client has no registered sequence.
  void RemoveClient(ClientId client) { clients_.erase(client); }

  // Visits every sequence, including released ones, in order of Sequence::index().
  template <typename Visitor>
  void ForEachSequence(Visitor visit) const {
    for (int32_t index = 0; index < index_count_; ++index) {
      if (std::optional<Sequence>& sequence = GetEntry(index)) visit(*sequence);
    }
  }

  // The steps that `find_step` returns must be loaded before the sequences.
  void SerializeState(Archive& archive, SequenceContext& context,
                      PendingSteps::StepFinder find_step);

 private:
  // Sequences are stored contiguously in blocks, because a step iterates over its batch repeatedly.
  static constexpr int32_t kSequencesPerBlock = 64;
  using Block = std::array<std::optional<Sequence>, kSequencesPerBlock>;

  std::optional<Sequence>& GetEntry(int32_t index) const {
    return (*blocks_[index / kSequencesPerBlock])[index % kSequencesPerBlock];
  }
  int32_t AllocateIndex();
  void RegisterSequence(ClientId client, Sequence& sequence);
  // Serializes the client records, and returns the owner of each registered sequence by its index.
  std::vector<ClientId> SerializeClients(Archive& archive);

  absl::node_hash_map<ClientId, ClientRecord, SaltedHash> clients_;
  std::vector<std::unique_ptr<Block>> blocks_;
  int32_t index_count_ = 0;  // One past the highest index ever allocated.
  std::vector<int32_t> free_indices_;
  int64_t registered_count_ = 0;
  SequenceMemory memory_;
};

[[gnu::cold]] absl::Status MakeSequenceNotFoundError(SequenceId id);
// Returns `status` with "sequence <id>: " before its message.
[[gnu::cold]] absl::Status AddSequenceContext(SequenceId id, const absl::Status& status);

}  // namespace kvkeep
