// The engine's side of a page lease: the bookkeeping of pages, keys and fences for an engine that
// has its own block manager.
#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "absl/types/span.h"
#include "client/cpp/pool.h"

namespace kvkeep::client {

class PageLeaseImpl;
struct PrefetchProgress;

struct PageLeaseOptions {
  // The workers that access the pages and signal the fences, one for each shard.
  std::vector<uint64_t> workers;
  // The number of allocated pages to keep in reserve, so that a step needs no RPC.
  int32_t spare_pages = 0;
  // The limit of each wait.
  absl::Duration timeout = absl::Seconds(2);
};

enum class PageLeaseState : uint8_t {
  kConnected,
  // The daemon has not responded within the timeout. Lookups miss, and the lease reuses only those
  // of its pages that no other client can have acquired.
  kUnresponsive,
  // The daemon has exited, deleted the pool or released the client. The lease behaves as in
  // kUnresponsive. Over TCP, or if the pool is not opaque, it has no spare pages.
  kDisconnected,
  // The pool has no daemon, and the surviving leases divide its pages. Lookups miss.
  kTakeover,
  // A bound worker of an opaque pool has detached or exited, so the lease has no spare pages.
  kWorkerLost,
  kClosed,
};

// A load of pages from the pool's tiers. Copyable and thread-safe.
class PagePrefetch {
 public:
  // Returns whether the load has finished, or the lease has stopped waiting for it. Does not block.
  bool IsDone() const;
  // Blocks until IsDone or for `timeout`, and returns IsDone. Returns an error only if the wait is
  // interrupted.
  absl::StatusOr<bool> Wait(absl::Duration timeout = absl::InfiniteDuration()) const;

 private:
  friend class PageLease;
  PagePrefetch(std::shared_ptr<PageLeaseImpl> lease, std::shared_ptr<PrefetchProgress> progress)
      : lease_(std::move(lease)), progress_(std::move(progress)) {}

  std::shared_ptr<PageLeaseImpl> lease_;
  std::shared_ptr<PrefetchProgress> progress_;
};

// A background thread sends every RPC, and batches the queued orders into one message. A method
// blocks only if its comment says so, for at most PageLeaseOptions::timeout. After one timeout, no
// method blocks until the daemon responds again. An absent or hung daemon causes no error, and a
// method that returns an error has changed nothing.
//
// Thread-safe, but the guarantee of EnsureSparePages assumes one calling thread. The client must
// not also use the lease operations of Pool on the same pool.
class PageLease {
 public:
  // Binds `options.workers`, and allocates the spare pages. A client can create only one lease for
  // each pool, because the fences of a second lease would start again at 1.
  static absl::StatusOr<std::unique_ptr<PageLease>> Create(const Pool& pool,
                                                           const PageLeaseOptions& options);
  PageLease(const PageLease&) = delete;
  PageLease& operator=(const PageLease&) = delete;
  // Like Close, but does not block.
  ~PageLease();

  PageLeaseState state() const;
  // The latest result of AdvanceFence, or 0.
  uint64_t fence() const;
  // The number of spare pages. The background thread can lower it, except as EnsureSparePages
  // guarantees.
  int32_t spare_page_count() const;
  // The number of distinct pages that the engine has taken or acquired, and not released.
  int32_t held_page_count() const;
  // The number of further pages that the lease could allocate, as of the last response.
  int32_t available_page_count() const;

  // Returns the number of spare pages. If there are fewer than `count`, first blocks to allocate
  // more, and to wait for the fences of this lease's releases if they could supply the rest. Up to
  // `count` of the pages stay spare until they are taken, or until the next EnsureSparePages,
  // AdvanceFence or Flush.
  absl::StatusOr<int32_t> EnsureSparePages(int32_t count);
  // Takes `count` spare pages, whose contents are undefined. Returns kResourceExhausted if there
  // are too few.
  absl::StatusOr<std::vector<int32_t>> TakePages(int32_t count);

  // Blocks to reference the page of each key in `key_list`, a result of MakeKeyList. Returns one
  // page for each key, or 0 for a miss. Unless `resident_only`, first waits for PrefetchPages,
  // which has its own timeout.
  absl::StatusOr<std::vector<int32_t>> AcquirePages(v1::Prompt key_list, bool resident_only = true);
  // Starts to load the pages of `key_list` from the tiers. If the pool has tiers, blocks until the
  // daemon has reported whether there is anything to load.
  absl::StatusOr<PagePrefetch> PrefetchPages(v1::Prompt key_list);

  // Returns the fence of the engine's next step: 1, 2 and so on. Each worker must signal it after
  // all of that step's work.
  uint64_t AdvanceFence();
  // Queues the publication of taken pages, which the engine must not write after `fence`. `fence`
  // is at most fence(). The engine keeps its references.
  absl::Status PublishPages(const std::string& scope, std::vector<v1::PublishedPage> pages,
                            uint64_t fence);
  // Queues the release of one reference to each of `pages`, which no worker accesses after
  // `options.fence`, usually fence(). A page that was never published becomes spare at once,
  // because the workers' streams order its reuse. Has no effect after Close.
  absl::Status ReleasePages(absl::Span<const int32_t> pages, const ReleaseOptions& options);
  // Queues a change of the guaranteed minimum, which ReservePagesOrder documents.
  absl::Status SetMinimum(int32_t page_count);
  // Sends the queued orders now. They are otherwise sent with the next lookup or allocation, or
  // within 100 ms.
  void Flush();
  // Like Flush, but blocks until the daemon has responded. Returns an error only if the wait is
  // interrupted.
  absl::Status FlushAndWait();

  // Releases all pages at the latest fence, and blocks until the daemon has responded. Returns an
  // error only if the wait is interrupted.
  absl::Status Close();

 private:
  explicit PageLease(std::shared_ptr<PageLeaseImpl> impl) : impl_(std::move(impl)) {}

  const std::shared_ptr<PageLeaseImpl> impl_;
};

}  // namespace kvkeep::client
