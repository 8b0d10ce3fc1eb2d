// The state of one step, from its planning until no sequence is attached to it.
#pragma once

#include <cstdint>
#include <vector>

#include "server/cache/base/types.h"

namespace kvkeep {

class Sequence;

struct StepRecord {
  // A sequence of the step's batch, or a fork of a member that was created while the step was
  // pending.
  struct Member {
    Sequence* sequence = nullptr;  // Null once the sequence has detached from the step.
    SequenceId id = {};
    // The step writes rows [begin, begin + token_count) of the sequence, and no rows of a fork.
    int32_t begin = 0;
    int32_t token_count = 0;
    bool is_live = true;  // The sequence has rows that are valid only if the step succeeds.
  };

  bool is_open() const { return !is_committed && !is_cancelled; }

  StepId id = {};
  ClientId client = {};
  bool is_committed = false;
  bool is_cancelled = false;
  bool is_finished = false;  // No worker accesses the step's pages any more.
  int32_t batch_size = 0;
  int32_t token_count = 0;
  std::vector<Member> members;        // The first `batch_size` are the batch; the rest are forks.
  int32_t attached_member_count = 0;  // Members whose `sequence` is not null.
  int32_t live_member_count = 0;      // Live members of the batch. Valid while the step is open.
};

}  // namespace kvkeep
