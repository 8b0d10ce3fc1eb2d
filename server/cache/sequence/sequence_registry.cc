#include "server/cache/sequence/sequence_registry.h"

#include <algorithm>

#include "kernels/base/status_macros.h"

namespace kvkeep {

absl::Status MakeSequenceNotFoundError(SequenceId id) {
  return NotFound("this client has no sequence %d", std::to_underlying(id));
}

absl::Status AddSequenceContext(SequenceId id, const absl::Status& status) {
  return AnnotateStatus(status, absl::StrFormat("sequence %d", std::to_underlying(id)));
}

ClientRecord* SequenceRegistry::FindClient(ClientId client) {
  const auto entry = clients_.find(client);
  return entry == clients_.end() ? nullptr : &entry->second;
}

absl::StatusOr<Sequence*> SequenceRegistry::FindSequence(ClientId client, SequenceId id) const {
  const auto owner = clients_.find(client);
  Sequence* sequence = owner == clients_.end() ? nullptr : owner->second.FindSequence(id);
  if (sequence == nullptr) return MakeSequenceNotFoundError(id);
  return sequence;
}

std::vector<Sequence*> SequenceRegistry::ListSequences(ClientId client) const {
  std::vector<Sequence*> sequences;
  if (const auto owner = clients_.find(client); owner != clients_.end()) {
    for (const auto& [id, sequence] : owner->second.sequences) sequences.push_back(sequence);
  }
  std::ranges::sort(sequences, {}, &Sequence::id);
  return sequences;
}

absl::Status SequenceRegistry::ValidateNewSequence(ClientId client, SequenceId id) const {
  if (const auto owner = clients_.find(client); owner != clients_.end()) {
    if (owner->second.FindSequence(id) != nullptr) {
      return AlreadyExists("sequence %d already exists for this client", std::to_underlying(id));
    }
    if (owner->second.sequences.size() >= kMaxClientSequences) {
      return ResourceExhausted(
          "this client has reached the limit of %d sequences; release a sequence first",
          kMaxClientSequences);
    }
  }
  if (index_count_ - free_indices_.size() >= kMaxPoolSequences) {
    return ResourceExhausted("the pool has reached the limit of %d sequences", kMaxPoolSequences);
  }
  return absl::OkStatus();
}

int32_t SequenceRegistry::AllocateIndex() {
  if (free_indices_.empty()) {
    if (index_count_ % kSequencesPerBlock == 0) blocks_.push_back(std::make_unique<Block>());
    return index_count_++;
  }
  const int32_t index = free_indices_.back();
  free_indices_.pop_back();
  return index;
}

void SequenceRegistry::RegisterSequence(ClientId client, Sequence& sequence) {
  clients_[client].sequences.emplace(sequence.id(), &sequence);
  ++registered_count_;
}

void SequenceRegistry::UnregisterSequence(ClientId client, SequenceId id) {
  FindClient(client)->sequences.erase(id);
  --registered_count_;
}

void SequenceRegistry::DestroySequence(const Sequence& sequence) {
  memory_.RemoveSequence(sequence);
  free_indices_.push_back(sequence.index());
  GetEntry(free_indices_.back()).reset();
}

std::vector<ClientId> SequenceRegistry::SerializeClients(Archive& archive) {
  std::vector<ClientId> owners(index_count_);
  std::vector<ClientId> client_ids = ListSortedKeys(clients_);
  archive.SerializeElements(client_ids, [&](ClientId& client_id) {
    archive.SerializeRaw(client_id);
    archive.CheckCondition(!clients_.contains(client_id), "client %d is stored twice",
                           std::to_underlying(client_id));
    ClientRecord& client = clients_[client_id];
    archive.SerializeRaw(client.first_step);
    archive.SerializeInt(client.uncommitted_step_count, 0, kMaxUncommittedSteps);
    archive.SerializeMap(client.cancelled_steps,
                         [&](absl::Status& status) { archive.SerializeStatus(status); });
    archive.SerializeElements(client.failures, [&](auto& failure) {
      auto& [step, cause] = failure;
      archive.SerializeRaw(step);
      archive.SerializeStatus(cause);
    });
    for (const auto& [id, sequence] : client.sequences) owners[sequence->index()] = client_id;
  });
  return owners;
}

void SequenceRegistry::SerializeState(Archive& archive, SequenceContext& context,
                                      PendingSteps::StepFinder find_step) {
  const std::vector<ClientId> owners = SerializeClients(archive);
  int32_t index_count = index_count_;
  std::vector<int32_t> free_indices = free_indices_;
  archive.SerializeInt(index_count, 0, kMaxPoolSequences);
  archive.SerializeArray(free_indices);
  std::vector<bool> is_free(index_count);
  for (const int32_t index : free_indices) {
    if (!archive.CheckCondition(index >= 0 && index < index_count && !is_free[index],
                                "free sequence index %d is a duplicate or is not below %d", index,
                                index_count)) {
      return;
    }
    is_free[index] = true;
  }

  // A prompt is stored with the first sequence that uses it. Later sequences store its index.
  std::vector<Prompt> prompts;
  absl::flat_hash_map<const PromptContent*, int32_t> prompt_indices;
  for (int32_t index = 0; index < index_count && archive.ok(); ++index) {
    if (archive.is_loading()) AllocateIndex();
    if (is_free[index]) continue;
    std::optional<Sequence>& sequence = GetEntry(index);
    SequenceId id = sequence ? sequence->id() : SequenceId{};
    ClientId owner = sequence ? owners[index] : ClientId{};
    const auto prompt_count = static_cast<int32_t>(prompts.size());
    int32_t prompt_index = 0;
    if (sequence) {
      prompt_index =
          prompt_indices.try_emplace(&sequence->prompt().content(), prompt_count).first->second;
    }
    archive.SerializeRaw(id, owner);
    archive.SerializeInt(prompt_index, 0, prompt_count);
    if (prompt_index == prompt_count) {
      prompts.push_back(sequence ? sequence->prompt() : Prompt());
      prompts.back().SerializeState(archive, context.options);
    }
    if (!archive.ok()) return;
    if (archive.is_loading()) {
      PrefixMatch empty_match;
      empty_match.group_pages.resize(context.options.groups.size());
      sequence.emplace(context, index, id, prompts[prompt_index], std::move(empty_match));
    }
    sequence->SerializeState(archive, find_step);
    if (!archive.is_loading()) continue;
    memory_.AddSequence(owner, *sequence);
    if (sequence->is_released()) continue;
    archive.CheckCondition(clients_.contains(owner) && clients_[owner].FindSequence(id) == nullptr,
                           "sequence %d is a duplicate, or its client %d does not exist",
                           std::to_underlying(id), std::to_underlying(owner));
    RegisterSequence(owner, *sequence);
  }
  if (archive.is_loading()) free_indices_ = std::move(free_indices);
}

}  // namespace kvkeep
