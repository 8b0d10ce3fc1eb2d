// A handle to the pages that are reserved for one forward pass.
#pragma once

#include <cstdint>
#include <memory>

#include "absl/status/status.h"
#include "absl/time/time.h"
#include "absl/types/span.h"
#include "client/cpp/sequence.h"

namespace kvkeep::client {

struct StepImpl;

// The tokens that one step appends to one sequence.
struct Extend {
  // The id of a Sequence to which the caller holds a handle.
  uint64_t sequence = 0;
  // The number of tokens to append.
  int32_t tokens = 1;
  // If `clip_to_prompt` is set, `tokens` is an upper bound, clipped to the end of the prompt.
  bool clip_to_prompt = false;
  // The number of additional rows for which to allocate pages. No length includes these rows.
  int32_t lookahead = 0;
  // The parent of each token in a token tree, or -1 for a root. `parents` is empty if the tokens
  // are not a tree.
  absl::Span<const int32_t> parents;
};

// The ids of one sequence's tokens in a step: either all tokens, or the tokens after the prompt.
struct SequenceIds {
  uint64_t sequence = 0;
  TokenIds ids;
};

// A reservation of pages for one forward pass. Destroying the handle does not abort the step: an
// uncommitted step ends when its sequences are released. See Pool for the semantics of timeouts.
class Step {
 public:
  // Returns the step's id, which is unique within its pool.
  uint64_t id() const;
  // Returns the id of the step's pool.
  uint64_t pool_id() const;
  // Returns the ids of the step's sequences, in batch order.
  absl::Span<const uint64_t> sequences() const;
  // Returns the number of tokens that the step appends to each sequence.
  absl::Span<const int32_t> counts() const;
  // Returns the length of each sequence, including the step's tokens.
  absl::Span<const int32_t> lengths() const;

  // Makes the step's tokens part of their sequences. Waits for work that the workers have already
  // enqueued, but not for them to begin the step. A flat `ids` is empty, or has one id for each
  // token of the step. Returns kAborted with the cause if the step has failed.
  absl::Status Commit(TokenIds ids = {}) const;
  absl::Status Commit(absl::Span<const SequenceIds> ids) const;
  // Rolls back the step, and later steps of its sequences.
  absl::Status Abort() const;
  // Blocks until no worker runs the step, or `timeout` expires (kDeadlineExceeded). If the step
  // failed, Sequence::Length and Pool::TakeFailures reflect the failure afterwards.
  absl::Status Wait(absl::Duration timeout = absl::Seconds(30)) const;

 private:
  friend class Batch;
  friend class Worker;
  explicit Step(std::shared_ptr<const StepImpl> impl) : impl_(std::move(impl)) {}

  std::shared_ptr<const StepImpl> impl_;
};

}  // namespace kvkeep::client
