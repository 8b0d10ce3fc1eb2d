#include "server/events/published_block_index.h"

#include <gtest/gtest.h>
#include <poll.h>
#include <sys/eventfd.h>

#include <map>
#include <msgpack.hpp>
#include <random>
#include <set>

namespace kvkeep::events {
namespace {

// Blocks form a binary tree, numbered as in a binary heap. Both tokens of a block equal its number.
constexpr int32_t kPageTokens = 2;
using BlockCopy = std::pair<BlockHash, std::string>;
constexpr std::array kMediumNames = {"GPU", "CPU", "STORAGE"};

void AddPrefixTokens(BlockHash last_hash, PageChanges& changes) {
  const int32_t pages = std::bit_width(last_hash);
  changes.runs.push_back({.page_count = pages});
  for (int32_t i = pages - 1; i >= 0; --i) {
    changes.hashes.push_back(last_hash >> i);
    changes.tokens.insert(changes.tokens.end(), kPageTokens, last_hash >> i);
  }
}

void AddBlockTokens(BlockHash hash, PageChanges& changes) {
  changes.runs.push_back({.parent = hash / 2, .page_count = 1});
  changes.hashes.push_back(hash);
  changes.tokens.insert(changes.tokens.end(), kPageTokens, hash);
}

// A fake router that checks each event against the rules of real routers.
struct FakeRouter {
  bool ContainsBlock(BlockHash hash) const {
    const auto next = copies.lower_bound({hash, ""});
    return next != copies.end() && next->first == hash;
  }

  void ApplyBatch(const std::string& batch) {
    ++batch_count;
    const msgpack::object_handle decoded = msgpack::unpack(batch.data(), batch.size());
    using Event = std::map<std::string, msgpack::object>;
    for (Event& event : decoded->via.array.ptr[1].as<std::vector<Event>>()) {
      const auto type = event["type"].as<std::string>();
      if (type == "AllBlocksCleared") {
        copies.clear();
        continue;
      }
      const auto medium = event["medium"].as<std::string>();
      const auto hashes = event["block_hashes"].as<std::vector<BlockHash>>();
      if (type == "BlockRemoved") {
        for (const BlockHash hash : hashes) EXPECT_EQ(copies.erase({hash, medium}), 1);
        continue;
      }
      const msgpack::object& parent_field = event["parent_block_hash"];
      BlockHash parent = parent_field.is_nil() ? 0 : parent_field.as<BlockHash>();
      EXPECT_TRUE(parent == 0 || ContainsBlock(parent));
      std::vector<uint32_t> tokens;
      for (const BlockHash hash : hashes) {
        EXPECT_EQ(std::exchange(parent, hash), hash / 2);
        EXPECT_TRUE(copies.emplace(hash, medium).second);
        tokens.insert(tokens.end(), kPageTokens, hash);
      }
      EXPECT_EQ(event["token_ids"].as<std::vector<uint32_t>>(), tokens);
    }
  }

  std::set<BlockCopy> copies;
  int batch_count = 0;
};

class PublishedBlockIndexTest : public testing::Test {
 protected:
  void SetPresence(BlockHash hash, StorageTier tier, bool is_present) {
    changes_.updates.push_back({hash, tier, is_present});
    const BlockCopy copy(hash, kMediumNames.at(static_cast<int>(tier)));
    actual_copies_.erase(copy);
    if (is_present) actual_copies_.insert(copy);
  }

  void ApplyChanges() {
    index_.ApplyChanges(changes_);
    changes_.ClearChanges();
  }

  FakeRouter router_;
  std::set<BlockCopy> actual_copies_;
  PageChanges changes_;
  BatchWriter writer_{{}, [this](const std::string& batch) { router_.ApplyBatch(batch); }};
  PublishedBlockIndex index_{kPageTokens, writer_};
};

TEST_F(PublishedBlockIndexTest, PublishesOnlyPresentBlocksAndEveryPrefixWithKnownTokens) {
  std::mt19937 random(7);  // NOLINT(bugprone-random-generator-seed): for reproducible failures
  for (int iteration = 0; iteration < 3000 && !HasFailure(); ++iteration) {
    SCOPED_TRACE(iteration);
    for (unsigned update_count = random() % 12; update_count > 0; --update_count) {
      SetPresence(1 + random() % 63, static_cast<StorageTier>(random() % 3), random() % 5 < 2);
    }
    const BlockHash last_hash = 1 + random() % 63;
    const bool is_hit = random() % 4 == 0;
    for (BlockHash hash = last_hash; is_hit && hash > 0; hash /= 2) {
      SetPresence(hash, StorageTier::kPool, true);
    }
    AddPrefixTokens(last_hash, changes_);
    ApplyChanges();
    if (random() % 50 == 0) index_.PublishSnapshot();
    if (random() % 50 == 0) index_.RepublishBlocks();
    EXPECT_TRUE(std::ranges::includes(actual_copies_, router_.copies));
    for (const BlockCopy& copy : actual_copies_) {
      const int depth_difference = std::bit_width(last_hash) - std::bit_width(copy.first);
      if (!is_hit || depth_difference < 0 || last_hash >> depth_difference != copy.first) continue;
      EXPECT_TRUE(router_.copies.contains(copy)) << copy.first << copy.second;
    }
  }
}

TEST_F(PublishedBlockIndexTest, BlocksInAnyOrderArePublishedOnceTheirAncestorsArePresent) {
  std::mt19937 random(7);  // NOLINT(bugprone-random-generator-seed): for reproducible failures
  for (int iteration = 0; iteration < 3000 && !HasFailure(); ++iteration) {
    SCOPED_TRACE(iteration);
    for (unsigned update_count = random() % 6; update_count > 0; --update_count) {
      const BlockHash hash = 1 + random() % 31;
      SetPresence(hash, static_cast<StorageTier>(random() % 3), random() % 5 < 2);
      AddBlockTokens(hash, changes_);
    }
    ApplyChanges();
    if (random() % 50 == 0) index_.PublishSnapshot();
    EXPECT_TRUE(std::ranges::includes(actual_copies_, router_.copies));
    for (const BlockCopy& copy : actual_copies_) {
      if (copy.first > 1 && !router_.ContainsBlock(copy.first / 2)) continue;
      EXPECT_TRUE(router_.copies.contains(copy)) << copy.first << copy.second;
    }
  }
}

TEST_F(PublishedBlockIndexTest, BlocksWhoseParentsFormCycleAreNotPublished) {
  for (const BlockHash hash : {2, 3}) {
    SetPresence(hash, StorageTier::kPool, true);
    AddBlockTokens(hash, changes_);
    changes_.runs.back().parent = 5 - hash;
  }
  ApplyChanges();
  EXPECT_EQ(router_.batch_count, 0);
}

TEST_F(PublishedBlockIndexTest, BlockKeepsMetadataWhenItMovesToLowerTier) {
  SetPresence(1, StorageTier::kPool, true);
  AddPrefixTokens(1, changes_);
  ApplyChanges();
  SetPresence(1, StorageTier::kPool, false);
  SetPresence(1, StorageTier::kDisk, true);
  ApplyChanges();
  EXPECT_EQ(router_.copies, actual_copies_);
}

TEST_F(PublishedBlockIndexTest, HitOrRelocationWithinPoolPublishesNothing) {
  for (int i = 0; i < 2; ++i) {
    SetPresence(1, StorageTier::kPool, false);
    SetPresence(1, StorageTier::kPool, true);
    AddPrefixTokens(1, changes_);
    ApplyChanges();
  }
  EXPECT_EQ(router_.batch_count, 1);
}

TEST_F(PublishedBlockIndexTest, SplitsLargeSnapshotIntoBatches) {
  for (BlockHash hash = 1; hash < 16384; ++hash) SetPresence(hash, StorageTier::kPool, true);
  for (BlockHash hash = 8192; hash < 16384; ++hash) AddPrefixTokens(hash, changes_);
  ApplyChanges();
  router_ = {.copies = {{99999, "GPU"}}};
  index_.PublishSnapshot();
  EXPECT_EQ(router_.copies, actual_copies_);
  EXPECT_GT(router_.batch_count, 1);
}

TEST_F(PublishedBlockIndexTest, QueueOverflowRemovesAllBlocks) {
  PageChangeQueue queue(Fd(eventfd(0, EFD_NONBLOCK)), /*max_bytes=*/100);
  SetPresence(1, StorageTier::kPool, true);
  AddPrefixTokens(1, changes_);
  ApplyChanges();
  SetPresence(1, StorageTier::kPool, false);
  for (int i = 0; i < 1000; ++i) {
    SetPresence(2, StorageTier::kHost, i % 2 == 0);
    queue.PushChanges(changes_);
  }
  pollfd poll_fd = {queue.event_fd(), POLLIN};
  EXPECT_EQ(poll(&poll_fd, 1, 0), 1);
  queue.TakeChanges(changes_);
  EXPECT_EQ(poll(&poll_fd, 1, 0), 0);
  EXPECT_LT(changes_.CountBytes(), 200);
  ApplyChanges();
  EXPECT_TRUE(router_.copies.empty());
}

}  // namespace
}  // namespace kvkeep::events
