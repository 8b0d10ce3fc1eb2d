// Callbacks for changes to a prefix index.
#pragma once

#include <cstdint>
#include <optional>

#include "absl/types/span.h"
#include "server/cache/base/page_key.h"
#include "server/cache/index/prompt_content.h"

namespace kvkeep {

class TokenHistory;

// A full page of one layer group, and the key of its contents (see PageKey::DeriveGroupKey).
struct KeyedPage {
  PageId page = {};
  PageKey key;
  ScopeTag scope = {};
};

// The tokens that an engine reports for a page that has one of its own keys.
struct LeasedPageTokens {
  ScopeTag scope = {};
  PageKey key;
  std::optional<PageKey> parent_key;
  absl::Span<const uint32_t> tokens;
  // Each span's `begin` is relative to the page, and is negative if it begins in an earlier page.
  absl::Span<const MediaSpan> media;
  // For a publication, the page that will be indexed under `key` unless it is discarded.
  PageId pending_page = {};
};

// Callbacks run while the lock that guards the index is held. They must not block, and must not
// call into the index.
class PageObserver {
 public:
  virtual ~PageObserver() = default;

  // Supplies the tokens of pages [begin, end) of a sequence or prompt, which were hit or are about
  // to be indexed. The same pages may be reported repeatedly.
  virtual void OnPageTokens(const TokenHistory& /*history*/, int32_t /*begin*/, int32_t /*end*/) {}
  // Like OnPageTokens, for a leased page. A published page may never be indexed.
  virtual void OnLeasedPageTokens(const LeasedPageTokens& /*page*/) {}
  // `pages` were taken from the free list or evicted, and are about to be written.
  virtual void OnPagesAllocated(absl::Span<const PageId> /*pages*/) {}
  // `page` entered the index. A key that moves to another page is unindexed and then indexed.
  virtual void OnPageIndexed(const KeyedPage& /*page*/) {}
  // The last reference to `page` was released. `label` is the page's label in the eviction policy.
  virtual void OnPageEvictable(const KeyedPage& /*page*/, int32_t /*label*/) {}
  // `page` left the index, so its contents may change from now on.
  virtual void OnPageUnindexed(const KeyedPage& /*page*/) {}
  // Called before the lock is released, so that the observer can publish buffered events.
  virtual void FlushChanges() {}
};

}  // namespace kvkeep
