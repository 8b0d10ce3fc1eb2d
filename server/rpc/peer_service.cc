// The handlers of peer.proto.
#include "proto/cpp/conversions.h"
#include "server/auth/permissions.h"
#include "server/peers/sequence_transfer.h"
#include "server/peers/transfer_server.h"
#include "server/rpc/authenticated_service.h"

namespace kvkeep {
namespace {

class PeerService final : public AuthenticatedService {
 public:
  explicit PeerService(const ServiceBackend& backend)
      : AuthenticatedService(backend, "kvkeep.v1.PeerService") {
    AddUnaryMethod("ReceiveSequence", Role::kSchedule, &PeerService::ReceiveSequence);
    AddStreamingMethod("Lend", Role::kPeer, &PeerService::HandleTransferStream);
    AddStreamingMethod("OpenLane", Role::kPeer, &PeerService::HandleLaneStream);
  }

 private:
  absl::Status ReceiveSequence(const ServerCall& call, const v1::ReceiveSequenceRequest& request,
                               v1::ReceiveSequenceResponse& response) {
    KVKEEP_ASSIGN_OR_RETURN(Peer* const peer, backend_.peers->FindPeer(request.peer()));
    KVKEEP_ASSIGN_OR_RETURN(const auto client_call, RegisterClientCall(call, request.client()));
    KVKEEP_ASSIGN_OR_RETURN(const auto pool, backend_.pools.FindPool(request.pool(), call.caller));
    KVKEEP_RETURN_IF_ERROR(CheckScopeAccess(call.caller, request.scope()));
    const absl::Status status =
        FetchSequenceSuffix(*peer, *pool, request, [&] { return call.context.IsCancelled(); });
    // The error is returned in `response`, because a peer's kUnavailable, if returned as the RPC's
    // status, would indicate to the client that this server is unreachable.
    if (!status.ok()) *response.mutable_refusal() = ToRefusal(status);
    return absl::OkStatus();
  }

  absl::Status HandleLaneStream(const ServerCall& call) {
    KVKEEP_RETURN_IF_ERROR(CheckPeerRole(call.caller));
    return ServeLane(*backend_.peers, call.caller.name, call.CreateBlockingStream());
  }

  absl::Status HandleTransferStream(const ServerCall& call) {
    KVKEEP_RETURN_IF_ERROR(CheckPeerRole(call.caller));
    const auto find_pool = [&](const std::string& name,
                               const std::string& scope) -> absl::StatusOr<std::shared_ptr<Pool>> {
      KVKEEP_RETURN_IF_ERROR(CheckPoolAccess(call.caller, name));
      KVKEEP_RETURN_IF_ERROR(CheckScopeAccess(call.caller, scope));
      return backend_.pools.FindPool(name);
    };
    const auto record_bytes = [&](const Pool& pool, int64_t bytes) {
      backend_.metrics.GetPoolMetrics(pool.info().id())->peer.outbound += bytes;
    };
    return ServeTransfers(*backend_.peers, {.stream = call.CreateBlockingStream(),
                                            .credential_name = call.caller.name,
                                            .find_pool = find_pool,
                                            .record_bytes = record_bytes});
  }
};

}  // namespace

std::unique_ptr<grpc::Service> CreatePeerService(const ServiceBackend& backend) {
  return std::make_unique<PeerService>(backend);
}

}  // namespace kvkeep
