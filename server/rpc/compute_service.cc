// The handler of compute.proto.
#include "absl/cleanup/cleanup.h"
#include "server/compute/launch.h"
#include "server/rpc/authenticated_service.h"

namespace kvkeep {
namespace {

class ComputeService final : public AuthenticatedService {
 public:
  explicit ComputeService(const ServiceBackend& backend)
      : AuthenticatedService(backend, "kvkeep.v1.ComputeService") {
    AddUnaryMethod("Launch", Role::kLocal, &ComputeService::HandleLaunch);
  }

 private:
  absl::Status HandleLaunch(const ServerCall& call, const v1::LaunchRequest& request,
                            v1::LaunchResponse& /*response*/) {
    KVKEEP_ASSIGN_OR_RETURN(const auto client,
                            backend_.clients.AcquireClient(request.client(), call.caller));
    const absl::Cleanup schedule_sweep = [&] { backend_.clients.ScheduleImportSweep(); };
    const absl::ReaderMutexLock launch_lock(&backend_.launch_mutex);
    const auto is_cancelled = [&] { return call.context.IsCancelled(); };
    const auto claim_ticket = [&] { return client->ClaimLaunchTicket(request.ticket()); };
    const LaunchControl control = {is_cancelled, claim_ticket};
    if (!request.has_step()) {
      KVKEEP_ASSIGN_OR_RETURN(DeviceExecutor* const executor,
                              backend_.pools.FindExecutor(request.device()));
      return LaunchWithoutStep(request.operations(), client->memory, *executor, control);
    }
    KVKEEP_ASSIGN_OR_RETURN(const auto pool, backend_.pools.FindPool(request.step().pool()));
    return LaunchInStep(request, client->memory, *pool, control);
  }
};

}  // namespace

std::unique_ptr<grpc::Service> CreateComputeService(const ServiceBackend& backend) {
  return std::make_unique<ComputeService>(backend);
}

}  // namespace kvkeep
