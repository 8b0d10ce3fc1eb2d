// A source of pages outside a pool, such as a peer.
#pragma once

#include "absl/types/span.h"
#include "server/cache/pages/page_observer.h"

namespace kvkeep {

// A newly allocated pool page that is to be filled with the bytes for its key.
struct PageLoad {
  KeyedPage page;
  bool is_loaded = false;
};

class PageSource {
 public:
  virtual ~PageSource() = default;

  // Returns whether the source has the page with `key`. Contains is called with the pool's
  // `state_mutex` held, and must not block. A false positive only causes a miss.
  virtual bool ContainsKey(const PageKey& key) = 0;
  // Fills each of `pages` that the source has and that is not loaded yet, and sets `is_loaded` for
  // each complete page. No page is written after the call returns.
  virtual void LoadPages(absl::Span<PageLoad> pages) = 0;
  // Makes a current or future LoadPages call return promptly with the pages loaded so far. Cancel
  // is thread-safe and must not block.
  virtual void CancelTransfer() {}
};

}  // namespace kvkeep
