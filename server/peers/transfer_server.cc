#include "server/peers/transfer_server.h"

#include "absl/cleanup/cleanup.h"
#include "proto/cpp/conversions.h"
#include "server/peers/grpc_link.h"
#include "server/peers/prefix_transfer.h"
#include "server/peers/sequence_transfer.h"
#include "server/peers/transfer_protocol.h"

namespace kvkeep {
namespace {

constexpr absl::Duration kStepTimeout = absl::Seconds(30);
// The multiple of `timeout_` for which the sender waits for a LoanChoice. The receiver loads from
// its own tiers before it selects pages.
constexpr int kSelectionTimeoutFactor = 5;
// The sender detects a cancellation by the receiver when a heartbeat fails.
constexpr absl::Duration kMaxHeartbeatPeriod = absl::Milliseconds(250);

// Serves one Lend stream: the handshake, then one transfer at a time.
class TransferSession {
 public:
  TransferSession(PeerNetwork& network, const TransferCall& call, TimedStream& control)
      : network_(network), call_(call), control_(control) {}

  absl::Status ServeSession() {
    KVKEEP_RETURN_IF_ERROR(ReadRequest(timeout_));
    if (!request_.has_hello()) {
      return absl::InvalidArgumentError("the first LendRequest of a stream must set hello");
    }
    const v1::PeerHello hello = request_.hello();
    *response_.mutable_hello() = CreateHello(network_.options());
    KVKEEP_RETURN_IF_ERROR(CheckHellosMatch(response_.hello(), hello));
    heartbeat_period_ = std::clamp(std::min(timeout_, absl::Seconds(hello.timeout_seconds())) / 4,
                                   absl::Milliseconds(10), kMaxHeartbeatPeriod);
    StartHeartbeats();
    const auto create_grpc_link = [this] { return CreateGrpcLink(); };
    KVKEEP_ASSIGN_OR_RETURN(PageStream pages,
                            PageStream::Create(network_.options(), create_grpc_link));
    pages.AddLaneAddresses(*response_.mutable_hello());
    KVKEEP_RETURN_IF_ERROR(WriteResponse());
    KVKEEP_RETURN_IF_ERROR(pages.ConnectLanes(hello, IsNeverCancelled));
    while (ReadRequest(kIdleConnectionTimeout).ok()) KVKEEP_RETURN_IF_ERROR(ServeTransfer(pages));
    return absl::OkStatus();
  }

 private:
  absl::Status ReadRequest(absl::Duration timeout, CancelCheck is_cancelled = IsNeverCancelled) {
    return control_.ReadMessage(request_, timeout, is_cancelled);
  }

  // Sends heartbeats until the next response. Opening a device, reading a disk or waiting for a
  // step can take longer than the receiver's timeout.
  void StartHeartbeats() {
    control_.SetIdleAction(TimedStream::IdleAction::kSendHeartbeat, heartbeat_period_);
  }

  absl::Status WriteResponse(CancelCheck is_cancelled = IsNeverCancelled) {
    control_.ClearIdleAction();
    return control_.WriteMessage(response_, timeout_, is_cancelled);
  }

  absl::Status SendRejection(const absl::Status& error) {
    *response_.mutable_refusal() = ToRefusal(error);
    return WriteResponse();
  }

  std::unique_ptr<DataLink> CreateGrpcLink() const {
    const auto stream = std::make_shared<TimedStream>();
    return std::make_unique<GrpcLink>(
        stream, network_.lane_registry().RegisterLane(call_.credential_name, stream), timeout_);
  }

  static const std::string& GetScope(const v1::LoanRequest& request) {
    return request.has_tail() ? request.tail().scope() : request.prefix().prompt().scope();
  }

  absl::StatusOr<OutgoingTransfer> AcquirePages(Pool& pool, const v1::LoanRequest& request,
                                                CancelCheck is_cancelled) const {
    const DropFilter filter(pool, GetScope(request), request);
    if (!request.has_tail()) return ServePrefix(pool, request.prefix(), filter, is_cancelled);
    return ServeSequenceSuffix(pool, request.tail(), filter, {kStepTimeout, is_cancelled});
  }

  absl::StatusOr<std::shared_ptr<Pool>> FindPool(const v1::LoanRequest& request) const {
    KVKEEP_ASSIGN_OR_RETURN(std::shared_ptr<Pool> pool,
                            call_.find_pool(request.pool(), GetScope(request)));
    if (pool->pages().identity == request.identity()) return pool;
    return FailedPrecondition(
        "pool %s has different page identities on the sender and the receiver: the two pools "
        "differ in their model, dtype, page_bytes, page_tokens, layout or shards",
        pool->info().name());
  }

  absl::Status ServeTransfer(PageStream& stream) {
    if (!request_.has_loan()) {
      return absl::InvalidArgumentError("the first LendRequest of a transfer must set loan");
    }
    StartHeartbeats();
    const absl::StatusOr<std::shared_ptr<Pool>> pool = FindPool(request_.loan());
    if (!pool.ok()) return SendRejection(pool.status());
    const auto is_pool_shut_down = [&] { return (*pool)->is_shut_down(); };
    const auto is_cancelled = [&] { return is_pool_shut_down() || control_.IsClosed(); };
    absl::StatusOr<OutgoingTransfer> transfer = AcquirePages(**pool, request_.loan(), is_cancelled);
    if (is_pool_shut_down()) {
      return SendRejection(NotFound("pool %s has been deleted", (*pool)->info().name()));
    }
    if (!transfer.ok()) return SendRejection(transfer.status());

    response_.mutable_offer()->set_pages(static_cast<int32_t>(transfer->pages.size()));
    response_.mutable_offer()->set_keys(std::move(transfer->keys));
    KVKEEP_RETURN_IF_ERROR(WriteResponse(is_pool_shut_down));
    KVKEEP_RETURN_IF_ERROR(ReadRequest(kSelectionTimeoutFactor * timeout_, is_pool_shut_down));
    if (!request_.has_choice()) {
      return absl::InvalidArgumentError("the LendRequest after an offer must set choice");
    }
    std::vector<OutgoingPage> selected_pages;
    for (const int32_t index : request_.choice().places()) {
      if (index < 0 || index >= std::ssize(transfer->pages) ||
          selected_pages.size() == transfer->pages.size()) {
        return InvalidArgument(
            "choice.places has %d entries, including index %d, but the offer has %d pages",
            request_.choice().places_size(), index, transfer->pages.size());
      }
      selected_pages.push_back(transfer->pages[index]);
    }
    if (selected_pages.empty()) return absl::OkStatus();
    StartHeartbeats();
    KVKEEP_RETURN_IF_ERROR(stream.SendPages((*pool)->pages(), selected_pages, is_cancelled));
    control_.ClearIdleAction();
    call_.record_bytes(**pool, std::ssize(selected_pages) * (*pool)->pages().page_bytes());
    return absl::OkStatus();
  }

  PeerNetwork& network_;
  const TransferCall& call_;
  TimedStream& control_;
  const absl::Duration timeout_ = absl::Seconds(network_.options().timeout_seconds);
  absl::Duration heartbeat_period_;
  v1::LendRequest request_;
  v1::LendResponse response_;
};

}  // namespace

absl::Status ServeTransfers(PeerNetwork& network, const TransferCall& call) {
  const absl::Cleanup end_session = [&] { --network.session_count(); };
  if (++network.session_count() > kMaxTransferSessions) {
    return ResourceExhausted("the daemon has reached its limit of %d incoming peer connections",
                             kMaxTransferSessions);
  }
  return RunWithTimedStream(call.stream, [&](TimedStream& control) {
    return TransferSession(network, call, control).ServeSession();
  });
}

absl::Status ServeLane(PeerNetwork& network, const std::string& credential_name,
                       const BlockingStream& stream) {
  v1::OpenLaneRequest request;
  KVKEEP_RETURN_IF_ERROR(RunWithTimedStream(stream, [&](TimedStream& timed_stream) {
    return timed_stream.ReadMessage(request, absl::Seconds(network.options().timeout_seconds));
  }));
  KVKEEP_ASSIGN_OR_RETURN(const std::shared_ptr<TimedStream> lane,
                          network.lane_registry().ClaimLane(credential_name, request.lane_id()));
  lane->RunOperations(stream);
  return absl::OkStatus();
}

}  // namespace kvkeep
