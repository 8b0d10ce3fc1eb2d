#include "server/peers/page_stream.h"

#include <algorithm>

#include "kernels/base/status_macros.h"
#include "kernels/base/thread.h"
#include "server/peers/ucx_link.h"

namespace kvkeep {

absl::StatusOr<PageStream> PageStream::Create(const PeerOptions& options,
                                              const GrpcLinkFactory& create_grpc_link) {
  PageStream stream;
  while (std::ssize(stream.lanes_) < options.lane_count) {
    KVKEEP_ASSIGN_OR_RETURN(
        std::unique_ptr<DataLink> link,
        options.transport == PeerTransport::kUcx
            ? CreateUcxLink(options.interface, absl::Seconds(options.timeout_seconds))
            : create_grpc_link());
    stream.lanes_.push_back(std::make_unique<PageLane>(std::move(link)));
  }
  return stream;
}

void PageStream::AddLaneAddresses(v1::PeerHello& hello) const {
  for (const auto& lane : lanes_) *hello.add_lanes() = lane->link().GetAddress();
}

absl::Status PageStream::ConnectLanes(const v1::PeerHello& remote_hello, CancelCheck is_cancelled) {
  if (remote_hello.lanes().empty()) {
    return absl::InvalidArgumentError("PeerHello.lanes is empty; expected at least 1 lane");
  }
  lanes_.resize(std::min<size_t>(lanes_.size(), remote_hello.lanes_size()));
  for (int i = 0; i < std::ssize(lanes_); ++i) {
    KVKEEP_RETURN_IF_ERROR(lanes_[i]->link().ConnectToPeer(remote_hello.lanes(i), is_cancelled));
  }
  return absl::OkStatus();
}

template <typename Page, typename TransferFunction>
absl::Status PageStream::StripePages(const PoolPages& pool, absl::Span<const Page> pages,
                                     CancelCheck is_cancelled, TransferFunction transfer_stripe) {
  if (lanes_.empty()) {
    return absl::UnavailableError("the lanes were closed after an earlier transfer error");
  }
  const size_t batch_page_count = PageLane::ComputeBatchPageCount(pool);
  std::vector<std::vector<Page>> stripes(lanes_.size());
  for (size_t i = 0; i < pages.size(); ++i) {
    stripes[i / batch_page_count % stripes.size()].push_back(pages[i]);
  }
  absl::Mutex cancel_check_mutex;
  const auto is_lane_cancelled = [&] {
    const absl::MutexLock lock(&cancel_check_mutex);
    return is_cancelled();
  };
  absl::Status status;
  std::vector<absl::Status> results(lanes_.size());
  std::vector<std::thread> threads;
  for (size_t lane = 1; status.ok() && lane < stripes.size() && !stripes[lane].empty(); ++lane) {
    absl::StatusOr<std::thread> thread = StartThread(
        [&, lane] { results[lane] = transfer_stripe(lane, stripes[lane], is_lane_cancelled); });
    status = thread.status();
    if (thread.ok()) threads.push_back(*std::move(thread));
  }
  if (status.ok()) status = transfer_stripe(0, stripes[0], is_lane_cancelled);
  for (std::thread& thread : threads) thread.join();
  for (const absl::Status& result : results) status.Update(result);
  if (!status.ok()) lanes_.clear();
  return status;
}

absl::Status PageStream::SendPages(const PoolPages& pool, absl::Span<const OutgoingPage> pages,
                                   CancelCheck is_cancelled) {
  return StripePages(
      pool, pages, is_cancelled,
      [&](size_t lane, const std::vector<OutgoingPage>& stripe, CancelCheck is_lane_cancelled) {
        return lanes_[lane]->SendPages(pool, stripe, is_lane_cancelled);
      });
}

absl::Status PageStream::ReceivePages(const PoolPages& pool, absl::Span<const PageId> pages,
                                      size_t& received_count, CancelCheck is_cancelled) {
  std::vector<size_t> lane_received_counts(lanes_.size());
  absl::Status status = StripePages(
      pool, pages, is_cancelled,
      [&](size_t lane, const std::vector<PageId>& stripe, CancelCheck is_lane_cancelled) {
        return lanes_[lane]->ReceivePages(pool, stripe, lane_received_counts[lane],
                                          is_lane_cancelled);
      });
  const size_t batch_page_count = PageLane::ComputeBatchPageCount(pool);
  for (received_count = 0; received_count < pages.size() && !lane_received_counts.empty();
       ++received_count) {
    const size_t lane = received_count / batch_page_count % lane_received_counts.size();
    if (lane_received_counts[lane]-- == 0) break;
  }
  return status;
}

}  // namespace kvkeep
