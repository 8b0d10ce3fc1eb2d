#include "server/events/page_feed.h"

#include <gmock/gmock.h>
#include <sys/eventfd.h>

#include "server/cache/base/page_array.h"

namespace kvkeep::events {
namespace {

using testing::ElementsAre;
using testing::IsEmpty;

class PageFeedTest : public testing::Test {
 protected:
  static constexpr ScopeTag kScope{1};

  // Reports the page whose key and both tokens equal `number`, and whose parent is `number - 1`.
  void ReportTokens(uint32_t number, PageId pending_page, ScopeTag scope = kScope) {
    const std::vector<uint32_t> tokens(2, number);
    feed_.OnLeasedPageTokens({.scope = scope,
                              .key = {{number}},
                              .parent_key = PageKey{{number - 1}},
                              .tokens = tokens,
                              .pending_page = pending_page});
  }

  PageChanges TakeChanges() {
    PageChanges changes;
    feed_.FlushChanges();
    queue_.TakeChanges(changes);
    return changes;
  }

  PageChangeQueue queue_{Fd(eventfd(0, EFD_NONBLOCK)), /*max_bytes=*/1 << 20};
  PageFeed feed_{StorageTier::kPool, {.scope = kScope, .page_tokens = 2}, queue_};
};

TEST_F(PageFeedTest, TokensOfPublishedPageAreQueuedWhenItIsIndexed) {
  ReportTokens(7, PageId{3});
  EXPECT_TRUE(TakeChanges().empty());
  feed_.OnPageIndexed({PageId{3}, {{7}}, kScope});
  const PageChanges changes = TakeChanges();
  EXPECT_THAT(changes.hashes, ElementsAre(7));
  EXPECT_THAT(changes.tokens, ElementsAre(7, 7));
  EXPECT_THAT(changes.runs, ElementsAre(testing::Field(&PageChanges::Run::parent, 6)));
}

TEST_F(PageFeedTest, TokensOfPageThatIsNeverIndexedAreDiscardedAtItsNextAllocation) {
  ReportTokens(7, PageId{3});
  feed_.OnPagesAllocated({PageId{3}});
  feed_.OnPageIndexed({PageId{3}, {{8}}, kScope});
  EXPECT_THAT(TakeChanges().tokens, IsEmpty());
}

TEST_F(PageFeedTest, TokensOfAcquiredPageAreQueuedImmediatelyIfItsScopeMatches) {
  ReportTokens(7, kNoPage);
  ReportTokens(8, kNoPage, ScopeTag{2});
  EXPECT_THAT(TakeChanges().tokens, ElementsAre(7, 7));
}

}  // namespace
}  // namespace kvkeep::events
