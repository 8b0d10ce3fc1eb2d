// Groups indexed pages by scope, so that a drop visits only the pages that it removes.
#pragma once

#include <optional>

#include "absl/container/btree_map.h"
#include "server/cache/base/page_array.h"
#include "server/cache/pages/page_observer.h"

namespace kvkeep {

// Maintains one doubly linked list of pages for each scope. Not thread-safe.
class ScopeLists final : public PageObserver {
 public:
  explicit ScopeLists(int32_t capacity) : links_(capacity) {}

  // Returns a page of `scope`, or of any scope if `scope` is std::nullopt. Returns kNoPage if there
  // is none.
  PageId FindPage(std::optional<ScopeTag> scope) const {
    const auto head = scope ? heads_.find(*scope) : heads_.begin();
    return head == heads_.end() ? kNoPage : head->second;
  }

  void OnPageIndexed(const KeyedPage& page) override {
    PageId& head = heads_[page.scope];
    links_[page.page] = {.next = head};
    links_[head].previous = page.page;
    head = page.page;
  }

  void OnPageUnindexed(const KeyedPage& page) override {
    const auto [previous, next] = links_[page.page];
    links_[next].previous = previous;
    if (previous != kNoPage) {
      links_[previous].next = next;
    } else if (next != kNoPage) {
      heads_[page.scope] = next;
    } else {
      heads_.erase(page.scope);
    }
  }

 private:
  struct Links {
    PageId previous = kNoPage;
    PageId next = kNoPage;
  };

  PageArray<Links> links_;  // The entry for kNoPage is written but never read.
  absl::btree_map<ScopeTag, PageId> heads_;
};

}  // namespace kvkeep
