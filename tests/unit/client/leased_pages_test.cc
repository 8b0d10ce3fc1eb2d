#include "client/cpp/leased_pages.h"

#include <algorithm>
#include <random>
#include <set>
#include <string>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "client/cpp/lease_lookups.h"
#include "tests/support/status_testing.h"

namespace kvkeep::client {
namespace {

using testing::ElementsAre;
using testing::IsEmpty;
using testing::UnorderedElementsAreArray;

constexpr auto kPrecondition = absl::StatusCode::kFailedPrecondition;

v1::LeaseResult MakeLeaseResult(const std::vector<int32_t>& pages, int32_t available_pages = 100) {
  v1::LeaseResult result;
  result.mutable_pages()->Add(pages.begin(), pages.end());
  result.set_available_pages(available_pages);
  return result;
}

v1::PublishPagesOrder MakePublication(const std::vector<int32_t>& pages, uint64_t fence = 0) {
  v1::PublishPagesOrder publication;
  publication.set_scope("scope");
  publication.set_fence(fence);
  for (const int32_t page : pages) {
    v1::PublishedPage& entry = *publication.add_pages();
    entry.set_key(absl::StrCat("key", page));
    entry.set_page(page);
  }
  return publication;
}

// Takes the queued orders, and formats each like "release 1,2 at 7".
std::vector<std::string> TakeOrderTexts(LeasedPages& pages) {
  std::vector<std::string> texts;
  for (const v1::Order& order : pages.TakeOrders()) {
    if (order.has_reserve_pages()) {
      texts.push_back(absl::StrCat("reserve ", order.reserve_pages().min_pages()));
    } else if (order.has_release_pages()) {
      texts.push_back(absl::StrCat("release ", absl::StrJoin(order.release_pages().pages(), ","),
                                   " at ", order.release_pages().fence()));
    } else {
      std::vector<int32_t> published;
      for (const auto& entry : order.publish_pages().pages()) published.push_back(entry.page());
      texts.push_back(absl::StrCat("publish ", absl::StrJoin(published, ","), " at ",
                                   order.publish_pages().fence()));
    }
  }
  return texts;
}

class LeasedPagesTest : public testing::Test {
 protected:
  LeasedPagesTest() { pages_.AddAllocatedPages(MakeLeaseResult({1, 2, 3, 4})); }

  absl::Status ReleaseAtLatestFence(const std::vector<int32_t>& pages) {
    return pages_.ReleasePages(pages, {pages_.fence()});
  }
  void ReturnSurplusAfter(absl::Duration delay) { pages_.ReturnSurplus(now_ += delay); }

  LeasedPages pages_{/*max_spare_pages=*/4};
  absl::Time now_ = absl::UnixEpoch();
};

TEST_F(LeasedPagesTest, UnpublishedPageBecomesSpareAndPublishedPageIsQueued) {
  EXPECT_THAT(pages_.TakePages(2).value(), ElementsAre(1, 2));
  ASSERT_OK(pages_.PublishPages(MakePublication({1}, pages_.AdvanceFence())));
  pages_.AdvanceFence();
  ASSERT_OK(ReleaseAtLatestFence({2, 1}));
  EXPECT_EQ(pages_.spare_page_count(), 3);
  EXPECT_EQ(pages_.held_page_count(), 0);
  EXPECT_THAT(TakeOrderTexts(pages_), ElementsAre("publish 1 at 1", "release 1 at 2"));
}

TEST_F(LeasedPagesTest, MisuseIsRejectedAndChangesNothing) {
  ASSERT_OK(pages_.TakePages(2));
  ASSERT_OK(pages_.PublishPages(MakePublication({1})));
  EXPECT_TRUE(HasError(pages_.PublishPages(MakePublication({2, 1})), kPrecondition, "already"));
  EXPECT_TRUE(HasError(pages_.PublishPages(MakePublication({2, 3})), kPrecondition, "not hold"));
  EXPECT_TRUE(HasError(pages_.PublishPages(MakePublication({2, 2})), kInvalid, "two keys"));
  EXPECT_TRUE(HasError(pages_.PublishPages(MakePublication({2}, 1)), kInvalid, "at most 0"));
  EXPECT_TRUE(HasError(ReleaseAtLatestFence({2, 3}), kPrecondition, "page 3"));
  EXPECT_TRUE(HasError(ReleaseAtLatestFence({1, 1}), kPrecondition, "reference count is 1"));
  EXPECT_TRUE(HasError(pages_.TakePages(3), absl::StatusCode::kResourceExhausted, "has 2 spare"));
  EXPECT_EQ(pages_.held_page_count(), 2);
  ASSERT_OK(pages_.PublishPages(MakePublication({2})));
  EXPECT_THAT(TakeOrderTexts(pages_), ElementsAre("publish 1 at 0", "publish 2 at 0"));
}

TEST_F(LeasedPagesTest, SurplusIsReturnedWithTheFenceOfItsLastUse) {
  pages_.AddAllocatedPages(MakeLeaseResult({5, 6, 7, 8, 9}));
  ASSERT_OK_AND_ASSIGN(const std::vector<int32_t> taken, pages_.TakePages(9));
  pages_.AdvanceFence();
  ASSERT_OK(pages_.ReleasePages(taken, {.fence = 0}));
  pages_.AdvanceFence();
  ReturnSurplusAfter(absl::ZeroDuration());
  EXPECT_THAT(TakeOrderTexts(pages_), ElementsAre("release 5,6,7,8,9 at 1"));
}

TEST_F(LeasedPagesTest, SmallSurplusIsReturnedOnlyWhenIdle) {
  pages_.AddAllocatedPages(MakeLeaseResult({5, 6}));
  ASSERT_OK(pages_.TakePages(1));
  ReturnSurplusAfter(absl::ZeroDuration());
  ReturnSurplusAfter(LeasedPages::kSurplusPeriod);
  EXPECT_EQ(pages_.spare_page_count(), 5);
  ReturnSurplusAfter(LeasedPages::kIdleTime);
  EXPECT_EQ(pages_.spare_page_count(), 4);

  pages_.AddAllocatedPages(MakeLeaseResult({}, /*available_pages=*/0));
  ReturnSurplusAfter(LeasedPages::kSurplusPeriod);
  EXPECT_EQ(pages_.spare_page_count(), 0);
}

TEST_F(LeasedPagesTest, GuaranteedPagesAreNotReturned) {
  pages_.AddAllocatedPages(MakeLeaseResult({}, /*available_pages=*/0));
  pages_.GuaranteeSparePages(3);
  ReturnSurplusAfter(absl::Hours(1));
  pages_.SetPageLimit(0);
  ASSERT_OK(pages_.TakePages(2));
  EXPECT_EQ(pages_.spare_page_count(), 1);
  pages_.GuaranteeSparePages(0);
  EXPECT_EQ(pages_.spare_page_count(), 0);
}

TEST_F(LeasedPagesTest, RefillTakesAtMostHalfOfTheRemainingPages) {
  ASSERT_OK(pages_.TakePages(2));
  EXPECT_FALSE(pages_.IsBelowLowWatermark());
  ASSERT_OK(pages_.TakePages(2));
  EXPECT_TRUE(pages_.IsBelowLowWatermark());
  EXPECT_EQ(pages_.CountRefillPages(), 4);
  pages_.AddAllocatedPages(MakeLeaseResult({}, /*available_pages=*/5));
  EXPECT_EQ(pages_.CountRefillPages(), 2);
}

TEST_F(LeasedPagesTest, OnlyReleasedPagesWithUnsentPublicationsAreReclaimed) {
  ASSERT_OK(pages_.TakePages(4));
  ASSERT_OK(pages_.PublishPages(MakePublication({1})));
  pages_.TakeOrders();
  ASSERT_OK(pages_.PublishPages(MakePublication({2, 3})));
  ASSERT_OK(pages_.PublishPages(MakePublication({4})));
  ASSERT_OK(ReleaseAtLatestFence({4, 3, 1}));
  pages_.ReclaimUnsentPages();
  EXPECT_THAT(pages_.TakePages(pages_.spare_page_count()).value(), ElementsAre(4, 3));
  EXPECT_THAT(TakeOrderTexts(pages_), ElementsAre("publish 2 at 0", "release 1 at 0"));
}

TEST_F(LeasedPagesTest, PagesFromBeforeADropAreNotReused) {
  ASSERT_OK(pages_.TakePages(1));
  pages_.SetDropCount(1);
  pages_.AddAllocatedPages(MakeLeaseResult({5}));
  ASSERT_OK(ReleaseAtLatestFence({1}));
  EXPECT_THAT(TakeOrderTexts(pages_), ElementsAre("release 4,3,2 at 0", "release 1 at 0"));
  EXPECT_THAT(pages_.ListReferences(), ElementsAre(5));
}

TEST_F(LeasedPagesTest, OnlyTheLatestChangedMinimumIsSent) {
  pages_.SetMinimum(3);
  pages_.SetMinimum(5);
  EXPECT_THAT(TakeOrderTexts(pages_), ElementsAre("reserve 5"));
  pages_.SetMinimum(5);
  EXPECT_THAT(TakeOrderTexts(pages_), IsEmpty());
}

TEST_F(LeasedPagesTest, AbandonedAcquisitionIsReleasedWithoutAFence) {
  pages_.AdvanceFence();
  LeaseLookups lookups(/*page_tokens=*/1, absl::Seconds(1));
  auto acquisition = lookups.AddAcquisition({});
  std::vector<v1::Order> orders;
  lookups.AppendOrders(now_, orders);
  acquisition = nullptr;
  v1::Result result;
  *result.mutable_lease() = MakeLeaseResult({7, 0, 8});
  lookups.ApplyResults({absl::StatusOr<v1::Result>(result)}, now_, pages_);
  EXPECT_EQ(pages_.held_page_count(), 0);
  EXPECT_THAT(TakeOrderTexts(pages_), ElementsAre("release 8,7 at 0"));
}

// Compares the references with those that a daemon would count, and checks that no published page
// is taken again before the daemon has freed it.
TEST(LeasedPagesRandomTest, ReferencesMatchTheDaemon) {
  for (int seed = 0; seed < 50; ++seed) {
    SCOPED_TRACE(absl::StrCat("seed ", seed));
    std::mt19937 random(seed);
    LeasedPages pages(/*max_spare_pages=*/4);
    std::multiset<int32_t> daemon_references;
    std::set<int32_t> indexed_pages;
    std::vector<int32_t> engine_pages;
    int32_t last_page = 0;
    absl::Time now = absl::UnixEpoch();
    const auto send_orders = [&] {
      for (const v1::Order& order : pages.TakeOrders()) {
        for (const auto& entry : order.publish_pages().pages()) {
          ASSERT_TRUE(daemon_references.contains(entry.page()));
          ASSERT_TRUE(indexed_pages.insert(entry.page()).second);
        }
        for (const int32_t page : order.release_pages().pages()) {
          ASSERT_TRUE(daemon_references.extract(page));
        }
      }
    };
    for (int step = 0; step < 300; ++step) {
      const uint32_t operation = random() % 8;
      if (operation == 0) {
        daemon_references.insert(++last_page);
        pages.AddAllocatedPages(MakeLeaseResult({last_page}, random() % 4));
      } else if (operation == 1 && pages.spare_page_count() > 0) {
        engine_pages.push_back(pages.TakePages(1)->front());
        ASSERT_FALSE(indexed_pages.contains(engine_pages.back()));
      } else if (operation == 2 && !indexed_pages.empty()) {
        engine_pages.push_back(*indexed_pages.rbegin());
        daemon_references.insert(engine_pages.back());
        pages.AddAcquiredPages({engine_pages.back()});
      } else if (operation == 3 && !engine_pages.empty()) {
        pages.PublishPages(MakePublication({engine_pages.back()})).IgnoreError();
      } else if (operation == 4 && !engine_pages.empty()) {
        std::ranges::shuffle(engine_pages, random);
        ASSERT_OK(pages.ReleasePages({engine_pages.back()}, {pages.AdvanceFence()}));
        engine_pages.pop_back();
      } else if (operation == 5) {
        pages.ReclaimUnsentPages();
      } else if (operation == 6) {
        pages.ReturnSurplus(now += absl::Milliseconds(random() % 200));
      } else if (random() % 8 == 0) {
        send_orders();
      }
      ASSERT_THAT(pages.ListReferences(), UnorderedElementsAreArray(daemon_references));
    }
    pages.ReleaseAllPages();
    send_orders();
    EXPECT_THAT(daemon_references, IsEmpty());
  }
}

}  // namespace
}  // namespace kvkeep::client
