#include "server/auth/permissions.h"

#include <algorithm>

#include "absl/strings/str_join.h"
#include "kernels/base/status_macros.h"

namespace kvkeep {
namespace {

// The switch has no default, so that a new kind of operation causes a compiler warning here.
absl::Status CheckOrderPermission(const Credential& caller, const v1::Order& order) {
  switch (order.kind_case()) {
    case v1::Order::kAdmit:
      return CheckScopeAccess(caller, order.admit().prompt().scope());
    case v1::Order::kMatch:
      return CheckScopeAccess(caller, order.match().prompt().scope());
    case v1::Order::kPrefetch:
      return CheckScopeAccess(caller, order.prefetch().prompt().scope());
    case v1::Order::kPin:
      return CheckScopeAccess(caller, order.pin().prompt().scope());
    case v1::Order::kPrioritize:
      return CheckScopeAccess(caller, order.prioritize().prompt().scope());
    case v1::Order::kPublishPages:
      return CheckScopeAccess(caller, order.publish_pages().scope());
    case v1::Order::kAcquirePages:
      return CheckScopeAccess(caller, order.acquire_pages().prompt().scope());
    case v1::Order::kDropScope:
      if (!caller.scopes.empty()) return CheckScopeAccess(caller, order.drop_scope().scope());
      return CheckRole(caller, Role::kAdmin, "drop_scope by a credential without scopes=");
    case v1::Order::kClear:
      if (order.clear().keep_index()) return absl::OkStatus();
      return CheckRole(caller, Role::kAdmin, "clear without keep_index");
    // The following operations are read-only, or affect only the client's own sequences, steps and
    // pages.
    case v1::Order::kSync:
    case v1::Order::kStep:
    case v1::Order::kCommit:
    case v1::Order::kAbort:
    case v1::Order::kFork:
    case v1::Order::kTruncate:
    case v1::Order::kAccept:
    case v1::Order::kSetWindow:
    case v1::Order::kDescribe:
    case v1::Order::kRelease:
    case v1::Order::kAllocatePages:
    case v1::Order::kReleasePages:
    case v1::Order::kBindWorkers:
    case v1::Order::kReservePages:
    case v1::Order::KIND_NOT_SET:
      return absl::OkStatus();
  }
  return PermissionDenied("unknown order kind %d", static_cast<int>(order.kind_case()));
}

}  // namespace

absl::Status CheckRole(const Credential& caller, Role required_role, const char* method) {
  if (caller.role >= required_role) return absl::OkStatus();
  if (required_role == Role::kLocal) {
    return PermissionDenied("%s is allowed only on the daemon's Unix socket, not over TCP", method);
  }
  return PermissionDenied("%s requires the role %s, but credential %s has the role %s", method,
                          GetRoleName(required_role), caller.name, GetRoleName(caller.role));
}

absl::Status CheckPeerRole(const Credential& caller) {
  if (caller.role == Role::kPeer || caller.is_local()) return absl::OkStatus();
  return PermissionDenied(
      "fetching pages requires the role peer, but credential %s has the role %s", caller.name,
      GetRoleName(caller.role));
}

absl::Status CheckPoolAccess(const Credential& caller, const std::string& pool_name) {
  if (caller.AllowsPool(pool_name)) return absl::OkStatus();
  return PermissionDenied("credential %s is limited to the pools %s", caller.name,
                          absl::StrJoin(caller.pools, ", "));
}

absl::Status CheckScopeAccess(const Credential& caller, const std::string& scope) {
  if (caller.AllowsScope(scope)) return absl::OkStatus();
  return PermissionDenied("credential %s is limited to the scopes %s", caller.name,
                          absl::StrJoin(caller.scopes, ", "));
}

v1::PoolStatus RedactPoolStatus(const Credential& caller, v1::PoolStatus status) {
  if (!caller.scopes.empty()) {
    v1::PoolStats page_counts;
    page_counts.set_capacity(status.stats().capacity());
    page_counts.set_free(status.stats().free());
    page_counts.set_held(status.stats().held());
    page_counts.set_cached(status.stats().cached());
    page_counts.set_quarantined(status.stats().quarantined());
    *status.mutable_stats() = page_counts;
    status.clear_workers();
    status.clear_tiers();
    status.clear_events();
  } else if (caller.role < Role::kSchedule) {
    for (v1::WorkerInfo& worker : *status.mutable_workers()) worker.clear_id();
  }
  return status;
}

ScheduleAuthorization AuthorizeScheduleRequest(const Credential& caller,
                                               const v1::ScheduleRequest& request) {
  ScheduleAuthorization result;
  if (caller.is_local()) return result;
  int allowed_count = 0;
  for (const v1::Order& order : request.orders()) {
    result.denial = CheckOrderPermission(caller, order);
    if (!result.denial.ok()) break;
    ++allowed_count;
  }
  if (result.denial.ok() && std::ranges::none_of(request.orders(), &v1::Order::has_pin)) {
    return result;
  }
  auto& orders = *result.rewritten_request.emplace(request).mutable_orders();
  orders.DeleteSubrange(allowed_count, orders.size() - allowed_count);
  for (v1::Order& order : orders) {
    if (order.has_pin()) order.mutable_pin()->set_owner(caller.GetPinOwner());
  }
  return result;
}

}  // namespace kvkeep
