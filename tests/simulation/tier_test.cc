// Tests a tier whose storage backend is slower than the rate at which its pool indexes pages.
#include "server/tiers/tier.h"

#include "absl/synchronization/notification.h"
#include "absl/time/clock.h"
#include "server/cache/eviction/reuse_model.h"
#include "tests/support/status_testing.h"

namespace kvkeep {
namespace {

// Each write blocks until `unblocked` has been notified, and then takes `write_time`.
class SlowBackend final : public StorageBackend {
 public:
  SlowBackend(int32_t slot_count, absl::Duration write_time, absl::Notification& unblocked)
      : slot_table_(slot_count), write_time_(write_time), unblocked_(unblocked) {}

  absl::Span<SlotEntry> slot_table() override { return absl::MakeSpan(slot_table_); }
  int32_t batch_page_count() const override { return 1; }
  absl::Status WriteSlots(absl::Span<SlotCopy> copies,
                          const std::atomic<int>& /*waiter_count*/) override {
    unblocked_.WaitForNotification();
    absl::SleepFor(write_time_);
    return ReadSlots(copies, IsNeverCancelled);
  }
  absl::Status ReadSlots(absl::Span<SlotCopy> copies, CancelCheck /*is_cancelled*/) override {
    for (SlotCopy& copy : copies) copy.is_copied = true;
    return absl::OkStatus();
  }
  absl::Status DiscardSlots(absl::Span<const int32_t> /*slots*/) override {
    return absl::OkStatus();
  }
  void FillStatus(v1::TierStatus& /*status*/) const override {}

 private:
  std::vector<SlotEntry> slot_table_;
  const absl::Duration write_time_;
  absl::Notification& unblocked_;
};

class SlowTierTest : public testing::Test {
 protected:
  static KeyedPage MakePage(int32_t page, uint64_t content) {
    return {PageId{page}, {{content * 0x9e3779b97f4a7c15}}};
  }

  void StartTier(int32_t pool_page_count, int32_t slot_count, absl::Duration write_time = {}) {
    tier_.emplace(std::make_unique<SlowBackend>(slot_count, write_time, unblocked_), "",
                  pool_page_count, EvictionKind::kLru);
    ASSERT_OK(tier_->StartWriter());
  }

  // Simulates that `page` of the pool is evicted and indexed again with `content`.
  void IndexPage(int32_t page, uint64_t content, std::optional<int32_t> label = {}) {
    PageObserver& observer = tier_->pool_observer();
    observer.OnPageUnindexed(MakePage(page, content));
    label ? observer.OnPageEvictable(MakePage(page, content), *label)
          : observer.OnPageIndexed(MakePage(page, content));
    observer.FlushChanges();
  }

  void StartTierWithBacklog() {
    StartTier(kBacklogPages, kBacklogPages, absl::Milliseconds(2));
    for (int32_t page = 1; page <= kBacklogPages; ++page) IndexPage(page, page);
    unblocked_.Notify();
  }

  bool HasContent(uint64_t content) { return tier_->ContainsKey(MakePage(0, content).key); }

  static constexpr int32_t kBacklogPages = 100'000;

  absl::Notification unblocked_;
  std::optional<Tier> tier_;
};

TEST_F(SlowTierTest, DropDoesNotWaitForBacklogOrSync) {
  StartTierWithBacklog();
  // The writer continues the sync after the cancellation.
  EXPECT_TRUE(absl::IsCancelled(tier_->SyncPages([] { return true; })));
  for (int drop = 0; drop < 20; ++drop) {
    tier_->DropPages(ScopeTag{1}, /*epoch=*/0);
    ASSERT_OK(tier_->WaitForDrops(IsNeverCancelled));
    ASSERT_GT(tier_->GetStatus().backlog(), kBacklogPages / 2) << "after drop " << drop;
  }
}

TEST_F(SlowTierTest, StoppedTierWritesNothing) {
  StartTierWithBacklog();
  tier_->StopWriter();
  const int64_t saved = tier_->GetStatus().saved();
  EXPECT_FALSE(tier_->SyncPages(IsNeverCancelled).ok());
  EXPECT_EQ(tier_->GetStatus().saved(), saved);
}

TEST_F(SlowTierTest, SyncWritesPagesThatOverflowedTheQueue) {
  constexpr uint64_t kWriteRequestCount = 200'000;
  StartTier(/*pool_page_count=*/4, /*slot_count=*/8);
  for (uint64_t content = 1; content <= kWriteRequestCount; ++content)
    IndexPage(content % 4 + 1, content);
  EXPECT_LT(tier_->GetStatus().backlog(), kWriteRequestCount / 2);
  unblocked_.Notify();
  ASSERT_OK(tier_->SyncPages(IsNeverCancelled));
  for (uint64_t age = 0; age < 4; ++age) EXPECT_TRUE(HasContent(kWriteRequestCount - age)) << age;
}

TEST_F(SlowTierTest, SyncOverwritesOnlyPagesThatThePoolHasEvicted) {
  StartTier(/*pool_page_count=*/8, /*slot_count=*/3);
  unblocked_.Notify();
  for (int32_t page = 1; page <= 5; ++page) IndexPage(page, page);
  ASSERT_OK(tier_->SyncPages(IsNeverCancelled));
  ASSERT_OK(tier_->SyncPages(IsNeverCancelled));
  EXPECT_EQ(tier_->GetStatus().saved(), 5)
      << "expected no rewrite while the pool has every slot's page";

  tier_->pool_observer().OnPageUnindexed(MakePage(5, 5));
  ASSERT_OK(tier_->SyncPages(IsNeverCancelled));
  EXPECT_EQ(tier_->GetStatus().saved(), 6);
  for (const uint64_t content : {1, 3, 4}) EXPECT_TRUE(HasContent(content)) << content;
}

TEST_F(SlowTierTest, ObsoletePageEvictsOnlyAnotherObsoletePage) {
  constexpr int32_t kObsolete = ReuseModel::kLabelCount;
  StartTier(/*pool_page_count=*/1, /*slot_count=*/2);
  unblocked_.Notify();
  uint64_t content = 0;
  for (const int32_t label : {0, kObsolete, kObsolete, 0, kObsolete}) {
    IndexPage(1, ++content, label);
    ASSERT_OK(tier_->SyncPages(IsNeverCancelled));
    EXPECT_TRUE(HasContent(1));
    EXPECT_EQ(HasContent(content), content != 5) << content;
  }
}

}  // namespace
}  // namespace kvkeep
