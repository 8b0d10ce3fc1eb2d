// A scheduler's handle to a pool.
#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "absl/types/span.h"
#include "client/cpp/sequence.h"
#include "client/cpp/step.h"
#include "kernels/base/page_shortfall.h"
#include "kvkeep/v1/scheduler.pb.h"

namespace kvkeep::client {

class PoolImpl;

// Returns a prompt with `scope` and `tokens`. Set any other fields on the result.
v1::Prompt MakePrompt(const std::string& scope, TokenIds tokens);

// Returns a prompt that consists of an engine's own page keys, for AcquirePages, Match, Prefetch,
// Pin and Prioritize. Each key that is present counts as PoolInfo.page_tokens tokens.
v1::Prompt MakeKeyList(const std::string& scope, absl::Span<const std::string> keys);

// The options of Pool::ReleasePages, which ReleasePagesOrder documents.
struct ReleaseOptions {
  uint64_t fence = 0;
  bool preempt = false;
  bool evict_first = false;
};

// The sources from which an admission loads cached pages. The admission waits for the load.
struct LoadOptions {
  // If `resident_only` is set, only the pages in the pool are used, and not the pool's tiers.
  bool resident_only = false;
  // The name of a peer daemon from which to fetch the pages that the tiers lack.
  std::string peer;
};

// The KV cache of one model, or a pool of opaque pages.
//
// Each call on a Pool, Sequence or Step sends one message, and has taken effect when it returns. A
// scheduler's loop should use Batch, which sends commits, forks and releases with the next step.
// orders.proto specifies each operation and its errors.
//
// A call that times out or is interrupted may still take effect: at most once, and before the
// client's next call on the pool. A sequence or step that it created is then released or aborted,
// and pages that it allocated or acquired are released.
class Pool {
 public:
  // Returns the pool's immutable properties.
  const v1::PoolInfo& info() const;
  // Queries the pool's statistics, workers and tiers. Returns kNotFound if it has been deleted.
  absl::StatusOr<v1::PoolStatus> Describe() const;

  // Creates a sequence that starts with the longest cached prefix of `prompt`.
  absl::StatusOr<Sequence> Admit(v1::Prompt prompt, const LoadOptions& load = {}) const;
  // Admits a prompt that begins with the tokens of `ticket`, and copies their rows from `peer`,
  // including a partial last page. The copied tokens count as cached. On error no sequence is
  // created.
  absl::StatusOr<Sequence> Receive(const v1::Prompt& prompt, const std::string& peer,
                                   const std::string& ticket) const;
  // Atomically reserves the pages for one forward pass. `workers` has one worker id for each shard,
  // and defaults to this client's newest workers. If too few pages are available, returns
  // kResourceExhausted, from which GetPageShortfall extracts the number of missing pages.
  absl::StatusOr<client::Step> Step(absl::Span<const Extend> extends,
                                    absl::Span<const uint64_t> workers = {}) const;

  // The methods from AllocatePages to ReservePages lease pages to an engine that has its own block
  // manager. An operation with a `fence` takes effect once every bound worker has signaled that
  // fence, and 0 means that the work on the pages has already completed.

  // Allocates up to `count` pages for this client's exclusive use. Their contents are undefined.
  absl::StatusOr<std::vector<int32_t>> AllocatePages(int32_t count) const;
  // Indexes allocated pages under their keys. The client keeps its references, and must not write
  // the pages after `fence`.
  absl::Status PublishPages(const std::string& scope, std::vector<v1::PublishedPage> pages,
                            uint64_t fence = 0) const;
  // References the page of each key in `key_list`, a result of MakeKeyList. Returns one page for
  // each key, or 0 for a key that is not cached.
  absl::StatusOr<std::vector<int32_t>> AcquirePages(v1::Prompt key_list,
                                                    const LoadOptions& load = {}) const;
  // Releases one reference to each of `pages`. Published pages are evicted in the list's order.
  absl::Status ReleasePages(absl::Span<const int32_t> pages,
                            const ReleaseOptions& options = {}) const;
  // Names the workers whose fences this client's operations wait for, one for each shard. The
  // default is this client's newest workers at its first fence.
  absl::Status BindWorkers(absl::Span<const uint64_t> workers) const;
  // Guarantees that this client can lease `min_pages` pages in total.
  absl::Status ReservePages(int32_t min_pages) const;

  // Returns the number of tokens that Admit would find cached. Has no side effects.
  absl::StatusOr<int32_t> Match(v1::Prompt prompt, bool resident_only = false) const;
  // Starts to load the prompt's cached pages from the tiers and `peer`, without waiting. Returns
  // the number of cached tokens, excluding those that only `peer` has.
  absl::StatusOr<int32_t> Prefetch(v1::Prompt prompt, const std::string& peer = {}) const;
  // Prevents the eviction of the prompt's cached pages for `duration`; a zero duration removes the
  // pin. Returns the number of cached tokens.
  absl::StatusOr<int32_t> Pin(v1::Prompt prompt, absl::Duration duration) const;
  // Sets the eviction priority of the prompt's cached pages. Lower priorities are evicted first,
  // and the default is 0. Returns the number of cached tokens.
  absl::StatusOr<int32_t> Prioritize(v1::Prompt prompt, int32_t priority) const;
  // Invalidates all pages that were written under `scope`. Returns the number of pages removed from
  // the index.
  absl::StatusOr<int64_t> DropScope(const std::string& scope) const;
  // Releases this client's sequences and, unless `keep_index` is set, empties the prefix index.
  absl::Status Clear(bool keep_index = false) const;
  // Blocks until the tiers have written all pages that are currently cached.
  absl::Status Sync() const;
  // Sets the capacity of an elastic pool to `size`, in the syntax of PoolSpec.size, or to `pages`.
  // The resize may still be pending on return.
  absl::StatusOr<v1::PoolStatus> Resize(const std::string& size, int32_t pages = 0) const;

  // Returns the failures of this client's steps that responses have reported since the last call,
  // up to the most recent 1024. Sends no message.
  std::vector<v1::StepFailure> TakeFailures() const;

 private:
  friend class Batch;
  friend class Client;
  friend class PageLease;
  friend class Worker;
  explicit Pool(std::shared_ptr<PoolImpl> impl) : impl_(std::move(impl)) {}

  std::shared_ptr<PoolImpl> impl_;
};

}  // namespace kvkeep::client
