#include "server/events/published_block_index.h"

#include <algorithm>
#include <ranges>
#include <utility>

namespace kvkeep::events {
namespace {

constexpr StorageTier kStorageTiers[] = {StorageTier::kPool, StorageTier::kHost,
                                         StorageTier::kDisk};

uint8_t GetTierBit(StorageTier tier) { return 1U << static_cast<int>(tier); }

}  // namespace

PublishedBlockIndex::Entry& PublishedBlockIndex::MarkChanged(BlockHash hash) {
  Entry& entry = entries_[hash];
  if (!std::exchange(entry.is_changed, true)) changed_hashes_.push_back(hash);
  return entry;
}

void PublishedBlockIndex::ApplyChanges(const PageChanges& changes) {
  if (changes.has_overflowed) RemoveAllBlocks();
  for (const PageChanges::PresenceUpdate& update : changes.updates) {
    Entry& entry = MarkChanged(update.hash);
    entry.present_tiers &= ~GetTierBit(update.tier);
    if (update.is_present) entry.present_tiers |= GetTierBit(update.tier);
  }
  size_t page = 0;
  for (const PageChanges::Run& run : changes.runs) {
    StoreBlockMetadata(run, &changes.hashes[page], &changes.tokens[page * page_tokens_]);
    page += run.page_count;
  }
  PublishChanges();
}

void PublishedBlockIndex::PublishSnapshot() {
  writer_.WriteAllBlocksCleared();
  PublishAllBlocks();
}

void PublishedBlockIndex::RepublishBlocks() {
  for (const StorageTier tier : kStorageTiers) {
    for (const auto& [hash, entry] : entries_) {
      if (entry.published_tiers & GetTierBit(tier)) writer_.WriteBlockRemoved(tier, hash);
    }
  }
  PublishAllBlocks();
}

void PublishedBlockIndex::RemoveAllBlocks() {
  for (const auto& [hash, entry] : entries_) MarkChanged(hash).present_tiers = 0;
  PublishChanges();
}

// Publishes every block, assuming that the routers' indexes are empty.
void PublishedBlockIndex::PublishAllBlocks() {
  for (auto& [hash, entry] : entries_) {
    entry.published_tiers = 0;
    if (entry.metadata) MarkChanged(hash);
  }
  PublishChanges();
}

void PublishedBlockIndex::StoreBlockMetadata(const PageChanges::Run& run, const BlockHash* hashes,
                                             const uint32_t* tokens) {
  auto first_span = run.media.begin();
  for (int32_t i = 0; i < run.page_count; ++i) {
    const auto found = entries_.find(hashes[i]);
    if (found == entries_.end() || found->second.published_tiers == found->second.present_tiers) {
      continue;
    }
    Entry& entry = MarkChanged(hashes[i]);
    if (entry.metadata) continue;
    const int32_t begin = i * page_tokens_;
    const int32_t end = begin + page_tokens_;
    entry.metadata = std::make_unique<BlockMetadata>(
        BlockMetadata{i == 0 ? run.parent : hashes[i - 1], {tokens + begin, tokens + end}});
    first_span = std::find_if(first_span, run.media.end(), [&](const MediaSpan& span) {
      return span.begin + span.length > begin;
    });
    for (auto span = first_span; span != run.media.end() && span->begin < end; ++span) {
      entry.metadata->media.push_back({span->begin - begin, span->length, span->digest});
    }
  }
}

void PublishedBlockIndex::PublishBlock(BlockHash hash, StorageTier tier) {
  const uint8_t bit = GetTierBit(tier);
  ancestors_.clear();
  auto position = entries_.find(hash);
  for (; position != entries_.end(); position = entries_.find(hash)) {
    Entry& entry = position->second;
    if (!entry.is_changed || !entry.metadata ||
        !(entry.present_tiers & ~entry.published_tiers & ~entry.visited_tiers & bit)) {
      break;
    }
    entry.visited_tiers |= bit;
    ancestors_.push_back(hash);
    hash = entry.metadata->parent;
  }
  bool is_parent_published =
      hash == 0 || (position != entries_.end() && position->second.published_tiers != 0);
  for (const BlockHash next : std::views::reverse(ancestors_)) {
    Entry& entry = entries_[next];
    if (is_parent_published) {
      entry.published_tiers |= bit;
      writer_.WriteBlockStored(tier, next, *entry.metadata);
      UnblockChildren(next);
    } else {
      waiting_children_.emplace(entry.metadata->parent, next);
    }
    is_parent_published = entry.published_tiers != 0;
  }
}

void PublishedBlockIndex::UnblockChildren(BlockHash parent) {
  auto child = waiting_children_.lower_bound({parent, 0});
  for (; child != waiting_children_.end() && child->first == parent;
       child = waiting_children_.erase(child)) {
    MarkChanged(child->second).visited_tiers = 0;
    unblocked_hashes_.push_back(child->second);
  }
}

void PublishedBlockIndex::PublishStores(absl::Span<const BlockHash> hashes) {
  for (const StorageTier tier : kStorageTiers) {
    for (const BlockHash hash : hashes) PublishBlock(hash, tier);
  }
}

void PublishedBlockIndex::PublishRemovals() {
  for (const StorageTier tier : kStorageTiers) {
    for (const BlockHash hash : changed_hashes_) {
      Entry& entry = entries_[hash];
      if (!(entry.published_tiers & ~entry.present_tiers & GetTierBit(tier))) continue;
      entry.published_tiers &= ~GetTierBit(tier);
      writer_.WriteBlockRemoved(tier, hash);
    }
  }
}

// Stores precede removals: once a block's last copy is removed, a router no longer accepts it as a
// parent.
void PublishedBlockIndex::PublishChanges() {
  PublishStores(auto(changed_hashes_));  // UnblockChildren appends to `changed_hashes_`.
  while (!unblocked_hashes_.empty()) PublishStores(std::exchange(unblocked_hashes_, {}));
  PublishRemovals();
  writer_.FlushBatch();
  for (const BlockHash hash : changed_hashes_) {
    Entry& entry = entries_[hash];
    entry.is_changed = false;
    entry.visited_tiers = 0;
    if (entry.present_tiers != 0) continue;
    if (entry.metadata) waiting_children_.erase({entry.metadata->parent, hash});
    entries_.erase(hash);
  }
  changed_hashes_.clear();
}

}  // namespace kvkeep::events
