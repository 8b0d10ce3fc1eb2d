// Accounts for the host memory that sequences use at creation: prompts, page tables and token ids.
// The pool's page count does not bound that memory, because creating a sequence allocates no page.
#pragma once

#include <cstdint>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "server/cache/base/salted_hash.h"
#include "server/cache/sequence/sequence.h"

namespace kvkeep {

class SequenceMemory {
 public:
  // Charges `client` for `sequence` until RemoveSequence. A prompt that forks share is charged
  // once.
  void AddSequence(ClientId client, const Sequence& sequence);
  void RemoveSequence(const Sequence& sequence);

  int64_t total_bytes() const { return total_bytes_; }
  int64_t GetClientBytes(ClientId client) const;

 private:
  struct Charge {
    ClientId client = {};
    int64_t bytes = 0;
  };
  struct PromptCharge {
    Charge charge;
    int32_t sequence_count = 0;
  };

  // `sign` is 1 to add the charge, and -1 to subtract it.
  void ApplyCharge(const Charge& charge, int sign);

  std::vector<Charge> sequence_charges_;  // Indexed by Sequence::index().
  absl::flat_hash_map<const PromptContent*, PromptCharge> prompt_charges_;
  absl::flat_hash_map<ClientId, int64_t, SaltedHash> client_bytes_;
  int64_t total_bytes_ = 0;
};

}  // namespace kvkeep
