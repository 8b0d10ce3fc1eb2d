// The receiver's end of a Lend stream and of its lanes. A call fails once the sender has sent no
// message for --peer-timeout. Not thread-safe.
#pragma once

#include <memory>
#include <string>

#include "server/config/peer_options.h"
#include "server/peers/page_stream.h"
#include "server/peers/timed_stream.h"

namespace kvkeep {

// After any error, the connection is unusable. kDeadlineExceeded means that the sender stopped
// responding, and kFailedPrecondition that the transports or protocol versions differ.
class PeerConnection {
 public:
  static absl::StatusOr<std::unique_ptr<PeerConnection>> Open(const std::string& address,
                                                              const PeerOptions& options,
                                                              CancelCheck is_cancelled);
  PeerConnection(const PeerConnection&) = delete;
  ~PeerConnection() { control_->CloseStream(); }

  // Returns the sender's offer or rejection. After an offer, the caller must call ReceivePages.
  absl::StatusOr<v1::LendResponse> RequestOffer(const v1::LoanRequest& transfer_request,
                                                CancelCheck is_cancelled);
  // Completes the transfer by receiving the offered page at `offer_indices[i]` into `pages[i]`. See
  // PageStream::ReceivePages.
  absl::Status ReceivePages(absl::Span<const int32_t> offer_indices, const PoolPages& pool,
                            absl::Span<const PageId> pages, size_t& received_count,
                            CancelCheck is_cancelled);

 private:
  PeerConnection(PageStream pages, absl::Duration timeout);

  // Sends `request`, and returns the first response that is not a heartbeat.
  absl::StatusOr<v1::LendResponse> ExchangeMessages(const v1::LendRequest& request,
                                                    CancelCheck is_cancelled);
  void CloseWhenIdle();

  const absl::Duration timeout_;
  const std::shared_ptr<TimedStream> control_ = std::make_shared<TimedStream>();
  PageStream page_stream_;
};

}  // namespace kvkeep
