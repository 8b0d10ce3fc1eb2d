// The hash table from page keys to pages.
#pragma once

#include <cstdint>
#include <vector>

#include "server/cache/base/page_array.h"
#include "server/cache/base/page_key.h"
#include "server/cache/base/salted_hash.h"

namespace kvkeep {

// Uses linear probing. The table is sized for the whole pool at construction and erases without
// tombstones, so it never rehashes.
class PrefixIndex {
 public:
  explicit PrefixIndex(int32_t capacity);

  // Returns the page that has `key`, or kNoPage.
  PageId FindPage(const PageKey& key) const { return slots_[FindSlot(key, HashKey(key))].page; }
  // Inserts `page` and returns kNoPage. If another page already has `key`, changes nothing and
  // returns that page.
  PageId InsertPage(PageId page, const PageKey& key, ScopeTag scope);
  void ErasePage(PageId page);

  // key() and scope() return the values of the last InsertPage for `page`, even after ErasePage.
  const PageKey& key(PageId page) const { return entries_[page].key; }
  ScopeTag scope(PageId page) const { return entries_[page].scope; }
  int64_t size() const { return size_; }
  // Recomputes size() by scanning the table.
  int64_t CountPages() const;

  void PrefetchSlot(const PageKey& key) const {
    PrefetchMemory(&slots_[GetHomeSlot(HashKey(key))]);
  }
  void PrefetchEntry(PageId page) const { entries_.PrefetchEntry(page); }

 private:
  struct Slot {
    uint32_t hash = 0;
    PageId page = kNoPage;
  };
  struct Entry {
    PageKey key;
    ScopeTag scope = {};
  };

  uint32_t HashKey(const PageKey& key) const { return static_cast<uint32_t>(hash_(key.words[0])); }
  size_t GetHomeSlot(uint32_t hash) const { return hash * slots_.size() >> 32; }
  size_t GetNextSlot(size_t slot) const { return slot + 1 == slots_.size() ? 0 : slot + 1; }
  // Returns the slot that contains `key`, or else the empty slot that ends its probe sequence.
  size_t FindSlot(const PageKey& key, uint32_t hash) const {
    size_t i = GetHomeSlot(hash);
    while (slots_[i].page != kNoPage &&
           (slots_[i].hash != hash || entries_[slots_[i].page].key != key)) {
      i = GetNextSlot(i);
    }
    return i;
  }

  SaltedHash hash_;
  std::vector<Slot> slots_;
  PageArray<Entry> entries_;
  int64_t size_ = 0;
};

}  // namespace kvkeep
