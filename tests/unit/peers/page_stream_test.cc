#include "server/peers/page_stream.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <future>
#include <list>
#include <ranges>
#include <string>
#include <string_view>

#include "server/peers/grpc_link.h"
#include "tests/support/status_testing.h"
#include "tests/unit/peers/in_memory_call.h"

namespace kvkeep {
namespace {

constexpr int32_t kPageTokens = 16;
constexpr int32_t kPageCount = 40;
// Pages of 256 KiB are transferred without staging, in batches of 8. Pages of 128 KiB are staged.
constexpr int kZeroCopyLayerCount = 4;
constexpr int kStagedLayerCount = 2;

// A page-major pool in host memory, in which every byte of page i is `first_byte` + i.
class HostPool {
 public:
  HostPool(int layer_count, char first_byte) {
    PoolGeometry& geometry = pages_.geometry;
    geometry.dtype = DType::kFloat16;
    geometry.page_count = kPageCount + 1;
    geometry.page_tokens = kPageTokens;
    geometry.page_layers = layer_count;
    geometry.kv_heads = 8;
    geometry.head_dim = 128;
    for (int page = 0; page <= kPageCount; ++page) {
      memory_.append(geometry.page_bytes(), static_cast<char>(first_byte + page));
    }
    pages_.shards.push_back({&GetCpuDevice(), memory_.data()});
  }

  const PoolPages& pages() const { return pages_; }
  std::string_view GetPageBytes(int page) const {
    return std::string_view(memory_).substr(page * pages_.page_bytes(), pages_.page_bytes());
  }

 private:
  std::string memory_;
  PoolPages pages_;
};

class PageStreamTest : public testing::TestWithParam<int> {
 protected:
  void ConnectStreams(int lane_count) {
    const PeerOptions options = {.timeout_seconds = 60, .lane_count = lane_count};
    const auto create_link = [](const std::shared_ptr<TimedStream>& stream) {
      return std::make_unique<GrpcLink>(stream, /*lane_id=*/0, absl::Minutes(1));
    };
    sender_ =
        PageStream::Create(options, [&] { return create_link(calls_.emplace_back().server()); });
    auto next_call = calls_.begin();
    receiver_ = PageStream::Create(options, [&] { return create_link(next_call++->client()); });
    v1::PeerHello hello;
    sender_->AddLaneAddresses(hello);
    ASSERT_OK(sender_->ConnectLanes(hello, IsNeverCancelled));
    ASSERT_OK(receiver_->ConnectLanes(hello, IsNeverCancelled));
  }

  // Transfers source page i to destination page kPageCount + 1 - i, and returns the receiver's
  // status. The last page has `last_row_count` rows.
  absl::Status TransferPagesInReverse(int32_t last_row_count = kPageTokens) {
    std::vector<OutgoingPage> source_pages;
    std::vector<PageId> destination_pages;
    for (int32_t page = 1; page <= kPageCount; ++page) {
      source_pages.push_back({PageId{page}, page == kPageCount ? last_row_count : kPageTokens});
      destination_pages.push_back(PageId{kPageCount + 1 - page});
    }
    std::atomic<bool> has_receiver_failed = false;
    std::future<absl::Status> send_status = std::async(std::launch::async, [&] {
      return sender_->SendPages(source_.pages(), source_pages,
                                [&] { return has_receiver_failed.load(); });
    });
    absl::Status status = receiver_->ReceivePages(destination_.pages(), destination_pages,
                                                  received_count_, IsNeverCancelled);
    has_receiver_failed = !status.ok();
    EXPECT_EQ(send_status.get().ok(), status.ok());
    return status;
  }

  // Checks the first `page_count` pages of TransferPagesInReverse.
  void ExpectPagesReceived(size_t page_count) const {
    for (int page = 1; page <= static_cast<int>(page_count); ++page) {
      EXPECT_TRUE(destination_.GetPageBytes(kPageCount + 1 - page) == source_.GetPageBytes(page))
          << "source page " << page;
    }
  }

  HostPool source_{GetParam(), /*first_byte=*/1};
  HostPool destination_{GetParam(), /*first_byte=*/64};
  std::list<InMemoryCall> calls_;
  absl::StatusOr<PageStream> sender_;
  absl::StatusOr<PageStream> receiver_;
  size_t received_count_ = 0;
};

TEST_P(PageStreamTest, StripesPagesOverLanes) {
  ConnectStreams(/*lane_count=*/3);
  ASSERT_OK(TransferPagesInReverse());
  EXPECT_EQ(received_count_, kPageCount);
  ExpectPagesReceived(kPageCount);
}

TEST_P(PageStreamTest, ZeroesUnusedRowsOfPartialPage) {
  ConnectStreams(/*lane_count=*/1);
  ASSERT_OK(TransferPagesInReverse(/*last_row_count=*/kPageTokens / 4));
  ExpectPagesReceived(kPageCount - 1);
  const std::string_view partial_page = destination_.GetPageBytes(1);
  EXPECT_EQ(std::ranges::count(partial_page, '\0'), partial_page.size() / 4 * 3);
  EXPECT_EQ(std::ranges::count(partial_page, source_.GetPageBytes(kPageCount)[0]),
            partial_page.size() / 4);
}

TEST_P(PageStreamTest, CorruptBatchIsNotCountedAndClosesStream) {
  ConnectStreams(/*lane_count=*/1);
  // A batch is 8 page messages (zero-copy) or 4 fragments (staged), and then its checksums.
  calls_.front().CorruptServerMessage(GetParam() == kZeroCopyLayerCount ? 9 : 5);
  EXPECT_TRUE(absl::IsDataLoss(TransferPagesInReverse()));
  EXPECT_EQ(received_count_, PageLane::ComputeBatchPageCount(source_.pages()));
  ExpectPagesReceived(received_count_);
  EXPECT_TRUE(absl::IsUnavailable(TransferPagesInReverse()));
}

TEST_P(PageStreamTest, CancellationInterruptsSendToStalledReceiver) {
  ConnectStreams(/*lane_count=*/2);
  const std::vector<OutgoingPage> pages(kPageCount, {PageId{1}, kPageTokens});
  int poll_count = 0;
  EXPECT_TRUE(absl::IsCancelled(
      sender_->SendPages(source_.pages(), pages, [&] { return ++poll_count > 20; })));
}

TEST_P(PageStreamTest, CancellationInterruptsReceiveFromStalledSender) {
  ConnectStreams(/*lane_count=*/2);
  const std::vector<PageId> pages(kPageCount, PageId{1});
  EXPECT_TRUE(absl::IsCancelled(
      receiver_->ReceivePages(destination_.pages(), pages, received_count_, [] { return true; })));
  EXPECT_EQ(received_count_, 0);
}

INSTANTIATE_TEST_SUITE_P(LayerCounts, PageStreamTest,
                         testing::Values(kZeroCopyLayerCount, kStagedLayerCount));

}  // namespace
}  // namespace kvkeep
