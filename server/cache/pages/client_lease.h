// The pages that one client leases, and its operations that are waiting for a fence.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <set>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/status/status.h"
#include "absl/types/span.h"
#include "server/cache/pages/page_allocator.h"

namespace kvkeep {

// Selects the eviction order of released pages.
enum class ReleaseHint : uint8_t { kNone, kPreempted, kEvictFirst };

// The state of the workers that are bound to a lease, and that write its fences.
enum class WorkerBinding : uint8_t {
  kUnbound,     // No worker was ever bound.
  kComplete,    // Every shard has a worker.
  kPartial,     // Some workers were removed, so a fence no longer proves that a page was written.
  kAllRemoved,  // No bound worker can access a page any more.
};

// A component of LeaseTable. It owns one allocator reference for each of the client's references,
// and one quarantined reference for each page of a pending operation.
//
// A `time` parameter is a value of LeaseTable's logical clock.
class ClientLease {
 public:
  explicit ClientLease(PageAllocator& allocator) : allocator_(allocator) {}

  // The number of distinct pages that the client references.
  int64_t page_count() const { return std::ssize(pages_); }
  // The number of released references that are waiting for a fence.
  int64_t pending_page_count() const { return pending_page_count_; }
  // The number of the client's references, including those that are waiting for a fence.
  int64_t ref_count() const { return ref_count_ + pending_page_count_; }
  WorkerBinding binding() const { return binding_; }
  bool is_closed() const { return pending_operations_.contains(kClosingFence); }
  // Returns the smallest fence that an operation is waiting for.
  std::optional<uint64_t> FindOldestFence() const;

  // Returns the scopes of the published or acquired pages that the client references.
  std::set<ScopeTag> ListScopes() const;

  // Takes ownership of the one reference of a newly allocated `page`.
  void AddWritablePage(PageId page, int64_t time);
  // Takes ownership of one reference to the indexed `page`.
  void AddSharedPage(PageId page, int64_t time);

  // Returns an error unless the client has allocated each of `pages`, and publishes it only once.
  absl::Status ValidatePublication(absl::Span<const PageId> pages) const;
  // Returns an error unless the client has a reference for each element of `pages`.
  absl::Status ValidateRelease(absl::Span<const PageId> pages) const;
  // Returns kResourceExhausted if too many operations are waiting for a fence.
  absl::Status CheckPendingLimit() const;

  // Makes `page.page` immutable, and indexes it at `fence`. The page is invalidated instead if it
  // was allocated before `drop_time`, or if `parent_key` is the key of an invalidated page.
  void PublishPage(const KeyedPage& page, const std::optional<PageKey>& parent_key, uint64_t fence,
                   int64_t drop_time, int64_t time);
  void ReleasePages(absl::Span<const PageId> pages, ReleaseHint hint, uint64_t fence);
  // Applies the operations whose fence is at most `fence`.
  void CompleteFence(uint64_t fence);

  // Losing a worker discards the pending publications, and losing the last one also completes the
  // pending releases.
  void SetBinding(WorkerBinding binding);
  // Invalidates the client's pages in `scope`, or in every scope, and discards their publications.
  void InvalidatePages(std::optional<ScopeTag> scope);
  // Quarantines all of the client's references until ReleaseAllPages.
  void CloseLease();
  // REQUIRES: the lease is closed, and no worker can access its pages.
  void ReleaseAllPages();

  void CountRefs(PageArray<PageRefCounts>& refs) const;
  // Loading does not change the allocator's reference counts.
  void SerializeState(Archive& archive);

 private:
  // The fence of a closed client's references. It exceeds kMaxFence, so no worker completes it.
  static constexpr uint64_t kClosingFence = UINT64_MAX;

  enum class PageState : uint8_t { kWritable, kShared, kInvalidated };
  struct LeasedPage {
    PageKey key;  // `key` and `scope` are unset while the page is writable.
    ScopeTag scope = {};
    int64_t time = 0;  // The time of the allocation, and later of the publication or acquisition.
    int32_t ref_count = 0;
    PageState state = PageState::kWritable;
  };
  struct Release {
    std::vector<PageId> pages;
    ReleaseHint hint = ReleaseHint::kNone;
  };
  // The operations that wait for one fence. Publications are applied before releases.
  struct PendingOperations {
    std::vector<KeyedPage> publications;
    std::vector<Release> releases;
  };

  bool IsFenceComplete(uint64_t fence) const {
    return fence <= completed_fence_ || binding_ == WorkerBinding::kAllRemoved;
  }
  void MarkInvalidated(LeasedPage& page);
  void IndexUnlessDuplicate(const KeyedPage& page);
  // Removes one of the client's references to each of `pages`, without releasing it.
  void RemoveRefs(absl::Span<const PageId> pages);
  void QuarantineRefs(Release release, uint64_t fence);
  void ReleaseRefs(absl::Span<const PageId> pages, ReleaseHint hint);
  void ApplyPendingOperations(uint64_t max_fence);
  void DiscardPublications(std::optional<ScopeTag> scope);
  void SerializePages(Archive& archive);
  void SerializeOperations(Archive& archive, PendingOperations& operations);

  PageAllocator& allocator_;
  absl::flat_hash_map<PageId, LeasedPage> pages_;
  std::map<uint64_t, PendingOperations> pending_operations_;  // Keyed by fence.
  uint64_t completed_fence_ = 0;
  WorkerBinding binding_ = WorkerBinding::kUnbound;

  // The remaining members are derived from those above.
  std::map<PageKey, int32_t> invalidated_page_counts_;
  int64_t ref_count_ = 0;
  int64_t pending_page_count_ = 0;
  int64_t pending_release_count_ = 0;
};

}  // namespace kvkeep
