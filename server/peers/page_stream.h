// Transfers pages between two daemons, striped over several lanes with one thread each, because a
// single core cannot saturate a fast network with TCP. Not thread-safe.
#pragma once

#include <functional>
#include <memory>
#include <vector>

#include "kvkeep/v1/peer.pb.h"
#include "server/config/peer_options.h"
#include "server/peers/page_lane.h"

namespace kvkeep {

// No page is accessed after a transfer has returned. After an error, the stream is unusable.
class PageStream {
 public:
  using GrpcLinkFactory = std::function<std::unique_ptr<DataLink>()>;

  // Calls `create_grpc_link` once for each lane, unless the transport is UCX.
  static absl::StatusOr<PageStream> Create(const PeerOptions& options,
                                           const GrpcLinkFactory& create_grpc_link);

  // Appends the address of each lane to `hello`.
  void AddLaneAddresses(v1::PeerHello& hello) const;
  // Connects to the lanes of `remote_hello`, and closes any lanes that the remote end does not
  // have. Both ends must call it.
  absl::Status ConnectLanes(const v1::PeerHello& remote_hello, CancelCheck is_cancelled);

  // SendPages and ReceivePages have the contracts of the PageLane methods of the same names.
  // `is_cancelled` is called from the lanes' threads, but never concurrently.
  absl::Status SendPages(const PoolPages& pool, absl::Span<const OutgoingPage> pages,
                         CancelCheck is_cancelled);
  absl::Status ReceivePages(const PoolPages& pool, absl::Span<const PageId> pages,
                            size_t& received_count, CancelCheck is_cancelled);

 private:
  PageStream() = default;

  // Distributes `pages` round-robin in batches, and calls `transfer_stripe(lane, stripe,
  // is_cancelled)` concurrently for each lane with a non-empty stripe.
  template <typename Page, typename TransferFunction>
  absl::Status StripePages(const PoolPages& pool, absl::Span<const Page> pages,
                           CancelCheck is_cancelled, TransferFunction transfer_stripe);

  std::vector<std::unique_ptr<PageLane>> lanes_;
};

}  // namespace kvkeep
