// A scheduler's handle to one sequence in a pool.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "absl/types/span.h"
#include "client/cpp/array.h"
#include "kvkeep/v1/orders.pb.h"

namespace kvkeep::client {

struct SequenceImpl;

using TokenIds = absl::Span<const uint32_t>;

// The options of Sequence::Read.
struct ReadOptions {
  // The token range to read. `end` is exclusive, and defaults to the sequence's length.
  int32_t begin = 0;
  std::optional<int32_t> end;
  // The result's dtype. The default is the pool's dtype, or fp32 (dequantized) for an fp8 pool.
  std::optional<DType> dtype;
  // The maximum time to wait for the steps that write the rows.
  absl::Duration timeout = absl::Seconds(30);
};

// The keys and values of one layer. An MLA pool has only `keys`, without the head dimension.
struct KeysAndValues {
  Array keys;
  Array values;
};

// A list of tokens and the pages that store their keys and values.
//
// A sequence exists until it is released, its client closes, or its last handle is destroyed. An
// order in a Batch and an uncommitted Step count as handles, and so does a ticket for 60 seconds.
// The destructor does not block. See Pool for the semantics of timeouts.
class Sequence {
 public:
  // The value of cached_tokens() until the batch that creates the sequence has been sent.
  static constexpr int32_t kNotApplied = -1;

  // Returns the id that identifies the sequence in an Extend.
  uint64_t id() const;
  // Returns the number of prompt tokens that were found in the cache at admission.
  int32_t cached_tokens() const;
  // Returns the number of committed tokens as of the client's last message. Usually needs no RPC.
  absl::StatusOr<int32_t> Length() const;
  // Like Length, but includes the tokens of uncommitted steps.
  absl::StatusOr<int32_t> Reserved() const;
  // Queries the sequence's lengths, and whether a step that it depends on has failed.
  absl::StatusOr<v1::SequenceResult> Describe() const;

  // Creates a sequence that shares the first `at` tokens, or all tokens. Allocates no pages.
  absl::StatusOr<Sequence> Fork(std::optional<int32_t> at = {}) const;
  // Keeps the first `length` tokens, and clears the sequence's failed state.
  absl::Status Truncate(int32_t length) const;
  // Removes the last `tokens` tokens.
  absl::Status Pop(int32_t tokens) const;
  // Keeps the committed token tree's path from a root to node `leaf`, or no node if `leaf` is -1.
  // `ids` has the token ids of that path.
  absl::Status Accept(int32_t leaf, TokenIds ids = {}) const;
  // Sets a sliding window that keeps only the sink tokens and recent tokens that `window`
  // specifies.
  absl::Status SetWindow(const v1::Window& window) const;
  // Releases the sequence. Its indexed pages stay cached; with `preempt`, they are evicted later
  // than other pages.
  absl::Status Release(bool preempt = false) const;
  // Releases the sequence if it still exists. After an error it is released in the background.
  absl::Status Close() const;

  // Copies one layer's rows to the host through gRPC, as [tokens, kv_heads, head_dim]. Requires no
  // worker.
  absl::StatusOr<KeysAndValues> Read(int32_t layer, const ReadOptions& options = {}) const;
  // Appends and commits rows through gRPC, without rotating them. Requires no worker. `keys` and
  // `values` are [layers, tokens, kv_heads, head_dim] on the host or a GPU, and are read after the
  // work that is queued on `stream`. For MLA, `values` is absent and kv_heads may be omitted. fp8
  // rows must already have the pool's scales applied, as Read returns them.
  absl::Status Write(const Tensor& keys, const Tensor& values, TokenIds ids = {},
                     Stream stream = {}) const;

  // Returns a ticket for Pool::Receive on another daemon. The ticket refers to the currently
  // committed tokens, and is valid while this sequence contains those tokens.
  absl::StatusOr<std::string> Ticket() const;

 private:
  friend class Batch;
  friend class Pool;
  explicit Sequence(std::shared_ptr<SequenceImpl> impl) : impl_(std::move(impl)) {}

  std::shared_ptr<SequenceImpl> impl_;
};

}  // namespace kvkeep::client
