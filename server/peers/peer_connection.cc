#include "server/peers/peer_connection.h"

#include <grpcpp/channel.h>
#include <grpcpp/client_context.h>
#include <grpcpp/generic/generic_stub.h>

#include "absl/cleanup/cleanup.h"
#include "absl/time/clock.h"
#include "kernels/base/thread.h"
#include "proto/cpp/conversions.h"
#include "server/peers/grpc_link.h"
#include "server/peers/transfer_protocol.h"

namespace kvkeep {
namespace {

// Bounds the wait for a sender that sends only heartbeats.
constexpr absl::Duration kOfferTimeout = absl::Minutes(1);

// A bidirectional streaming RPC to a peer, with serialized messages.
struct PeerCall {
  TcpDialer dialer;
  std::shared_ptr<grpc::Channel> channel;
  const char* method = nullptr;
  std::shared_ptr<TimedStream> stream;
  std::vector<std::shared_ptr<TimedStream>> dependent_streams;  // Closed when the call ends.
};

// Performs the operations of `call.stream` sequentially, until the stream is closed.
void RunPeerCall(const PeerCall& call) {
  grpc::CompletionQueue queue;
  const auto wait_for_completion = [&] {
    void* tag = nullptr;
    bool is_ok = false;
    return queue.Next(&tag, &is_ok) && is_ok;
  };
  const absl::Cleanup drain_queue = [&] {
    queue.Shutdown();
    wait_for_completion();
  };
  grpc::ClientContext context;
  call.dialer.AddAuthorization(context);
  // With corked metadata, StartCall completes no operation, and the first write sends the metadata.
  context.set_initial_metadata_corked(true);
  const auto stream = grpc::GenericStub(call.channel).PrepareCall(&context, call.method, &queue);
  void* const tag = &context;
  stream->StartCall(tag);

  const auto finish_call = [&] {
    grpc::ByteBuffer unread;
    do {
      stream->Read(&unread, tag);
    } while (wait_for_completion());
    grpc::Status grpc_status;
    stream->Finish(&grpc_status, tag);
    wait_for_completion();
    const bool is_mismatch = grpc_status.error_code() == grpc::FAILED_PRECONDITION;
    return ToStatus(
        is_mismatch ? grpc::FAILED_PRECONDITION : grpc::UNAVAILABLE,
        grpc_status.ok() ? "the sender closed the stream" : grpc_status.error_message());
  };
  const auto read = [&](grpc::ByteBuffer& bytes) {
    stream->Read(&bytes, tag);
    return wait_for_completion() ? absl::OkStatus() : finish_call();
  };
  const auto write = [&](const grpc::ByteBuffer& bytes) {
    stream->Write(bytes, tag);
    return wait_for_completion() ? absl::OkStatus() : finish_call();
  };
  call.stream->RunOperations({read, write, /*cancel=*/[&] { context.TryCancel(); }});
  context.TryCancel();
  for (const auto& dependent : call.dependent_streams) dependent->CloseStream();
}

// The thread is detached, because a write on a broken network blocks until gRPC's keepalive fails.
absl::Status StartPeerCall(PeerCall call) {
  KVKEEP_ASSIGN_OR_RETURN(std::thread thread,
                          StartThread([call = std::move(call)] { RunPeerCall(call); }));
  thread.detach();
  return absl::OkStatus();
}

}  // namespace

PeerConnection::PeerConnection(PageStream pages, absl::Duration timeout)
    : timeout_(timeout), page_stream_(std::move(pages)) {}

absl::StatusOr<std::unique_ptr<PeerConnection>> PeerConnection::Open(const std::string& address,
                                                                     const PeerOptions& options,
                                                                     CancelCheck is_cancelled) {
  const absl::Duration timeout = absl::Seconds(options.timeout_seconds);
  KVKEEP_ASSIGN_OR_RETURN(const TcpDialer dialer, TcpDialer::Create(address, options.access));
  PeerCall control = {dialer, dialer.DialChannel(), "/kvkeep.v1.PeerService/Lend"};
  // One core encrypts each TCP connection, so every lane except the first gets its own connection.
  const auto create_grpc_link = [&] {
    PeerCall lane = {dialer,
                     control.dependent_streams.empty() ? control.channel : dialer.DialChannel(),
                     "/kvkeep.v1.PeerService/OpenLane", std::make_shared<TimedStream>()};
    const auto& stream = control.dependent_streams.emplace_back(lane.stream);
    return std::make_unique<GrpcLink>(
        stream, /*lane_id=*/0, timeout,
        [lane = std::move(lane)]() mutable { return StartPeerCall(std::move(lane)); });
  };
  KVKEEP_ASSIGN_OR_RETURN(PageStream pages, PageStream::Create(options, create_grpc_link));
  std::unique_ptr<PeerConnection> connection(new PeerConnection(std::move(pages), timeout));
  control.stream = connection->control_;
  KVKEEP_RETURN_IF_ERROR(StartPeerCall(std::move(control)));

  v1::LendRequest request;
  *request.mutable_hello() = CreateHello(options);
  connection->page_stream_.AddLaneAddresses(*request.mutable_hello());
  KVKEEP_ASSIGN_OR_RETURN(const v1::LendResponse response,
                          connection->ExchangeMessages(request, is_cancelled));
  KVKEEP_RETURN_IF_ERROR(CheckHellosMatch(response.hello(), request.hello()));
  KVKEEP_RETURN_IF_ERROR(connection->page_stream_.ConnectLanes(response.hello(), is_cancelled));
  connection->CloseWhenIdle();
  return connection;
}

void PeerConnection::CloseWhenIdle() {
  control_->SetIdleAction(TimedStream::IdleAction::kClose, kIdleConnectionTimeout);
}

absl::StatusOr<v1::LendResponse> PeerConnection::ExchangeMessages(const v1::LendRequest& request,
                                                                  CancelCheck is_cancelled) {
  const absl::Time deadline = absl::Now() + kOfferTimeout;
  KVKEEP_RETURN_IF_ERROR(control_->WriteMessage(request, timeout_, is_cancelled));
  do {
    v1::LendResponse response;
    KVKEEP_RETURN_IF_ERROR(control_->ReadMessage(response, timeout_, is_cancelled));
    if (response.kind_case() != v1::LendResponse::KIND_NOT_SET) return response;
  } while (absl::Now() < deadline);
  return DeadlineExceeded("the sender sent only heartbeats for %s",
                          absl::FormatDuration(kOfferTimeout));
}

absl::StatusOr<v1::LendResponse> PeerConnection::RequestOffer(
    const v1::LoanRequest& transfer_request, CancelCheck is_cancelled) {
  v1::LendRequest request;
  *request.mutable_loan() = transfer_request;
  KVKEEP_ASSIGN_OR_RETURN(v1::LendResponse response, ExchangeMessages(request, is_cancelled));
  if (response.has_offer()) control_->ClearIdleAction();
  return response;
}

absl::Status PeerConnection::ReceivePages(absl::Span<const int32_t> offer_indices,
                                          const PoolPages& pool, absl::Span<const PageId> pages,
                                          size_t& received_count, CancelCheck is_cancelled) {
  received_count = 0;
  v1::LendRequest request;
  AssignRepeatedField(*request.mutable_choice()->mutable_places(), offer_indices);
  KVKEEP_RETURN_IF_ERROR(control_->WriteMessage(request, timeout_, is_cancelled));
  if (!pages.empty()) {
    KVKEEP_RETURN_IF_ERROR(page_stream_.ReceivePages(pool, pages, received_count, is_cancelled));
  }
  CloseWhenIdle();
  return absl::OkStatus();
}

}  // namespace kvkeep
