// Records the page changes of a pool or a tier, and passes them to the publisher's thread.
#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "server/cache/index/prompt.h"
#include "server/cache/pages/page_observer.h"
#include "server/events/page_change_queue.h"

namespace kvkeep::events {

struct FeedFilter {
  bool MatchesScope(ScopeTag tag) const { return scope.value_or(tag) == tag; }

  std::optional<ScopeTag> scope;  // std::nullopt matches every scope.
  int32_t group = 0;              // Tokens are recorded only for this layer group's pages.
  int32_t page_tokens = 0;
};

// Observes one storage tier. The mutex of the observed pool or tier guards this object.
class PageFeed final : public PageObserver {
 public:
  PageFeed(StorageTier tier, FeedFilter filter, PageChangeQueue& queue)
      : tier_(tier), filter_(filter), queue_(queue) {}

  void OnPageTokens(const TokenHistory& history, int32_t begin, int32_t end) override;
  void OnLeasedPageTokens(const LeasedPageTokens& page) override;
  void OnPagesAllocated(absl::Span<const PageId> pages) override;
  void OnPageIndexed(const KeyedPage& page) override;
  void OnPageUnindexed(const KeyedPage& page) override { RecordPresence(page, false); }
  void FlushChanges() override;

 private:
  struct LeasedBlock {
    BlockHash hash = 0;
    BlockHash parent = 0;
    std::vector<uint32_t> tokens;
    std::vector<MediaSpan> media;
  };

  void RecordPresence(const KeyedPage& page, bool is_present);
  void RecordLeasedBlock(LeasedBlock block);

  const StorageTier tier_;
  const FeedFilter filter_;
  PageChangeQueue& queue_;
  PageChanges pending_changes_;
  std::vector<uint32_t> scratch_;
  // The leased pages that were published and are not indexed yet. The entry of a page that is never
  // indexed remains until the page is allocated again, so the pool's capacity bounds the size.
  absl::flat_hash_map<PageId, LeasedBlock> unindexed_blocks_;
};

}  // namespace kvkeep::events
