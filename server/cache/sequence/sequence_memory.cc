#include "server/cache/sequence/sequence_memory.h"

namespace kvkeep {

void SequenceMemory::ApplyCharge(const Charge& charge, int sign) {
  total_bytes_ += sign * charge.bytes;
  int64_t& client_bytes = client_bytes_[charge.client];
  client_bytes += sign * charge.bytes;
  if (client_bytes == 0) client_bytes_.erase(charge.client);
}

void SequenceMemory::AddSequence(ClientId client, const Sequence& sequence) {
  if (sequence.index() >= std::ssize(sequence_charges_)) {
    sequence_charges_.resize(sequence.index() + 1);
  }
  sequence_charges_[sequence.index()] = {client, sequence.CountBytes()};
  ApplyCharge(sequence_charges_[sequence.index()], 1);
  PromptCharge& prompt = prompt_charges_[&sequence.prompt().content()];
  if (prompt.sequence_count++ > 0) return;
  prompt.charge = {client, sequence.prompt().CountBytes()};
  ApplyCharge(prompt.charge, 1);
}

void SequenceMemory::RemoveSequence(const Sequence& sequence) {
  ApplyCharge(sequence_charges_[sequence.index()], -1);
  const auto prompt = prompt_charges_.find(&sequence.prompt().content());
  if (--prompt->second.sequence_count > 0) return;
  ApplyCharge(prompt->second.charge, -1);
  prompt_charges_.erase(prompt);
}

int64_t SequenceMemory::GetClientBytes(ClientId client) const {
  const auto entry = client_bytes_.find(client);
  return entry == client_bytes_.end() ? 0 : entry->second;
}

}  // namespace kvkeep
