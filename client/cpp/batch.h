// Combines several orders on one pool into one message.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "client/cpp/pending_pages.h"
#include "client/cpp/pool.h"

namespace kvkeep::client {

// A queue of orders that Send or Step transmits together. Thread-safe.
//
// Admit and Fork return a handle that later orders can use immediately, but the sequence exists
// only after its order has been applied.
class Batch {
 public:
  explicit Batch(const Pool& pool);
  ~Batch();

  // Each method from Admit to ReservePages queues the Pool or Sequence operation of the same name,
  // and does not block.
  Sequence Admit(v1::Prompt prompt, const LoadOptions& load = {});
  void Prefetch(v1::Prompt prompt, const std::string& peer = {});
  Sequence Fork(const Sequence& parent, std::optional<int32_t> at = {});
  void Truncate(const Sequence& sequence, int32_t length);
  void Pop(const Sequence& sequence, int32_t tokens);
  void Accept(const Sequence& sequence, int32_t leaf, TokenIds ids = {});
  void SetWindow(const Sequence& sequence, const v1::Window& window);
  void Release(const Sequence& sequence, bool preempt = false);
  PendingPages AllocatePages(int32_t count);
  void PublishPages(const std::string& scope, std::vector<v1::PublishedPage> pages,
                    uint64_t fence = 0);
  PendingPages AcquirePages(v1::Prompt key_list, const LoadOptions& load = {});
  void ReleasePages(absl::Span<const int32_t> pages, const ReleaseOptions& options = {});
  void BindWorkers(absl::Span<const uint64_t> workers);
  void ReservePages(int32_t min_pages);
  // Commit and Abort queue Step::Commit and Step::Abort, and return kInvalidArgument if `step`
  // belongs to another pool or client. A queued commit never waits for the workers.
  absl::Status Commit(const client::Step& step, TokenIds ids = {});
  absl::Status Commit(const client::Step& step, absl::Span<const SequenceIds> ids);
  absl::Status Abort(const client::Step& step);

  // Returns the number of orders that have not been applied.
  int size() const;
  // Applies the orders in sequence, in as many messages as their size requires. If the daemon
  // rejects an order, that order is removed, its error is returned, and later orders stay in the
  // batch. After any other error the unacknowledged orders stay, and the next Send applies each of
  // them that has not been applied.
  absl::Status Send();
  // Like Send, with Pool::Step as the last order. The step order never stays in the batch.
  absl::StatusOr<client::Step> Step(absl::Span<const Extend> extends,
                                    absl::Span<const uint64_t> workers = {});

 private:
  friend class Sequence;
  friend class client::Step;
  struct State;

  explicit Batch(std::shared_ptr<PoolImpl> pool, bool commits_wait_for_workers = false);

  Sequence CreateSequenceHandle() const;
  PendingPages CreatePagesHandle() const;
  absl::Status CheckStepOwner(const client::Step& step) const;

  const std::unique_ptr<State> state_;
};

}  // namespace kvkeep::client
