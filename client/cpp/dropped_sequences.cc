#include "client/cpp/dropped_sequences.h"

#include "client/cpp/pool_impl.h"

namespace kvkeep::client {

void DroppedSequences::AddSequence(uint64_t sequence_id, absl::Time earliest_release) {
  if (earliest_release == absl::InfinitePast()) {
    sequences_.insert(sequence_id);
  } else {
    sequences_by_ticket_expiry_.emplace(earliest_release, sequence_id);
  }
  changed_ = true;
}

void DroppedSequences::ClearSequences() {
  sequences_.clear();
  sequences_by_ticket_expiry_.clear();
  changed_ = false;
}

void DroppedSequences::RemoveOpenStep(uint64_t step_id) {
  const auto has_id = [step_id](const StepImpl* step) { return step->id == step_id; };
  if (std::erase_if(open_steps_, has_id) > 0 && !sequences_.empty()) changed_ = true;
}

std::vector<uint64_t> DroppedSequences::TakeReleasableSequences(absl::Time now) {
  while (HasExpiredTicket(now)) {
    sequences_.insert(
        sequences_by_ticket_expiry_.extract(sequences_by_ticket_expiry_.begin()).mapped());
  }
  changed_ = false;
  if (sequences_.empty()) return {};
  absl::flat_hash_set<uint64_t> in_use;
  for (const StepImpl* step : open_steps_) {
    for (const uint64_t sequence_id : step->sequences) {
      if (sequences_.erase(sequence_id) > 0) in_use.insert(sequence_id);
    }
  }
  std::vector<uint64_t> releasable(sequences_.begin(), sequences_.end());
  sequences_ = std::move(in_use);
  return releasable;
}

}  // namespace kvkeep::client
