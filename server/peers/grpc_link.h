// A DataLink over an OpenLane gRPC stream, with the same authentication and TLS as other RPCs.
#pragma once

#include <cstdint>
#include <deque>
#include <functional>
#include <memory>
#include <optional>

#include "server/peers/data_link.h"
#include "server/peers/timed_stream.h"

namespace kvkeep {

class GrpcLink final : public DataLink {
 public:
  // At the receiver, `start_call` starts the RPC that performs the operations of `stream`. At the
  // sender, `start_call` is empty, and the handler of the OpenLane call with `lane_id` performs
  // those operations.
  GrpcLink(std::shared_ptr<TimedStream> stream, uint64_t lane_id, absl::Duration timeout,
           std::function<absl::Status()> start_call = {});
  GrpcLink(const GrpcLink&) = delete;
  ~GrpcLink() override { stream_->CloseStream(); }

  Address GetAddress() const override;
  // Returns without waiting for the connection, so a short transfer waits only for its first lane.
  absl::Status ConnectToPeer(const Address& remote_address, CancelCheck is_cancelled) override;
  absl::StatusOr<int64_t> StartSend(absl::Span<const char> bytes) override;
  absl::StatusOr<int64_t> StartReceive(absl::Span<char> bytes) override;
  absl::Status WaitForMessage(int64_t message_id, CancelCheck is_cancelled) override;

 private:
  int64_t GetLastMessageId() const { return completed_count_ + std::ssize(destinations_); }

  const std::shared_ptr<TimedStream> stream_;
  const uint64_t lane_id_;
  const absl::Duration timeout_;
  const std::function<absl::Status()> start_call_;
  // One entry for each outstanding operation, oldest first: a read's buffer, or std::nullopt for a
  // write.
  std::deque<std::optional<absl::Span<char>>> destinations_;
  int64_t completed_count_ = 0;
};

}  // namespace kvkeep
