// Tracks the sequences of one pool whose last handle has been destroyed. Such a sequence can be
// released once no open step extends it and its tickets have expired. A step is open while it has a
// handle and is neither committed nor aborted. Internal; not thread-safe.
#pragma once

#include <cstdint>
#include <map>
#include <vector>

#include "absl/container/flat_hash_set.h"
#include "absl/time/time.h"

namespace kvkeep::client {

struct StepImpl;

class DroppedSequences {
 public:
  void AddSequence(uint64_t sequence_id, absl::Time earliest_release);
  // Removes all sequences, after the daemon has released all of the client's sequences.
  void ClearSequences();

  // `step` must be removed before it is destroyed.
  void AddOpenStep(const StepImpl* step) { open_steps_.push_back(step); }
  void RemoveOpenStep(uint64_t step_id);

  // Returns whether a sequence may have become releasable, other than by a ticket's expiry.
  bool changed() const { return changed_; }
  bool has_tickets() const { return !sequences_by_ticket_expiry_.empty(); }
  bool HasExpiredTicket(absl::Time now) const {
    return has_tickets() && sequences_by_ticket_expiry_.begin()->first <= now;
  }
  // Removes and returns the ids of the sequences that can be released at time `now`.
  std::vector<uint64_t> TakeReleasableSequences(absl::Time now);

 private:
  absl::flat_hash_set<uint64_t> sequences_;
  std::multimap<absl::Time, uint64_t> sequences_by_ticket_expiry_;
  std::vector<const StepImpl*> open_steps_;
  bool changed_ = false;
};

}  // namespace kvkeep::client
