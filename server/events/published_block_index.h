// Tracks which storage tiers contain each block and what has been published, and writes events for
// the difference.
//
// Routers need a block's tokens, which neither a pool nor a tier stores. A block is therefore
// published for a tier once it is present there, its metadata is known, and its parent is published
// for any tier. An engine may publish or load leased pages in any order, so a block waits for its
// parent. Each BlockStored event is matched by exactly one removal.
#pragma once

#include <cstdint>
#include <memory>
#include <utility>
#include <vector>

#include "absl/container/btree_set.h"
#include "absl/container/flat_hash_map.h"
#include "server/cache/base/salted_hash.h"
#include "server/events/batch_writer.h"

namespace kvkeep::events {

class PublishedBlockIndex {
 public:
  PublishedBlockIndex(int32_t page_tokens, BatchWriter& writer)
      : page_tokens_(page_tokens), writer_(writer) {}

  // Takes time linear in the size of `changes`.
  void ApplyChanges(const PageChanges& changes);
  // Writes AllBlocksCleared, and then publishes every block. A router applies AllBlocksCleared to
  // the engine's other streams too. No other method writes that event.
  void PublishSnapshot();
  // Removes every published block and publishes it again, which is correct whether or not a router
  // still has the block.
  void RepublishBlocks();
  void RemoveAllBlocks();

 private:
  struct Entry {
    std::unique_ptr<BlockMetadata> metadata;
    uint8_t present_tiers = 0;  // One bit for each StorageTier.
    uint8_t published_tiers = 0;
    uint8_t visited_tiers = 0;  // Tiers that the current PublishChanges has processed.
    bool is_changed = false;
  };

  Entry& MarkChanged(BlockHash hash);
  void StoreBlockMetadata(const PageChanges::Run& run, const BlockHash* hashes,
                          const uint32_t* tokens);
  void PublishBlock(BlockHash hash, StorageTier tier);
  // Marks the blocks that were waiting for `parent` as changed, and adds them to
  // `unblocked_hashes_`.
  void UnblockChildren(BlockHash parent);
  void PublishStores(absl::Span<const BlockHash> hashes);
  void PublishAllBlocks();
  void PublishRemovals();
  void PublishChanges();

  const int32_t page_tokens_;
  BatchWriter& writer_;
  absl::flat_hash_map<BlockHash, Entry, SaltedHash> entries_;
  std::vector<BlockHash> changed_hashes_;
  std::vector<BlockHash> ancestors_;
  // A (parent, child) pair for each entry whose publication is waiting for its parent.
  absl::btree_set<std::pair<BlockHash, BlockHash>> waiting_children_;
  std::vector<BlockHash> unblocked_hashes_;
};

}  // namespace kvkeep::events
