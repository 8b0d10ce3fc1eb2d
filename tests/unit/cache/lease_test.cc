// Page leases: references, fences, minimums, scope drops and key lists.
#include <map>
#include <random>
#include <string>
#include <vector>

#include "absl/strings/str_cat.h"
#include "server/cache/cache.h"
#include "tests/support/status_testing.h"

namespace kvkeep {
namespace {

using testing::ElementsAre;

constexpr ClientId kFirstEngine{1};
constexpr ClientId kSecondEngine{2};
constexpr int32_t kLeaseCapacity = 10;

class LeaseTest : public testing::Test {
 protected:
  LeaseTable& leases() { return cache_.leases(); }
  PageCounts GetPageCounts() const { return cache_.GetStats().pages; }

  // Replaces the cache with a copy from its snapshot, which checks its invariants.
  void ReloadCache() {
    std::string snapshot;
    cache_.SaveSnapshot(snapshot);
    ASSERT_OK_AND_ASSIGN(cache_, Cache::LoadSnapshot(cache_.options(), snapshot));
  }
  void TearDown() override { ReloadCache(); }

  Prompt MakeKeyList(const std::vector<absl::string_view>& keys, absl::string_view scope = "a") {
    return Prompt::CreateKeyList(cache_.options(), {.scope = scope}, keys).value();
  }
  std::vector<PageId> AllocatePages(ClientId client, int32_t count) {
    return leases().AllocatePages(client, count).value();
  }
  std::vector<PageId> AcquireKeys(ClientId client, const std::vector<absl::string_view>& keys,
                                  absl::string_view scope = "a") {
    return cache_.AcquireKeys(client, MakeKeyList(keys, scope)).value();
  }
  absl::Status PublishPage(ClientId client, PageId page, absl::string_view key, uint64_t fence = 0,
                           absl::string_view parent_key = "root") {
    const Prompt keys = MakeKeyList({key, parent_key});
    const std::vector<LeaseTable::Publication> publications = {
        {page, keys.content().keys[0], keys.content().keys[1]}};
    KVKEEP_RETURN_IF_ERROR(leases().ValidatePublication(client, publications, fence));
    leases().PublishPages(client, keys.content().scope, publications, fence);
    return absl::OkStatus();
  }
  absl::Status ReleasePages(ClientId client, const std::vector<PageId>& pages, uint64_t fence = 0,
                            ReleaseHint hint = ReleaseHint::kNone) {
    KVKEEP_RETURN_IF_ERROR(leases().ValidateRelease(client, pages, fence));
    leases().ReleasePages(client, pages, hint, fence);
    return absl::OkStatus();
  }
  // Leaves an unreferenced page cached under `key`.
  PageId CachePage(absl::string_view key, ReleaseHint hint = ReleaseHint::kNone) {
    const PageId page = AllocatePages(kFirstEngine, 1).at(0);
    EXPECT_OK(PublishPage(kFirstEngine, page, key));
    EXPECT_OK(ReleasePages(kFirstEngine, {page}, /*fence=*/0, hint));
    return page;
  }
  bool IsCached(absl::string_view key) { return cache_.MatchPrefix(MakeKeyList({key})) > 0; }

  Cache cache_{{.capacity_pages = kLeaseCapacity,
                .page_tokens = 4,
                .max_tokens = 4,
                .is_opaque = true,
                .eviction = EvictionKind::kLru}};
};

TEST_F(LeaseTest, AcquiresEachPresentKeyOfItsScope) {
  const PageId first_page = CachePage("1");
  const PageId third_page = CachePage("3");
  EXPECT_THAT(AcquireKeys(kSecondEngine, {"1", "2", "3"}),
              ElementsAre(first_page, kNoPage, third_page));
  EXPECT_THAT(AcquireKeys(kSecondEngine, {"1"}, "b"), ElementsAre(kNoPage));
  EXPECT_EQ(GetPageCounts().held, 2);
  EXPECT_EQ(cache_.GetStats().queried_tokens, 16);
  EXPECT_EQ(cache_.GetStats().hit_tokens, 8);
}

TEST_F(LeaseTest, FirstPageOfADuplicateKeyStaysIndexed) {
  const PageId first_page = CachePage("1");
  EXPECT_NE(CachePage("1"), first_page);
  EXPECT_EQ(GetPageCounts().cached, 1);
  EXPECT_THAT(AcquireKeys(kSecondEngine, {"1"}), ElementsAre(first_page));
}

TEST_F(LeaseTest, RejectsPagesThatTheClientCannotPublishOrRelease) {
  constexpr auto kFailedPrecondition = absl::StatusCode::kFailedPrecondition;
  const std::vector<PageId> pages = AllocatePages(kFirstEngine, 2);
  ASSERT_OK(PublishPage(kFirstEngine, pages[0], "1"));
  EXPECT_TRUE(HasError(PublishPage(kFirstEngine, pages[0], "2"), kFailedPrecondition, "already"));
  EXPECT_TRUE(
      HasError(PublishPage(kSecondEngine, pages[1], "2"), kFailedPrecondition, "not allocated"));
  EXPECT_TRUE(HasError(ReleasePages(kFirstEngine, {pages[1], pages[1]}), kFailedPrecondition,
                       "more than 1 times"));
  EXPECT_TRUE(HasError(ReleasePages(kFirstEngine, {PageId{-7}}), kFailedPrecondition, "page -7"));
  EXPECT_TRUE(HasError(ReleasePages(kFirstEngine, pages, UINT64_MAX), kInvalid, "fence is"));
  EXPECT_TRUE(HasError(leases().AllocatePages(kFirstEngine, -1), kInvalid, "-1 pages"));
  EXPECT_TRUE(HasError(cache_.AdmitSequence(kFirstEngine, SequenceId{1}, MakeKeyList({"1"})),
                       kInvalid, "cannot be admitted"));
  EXPECT_EQ(GetPageCounts().held, 2);
}

TEST_F(LeaseTest, OperationsWaitForTheirFence) {
  leases().SetBinding(kFirstEngine, WorkerBinding::kComplete);
  const std::vector<PageId> pages = AllocatePages(kFirstEngine, 2);
  ASSERT_OK(PublishPage(kFirstEngine, pages[0], "1", /*fence=*/3));
  ASSERT_OK(ReleasePages(kFirstEngine, pages, /*fence=*/2));
  EXPECT_EQ(GetPageCounts().quarantined, 2);
  ReloadCache();

  leases().CompleteFence(kFirstEngine, 2);
  EXPECT_EQ(GetPageCounts().quarantined, 1);
  EXPECT_FALSE(IsCached("1"));
  leases().CompleteFence(kFirstEngine, 3);
  EXPECT_EQ(GetPageCounts().cached, 1);
  EXPECT_TRUE(IsCached("1"));
}

TEST_F(LeaseTest, LosingAWorkerDiscardsPublications) {
  leases().SetBinding(kFirstEngine, WorkerBinding::kComplete);
  const std::vector<PageId> pages = AllocatePages(kFirstEngine, 2);
  ASSERT_OK(PublishPage(kFirstEngine, pages[0], "1", /*fence=*/1));
  leases().SetBinding(kFirstEngine, WorkerBinding::kPartial);
  ASSERT_OK(PublishPage(kFirstEngine, pages[1], "2", /*fence=*/1));
  ASSERT_OK(ReleasePages(kFirstEngine, pages, /*fence=*/2));
  leases().CompleteFence(kFirstEngine, 1);
  EXPECT_EQ(GetPageCounts().quarantined, 2);
  leases().SetBinding(kFirstEngine, WorkerBinding::kAllRemoved);
  EXPECT_EQ(GetPageCounts().free, kLeaseCapacity);
}

TEST_F(LeaseTest, ClosedLeaseIsQuarantinedAndStillPublishes) {
  leases().SetBinding(kFirstEngine, WorkerBinding::kComplete);
  const std::vector<PageId> pages = AllocatePages(kFirstEngine, 3);
  ASSERT_OK(PublishPage(kFirstEngine, pages[0], "1", /*fence=*/1));
  leases().CloseLease(kFirstEngine);
  leases().CompleteFence(kFirstEngine, UINT64_MAX);
  EXPECT_EQ(GetPageCounts().quarantined, 3);
  ReloadCache();
  leases().RemoveLease(kFirstEngine);
  EXPECT_EQ(GetPageCounts().free, kLeaseCapacity - 1);
  EXPECT_TRUE(IsCached("1"));
}

TEST_F(LeaseTest, DropInvalidatesEarlierPagesAndTheirDescendants) {
  leases().SetBinding(kFirstEngine, WorkerBinding::kComplete);
  CachePage("acquired");
  AcquireKeys(kFirstEngine, {"acquired"});
  const std::vector<PageId> old_pages = AllocatePages(kFirstEngine, 2);
  ASSERT_OK(PublishPage(kFirstEngine, old_pages[0], "pending", /*fence=*/1));
  cache_.DropScope("a");
  ReloadCache();

  const std::vector<PageId> new_pages = AllocatePages(kFirstEngine, 3);
  leases().CompleteFence(kFirstEngine, 1);
  ASSERT_OK(PublishPage(kFirstEngine, old_pages[1], "allocated"));
  ASSERT_OK(PublishPage(kFirstEngine, new_pages[0], "child", 0, "acquired"));
  ASSERT_OK(PublishPage(kFirstEngine, new_pages[1], "grandchild", 0, "child"));
  ASSERT_OK(PublishPage(kFirstEngine, new_pages[2], "unrelated"));
  EXPECT_THAT(AcquireKeys(kSecondEngine,
                          {"acquired", "pending", "allocated", "child", "grandchild", "unrelated"}),
              ElementsAre(kNoPage, kNoPage, kNoPage, kNoPage, kNoPage, new_pages[2]));
}

TEST_F(LeaseTest, MinimumIsWithheldFromOtherClientsButStaysCached) {
  CachePage("1");
  ASSERT_OK(leases().ReservePages(kFirstEngine, 4));
  EXPECT_EQ(AllocatePages(kSecondEngine, kLeaseCapacity).size(), 6);
  EXPECT_THAT(AcquireKeys(kSecondEngine, {"1"}), ElementsAre(kNoPage));
  EXPECT_TRUE(IsCached("1"));
  EXPECT_EQ(AllocatePages(kFirstEngine, kLeaseCapacity).size(), 4);
  EXPECT_TRUE(HasError(leases().ReservePages(kFirstEngine, 11), kOutOfRange, "min_pages is 11"));
}

TEST_F(LeaseTest, EarliestMinimumIsSatisfiedFirst) {
  const std::vector<PageId> pages = AllocatePages(kSecondEngine, 6);
  ASSERT_OK(leases().ReservePages(kFirstEngine, 5));
  ASSERT_OK(leases().ReservePages(kSecondEngine, 7));
  ASSERT_OK(leases().ReservePages(kFirstEngine, 7));
  EXPECT_EQ(leases().CountAvailablePages(kSecondEngine), 0);
  ASSERT_OK(ReleasePages(kSecondEngine, pages));
  EXPECT_EQ(leases().CountAvailablePages(kSecondEngine), 3);
  EXPECT_EQ(leases().CountAvailablePages(kFirstEngine), 7);
}

TEST_F(LeaseTest, UnreachableMinimumWithholdsNothing) {
  CachePage("pinned");
  ASSERT_OK(cache_.PinPrefix(MakeKeyList({"pinned"}), absl::InfiniteFuture()));
  ASSERT_OK(leases().ReservePages(kFirstEngine, kLeaseCapacity));
  EXPECT_EQ(leases().CountAvailablePages(kSecondEngine), kLeaseCapacity - 1);
  ASSERT_OK(leases().ReservePages(kFirstEngine, kLeaseCapacity - 1));
  EXPECT_EQ(leases().CountAvailablePages(kSecondEngine), 0);
}

TEST_F(LeaseTest, EvictionFollowsHintsPinsAndPriorities) {
  for (const char* key : {"pinned", "prioritized", "plain"}) CachePage(key);
  CachePage("obsolete", ReleaseHint::kEvictFirst);
  EXPECT_EQ(cache_.PinPrefix(MakeKeyList({"absent", "pinned"}), absl::InfiniteFuture()).value(), 4);
  EXPECT_EQ(cache_.SetPriority(MakeKeyList({"prioritized"}), 1).value(), 4);
  AllocatePages(kSecondEngine, kLeaseCapacity - 4);
  for (const char* key : {"obsolete", "plain", "prioritized"}) {
    EXPECT_TRUE(IsCached(key)) << key;
    AllocatePages(kSecondEngine, 1);
    EXPECT_FALSE(IsCached(key)) << key;
  }
  EXPECT_TRUE(AllocatePages(kSecondEngine, 1).empty());
}

TEST_F(LeaseTest, LoadsOnlyTheKeysThatASourceHas) {
  const PageId page = CachePage("1");
  const Prompt keys = MakeKeyList({"1", "2", "3"});
  const Cache::TieredPrefix prefix = cache_.MatchPrefixWithSources(
      keys, keys.max_hit_tokens(),
      [&](const PageKey& key) { return key == keys.content().keys[2]; });
  ASSERT_EQ(prefix.pages.size(), 2);
  EXPECT_EQ(prefix.pages[0].page, page);
  EXPECT_EQ(prefix.pages[1].page, kNoPage);
  EXPECT_EQ(prefix.pages[1].key, keys.content().keys[2]);
}

// A page's contents are written when its publication's fence completes, as late as the API allows.
TEST_F(LeaseTest, RandomOperationsNeverExposeWrongContents) {
  struct Engine {
    ClientId client;
    std::vector<PageId> writable_pages;
    std::vector<PageId> shared_pages;
    std::vector<std::pair<PageId, std::string>> queued_writes;
    uint64_t fence = 1;
  };
  std::vector<Engine> engines = {{kFirstEngine}, {kSecondEngine}};
  for (const Engine& engine : engines) leases().SetBinding(engine.client, WorkerBinding::kComplete);
  std::map<PageId, std::string> contents;
  std::mt19937 random(15);  // NOLINT(bugprone-random-generator-seed)
  int hit_count = 0;
  for (int iteration = 0; iteration < 20000; ++iteration) {
    Engine& engine = engines[random() % 2];
    const std::string key = absl::StrCat(random() % 12);
    const uint32_t choice = random() % 100;
    if (choice < 20) {
      for (const PageId page : AllocatePages(engine.client, static_cast<int32_t>(random() % 3))) {
        contents[page] = "undefined";
        engine.writable_pages.push_back(page);
      }
    } else if (choice < 45 && !engine.writable_pages.empty()) {
      const PageId page = engine.shared_pages.emplace_back(engine.writable_pages.back());
      engine.writable_pages.pop_back();
      engine.queued_writes.emplace_back(page, key);
      ASSERT_OK(PublishPage(engine.client, page, key, engine.fence));
    } else if (choice < 65) {
      const PageId page = AcquireKeys(engine.client, {key})[0];
      if (page == kNoPage) continue;
      ASSERT_EQ(contents[page], key);
      engine.shared_pages.push_back(page);
      ++hit_count;
    } else if (choice < 80) {
      ASSERT_OK(ReleasePages(engine.client, std::exchange(engine.shared_pages, {}), engine.fence));
    } else if (choice < 97) {
      for (auto& [page, text] : std::exchange(engine.queued_writes, {})) contents[page] = text;
      leases().CompleteFence(engine.client, engine.fence++);
    } else if (choice < 98) {
      cache_.DropScope("a");
    } else if (choice < 99) {
      ASSERT_OK(leases().ReservePages(engine.client, static_cast<int32_t>(random() % 6)));
    } else {
      ASSERT_NO_FATAL_FAILURE(ReloadCache());
    }
  }
  EXPECT_GT(hit_count, 500);
  for (const Engine& engine : engines) {
    leases().CloseLease(engine.client);
    leases().RemoveLease(engine.client);
  }
  EXPECT_EQ(GetPageCounts().free + GetPageCounts().cached, kLeaseCapacity);
}

}  // namespace
}  // namespace kvkeep
