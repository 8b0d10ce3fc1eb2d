// The handlers of admin.proto.
#include <unistd.h>

#include <ranges>

#include "absl/strings/str_join.h"
#include "absl/time/clock.h"
#include "kernels/base/quote.h"
#include "server/auth/permissions.h"
#include "server/registry/resource_lister.h"
#include "server/rpc/authenticated_service.h"

namespace kvkeep {
namespace {

absl::Status FillDeviceStatus(Device& device, v1::DeviceStatus& status) {
  KVKEEP_ASSIGN_OR_RETURN(const Device::MemoryUsage memory_usage, device.GetMemoryUsage());
  status.set_name(GetName(device.id()));
  status.set_product(device.product_name());
  status.set_unique_name(device.unique_name());
  status.set_free_bytes(memory_usage.free_bytes);
  status.set_total_bytes(memory_usage.total_bytes);
  return absl::OkStatus();
}

void FillActivityCounts(const PoolMetrics& metrics, v1::PoolActivity& activity) {
  for (const auto& [step_count, lease_count] :
       std::views::zip(metrics.step_latency.counts(), metrics.lease_latency.counts())) {
    activity.add_step_counts(step_count + lease_count);
  }
  for (const Counter& count : metrics.rejections) {
    activity.set_refusals(activity.refusals() + count);
  }
}

// ListPools and GetActivity use the cached status of a pool whose lock is unavailable, so that one
// busy pool does not block a listing. The methods that name one pool wait for its lock.
class AdminService final : public AuthenticatedService {
 public:
  explicit AdminService(const ServiceBackend& backend)
      : AuthenticatedService(backend, "kvkeep.v1.AdminService") {
    AddUnaryMethod("GetStatus", Role::kObserve, &AdminService::GetStatus);
    AddUnaryMethod("GetPool", Role::kObserve, &AdminService::GetPool);
    AddUnaryMethod("ListPools", Role::kObserve, &AdminService::ListPools);
    AddUnaryMethod("GetActivity", Role::kObserve, &AdminService::GetActivity);
    AddUnaryMethod("ListClients", Role::kObserve, &AdminService::ListClients);
    AddUnaryMethod("ListSequences", Role::kObserve, &AdminService::ListSequences);
    AddUnaryMethod("ListPins", Role::kObserve, &AdminService::ListPins);
    AddUnaryMethod("ReleaseClient", Role::kAdmin, &AdminService::ReleaseClient);
    AddUnaryMethod("ReleaseSequences", Role::kAdmin, &AdminService::ReleaseSequences);
    AddUnaryMethod("CreatePool", Role::kAdmin, &AdminService::CreatePool);
    AddUnaryMethod("ResizePool", Role::kAdmin, &AdminService::ResizePool);
    AddUnaryMethod("DeletePool", Role::kAdmin, &AdminService::DeletePool);
    AddUnaryMethod("Restart", Role::kAdmin, &AdminService::RestartServer);
  }

 private:
  absl::Status GetStatus(const ServerCall& call, const v1::GetStatusRequest& /*request*/,
                         v1::GetStatusResponse& response) {
    response.set_version(KVKEEP_VERSION);
    response.set_server_pid(getpid());
    response.set_uptime_seconds(absl::ToInt64Seconds(absl::Now() - backend_.start_time));
    response.set_runtime_dir(backend_.runtime_dir);
    response.set_metrics_address(backend_.metrics_address);
    response.set_listen_address(backend_.listen_address);
    response.set_listen_tls(backend_.listen_tls);
    response.set_pools(backend_.pools.ListPools(call.caller).size());
    response.set_restarts(backend_.restart_count);
    response.set_crashes(backend_.crash_count);
    if (IsRestricted(call.caller)) {
      response.set_clients(backend_.clients.CountClientsByOwner(call.caller));
    } else {
      response.set_clients(backend_.clients.CountClients());
      response.set_config_file(EscapeText(backend_.config_file));
      response.mutable_config_problems()->Add(backend_.config_problems.begin(),
                                              backend_.config_problems.end());
    }
    for (DeviceExecutor* const executor : backend_.pools.dependencies().executors) {
      KVKEEP_RETURN_IF_ERROR(FillDeviceStatus(executor->device(), *response.add_devices()));
    }
    return absl::OkStatus();
  }

  absl::Status CreatePool(const ServerCall& call, const v1::CreatePoolRequest& request,
                          v1::CreatePoolResponse& response) {
    KVKEEP_RETURN_IF_ERROR(CheckPoolAccess(call.caller, request.name()));
    if (!call.caller.is_local() &&
        (!request.spec().disk_dir().empty() || !request.spec().events().empty())) {
      return PermissionDenied("disk_dir and events can be set only on the daemon's own host");
    }
    KVKEEP_ASSIGN_OR_RETURN(const auto pool, backend_.pools.CreatePool(request));
    *response.mutable_pool() = RedactPoolStatus(call.caller, pool->GetStatus());
    return absl::OkStatus();
  }

  absl::Status GetPool(const ServerCall& call, const v1::GetPoolRequest& request,
                       v1::GetPoolResponse& response) {
    KVKEEP_ASSIGN_OR_RETURN(const auto pool, backend_.pools.FindPool(request.name(), call.caller));
    *response.mutable_pool() = RedactPoolStatus(call.caller, pool->GetStatus());
    return absl::OkStatus();
  }

  absl::Status ListPools(const ServerCall& call, const v1::ListPoolsRequest& /*request*/,
                         v1::ListPoolsResponse& response) {
    for (const auto& pool : backend_.pools.ListPools(call.caller)) {
      *response.add_pools() = RedactPoolStatus(call.caller, pool->GetCurrentOrCachedStatus());
    }
    return absl::OkStatus();
  }

  absl::Status ResizePool(const ServerCall& call, const v1::ResizePoolRequest& request,
                          v1::ResizePoolResponse& response) {
    KVKEEP_ASSIGN_OR_RETURN(const auto pool, backend_.pools.FindPool(request.name(), call.caller));
    KVKEEP_RETURN_IF_ERROR(pool->resizer().RequestResize(request.size(), request.pages()));
    *response.mutable_pool() = RedactPoolStatus(call.caller, pool->GetStatus());
    return absl::OkStatus();
  }

  absl::Status DeletePool(const ServerCall& call, const v1::DeletePoolRequest& request,
                          v1::DeletePoolResponse& /*response*/) {
    KVKEEP_ASSIGN_OR_RETURN(const auto pool, backend_.pools.FindPool(request.name(), call.caller));
    KVKEEP_RETURN_IF_ERROR(backend_.pools.DeletePool(request.name(), request.force()));
    backend_.metrics.RemovePoolMetrics(pool->info().id());
    return absl::OkStatus();
  }

  absl::Status RestartServer(const ServerCall& call, const v1::RestartRequest& /*request*/,
                             v1::RestartResponse& /*response*/) {
    if (call.caller.pools.empty()) return backend_.request_restart();
    return PermissionDenied(
        "a restart pauses every pool, and credential %s is limited to the pools %s",
        call.caller.name, absl::StrJoin(call.caller.pools, ", "));
  }

  absl::Status GetActivity(const ServerCall& call, const v1::GetActivityRequest& /*request*/,
                           v1::GetActivityResponse& response) {
    for (const double bound : PoolMetrics::kStepBoundsSeconds) {
      response.add_step_bounds_seconds(bound);
    }
    for (const auto& pool : backend_.pools.ListPools(call.caller)) {
      v1::PoolActivity& activity = *response.add_pools();
      *activity.mutable_pool() = RedactPoolStatus(call.caller, pool->GetCurrentOrCachedStatus());
      if (call.caller.scopes.empty()) {
        FillActivityCounts(*backend_.metrics.GetPoolMetrics(pool->info().id()), activity);
      }
    }
    return absl::OkStatus();
  }

  ResourceLister CreateLister(const ServerCall& call) const {
    return {call.caller, backend_.pools, backend_.clients};
  }

  absl::Status ListClients(const ServerCall& call, const v1::ListClientsRequest& request,
                           v1::ListClientsResponse& response) {
    response = CreateLister(call).ListClients(request);
    return absl::OkStatus();
  }

  absl::Status ReleaseClient(const ServerCall& call, const v1::ReleaseClientRequest& request,
                             v1::ReleaseClientResponse& /*response*/) {
    return CreateLister(call).ReleaseClient(request.name());
  }

  absl::Status ListSequences(const ServerCall& call, const v1::ListSequencesRequest& request,
                             v1::ListSequencesResponse& response) {
    KVKEEP_ASSIGN_OR_RETURN(response, CreateLister(call).ListSequences(request));
    return absl::OkStatus();
  }

  absl::Status ReleaseSequences(const ServerCall& call, const v1::ReleaseSequencesRequest& request,
                                v1::ReleaseSequencesResponse& response) {
    KVKEEP_ASSIGN_OR_RETURN(const int64_t released_count,
                            CreateLister(call).ReleaseSequences(request.filter()));
    response.set_released(released_count);
    return absl::OkStatus();
  }

  absl::Status ListPins(const ServerCall& call, const v1::ListPinsRequest& request,
                        v1::ListPinsResponse& response) {
    KVKEEP_ASSIGN_OR_RETURN(response, CreateLister(call).ListPins(request));
    return absl::OkStatus();
  }
};

}  // namespace

std::unique_ptr<grpc::Service> CreateAdminService(const ServiceBackend& backend) {
  return std::make_unique<AdminService>(backend);
}

}  // namespace kvkeep
