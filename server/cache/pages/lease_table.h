// The page leases of engines that have their own block manager. orders.proto specifies the
// operations.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "server/cache/index/prompt_content.h"
#include "server/cache/pages/client_lease.h"

namespace kvkeep {

// A component of Cache, with the same guarantees: it is deterministic, and a method that returns an
// error has changed nothing. A client's lease is created by its first operation. It outlives the
// client while workers may still access its pages.
class LeaseTable {
 public:
  struct Entry {
    ClientId client = {};
    int64_t page_count = 0;
    int64_t min_pages = 0;
  };
  struct PendingFence {
    ClientId client = {};
    uint64_t fence = 0;  // The smallest fence that the client's operations are waiting for.
  };
  struct Publication {
    PageId page = {};
    PageKey key;
    std::optional<PageKey> parent_key;
  };

  LeaseTable(PageAllocator& allocator, int32_t capacity_pages)
      : allocator_(allocator), capacity_pages_(capacity_pages) {}

  // Returns null if `client` has no lease.
  const ClientLease* FindLease(ClientId client) const;
  // Returns the leases of open clients.
  std::vector<Entry> ListLeases() const;
  std::vector<PendingFence> ListPendingFences() const;
  // Returns the sum of ClientLease::page_count over all leases.
  int64_t CountLeasedPages() const;
  // Returns the number of free or evictable pages that the minimums of other clients leave to
  // `client`.
  int64_t CountAvailablePages(ClientId client) const;

  // Returns at most `count` pages.
  absl::StatusOr<std::vector<PageId>> AllocatePages(ClientId client, int32_t count);
  // Returns the page of each key, or kNoPage if the key is not indexed or its page is not
  // available to `client`.
  absl::StatusOr<std::vector<PageId>> AcquirePages(ClientId client, absl::Span<const PageKey> keys);
  absl::Status ValidatePublication(ClientId client, absl::Span<const Publication> publications,
                                   uint64_t fence) const;
  // REQUIRES: ValidatePublication succeeds.
  void PublishPages(ClientId client, ScopeTag scope, absl::Span<const Publication> publications,
                    uint64_t fence);
  absl::Status ValidateRelease(ClientId client, absl::Span<const PageId> pages,
                               uint64_t fence) const;
  // REQUIRES: ValidateRelease succeeds.
  void ReleasePages(ClientId client, absl::Span<const PageId> pages, ReleaseHint hint,
                    uint64_t fence);
  absl::Status ReservePages(ClientId client, int32_t min_pages);

  // See ClientLease::SetBinding.
  void SetBinding(ClientId client, WorkerBinding binding);
  // CompleteFence, CloseLease and RemoveLease ignore a client that has no lease.
  void CompleteFence(ClientId client, uint64_t fence);
  // Quarantines the client's pages, and removes its minimum.
  void CloseLease(ClientId client);
  // Releases the pages of a closed lease. An open lease is ignored.
  void RemoveLease(ClientId client);
  // Prevents the indexing of the pages that may have been written under `scope`, or any scope.
  void InvalidateScope(std::optional<ScopeTag> scope);

  void CountRefs(PageArray<PageRefCounts>& refs) const;
  // Loading does not change the allocator's reference counts.
  void SerializeState(Archive& archive);

 private:
  struct Minimum {
    int32_t page_count = 0;
    int64_t time = 0;
  };

  ClientLease& GetOrCreateLease(ClientId client);
  int64_t CountAllRefs() const;
  absl::Status CheckRefLimit(int64_t added_ref_count) const;

  PageAllocator& allocator_;
  const int32_t capacity_pages_;
  std::map<ClientId, ClientLease> leases_;
  std::map<ClientId, Minimum> minimums_;
  // A logical clock that orders allocations, acquisitions, publications, minimums and drops.
  int64_t clock_ = 0;
  std::map<ScopeTag, int64_t> scope_drop_times_;
  // The time of the last drop of every scope. It also covers the entries that `scope_drop_times_`
  // has discarded.
  int64_t global_drop_time_ = 0;
};

}  // namespace kvkeep
