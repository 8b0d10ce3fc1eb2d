// Authorization: the methods, pools, scopes and operations that a credential may use, and the
// status fields that it may read. The Check functions return kPermissionDenied.
#pragma once

#include <optional>
#include <string>

#include "absl/status/status.h"
#include "kvkeep/v1/admin.pb.h"
#include "kvkeep/v1/scheduler.pb.h"
#include "server/auth/credentials.h"

namespace kvkeep {

// Returns whether `caller` is restricted to certain pools or scopes.
inline bool IsRestricted(const Credential& caller) {
  return !caller.pools.empty() || !caller.scopes.empty();
}

// `method` names the operation in the error.
absl::Status CheckRole(const Credential& caller, Role required_role, const char* method);
// Checks that `caller` may fetch pages. Role::kAdmin is insufficient, because a peer gets access to
// whole pages and, over UCX, to the memory of the sending process.
absl::Status CheckPeerRole(const Credential& caller);
absl::Status CheckPoolAccess(const Credential& caller, const std::string& pool_name);
absl::Status CheckScopeAccess(const Credential& caller, const std::string& scope);

// Removes the fields of `status` that `caller` may not read. A worker id suffices to reference that
// worker in a step, so only a caller that may schedule in every scope receives worker ids. A caller
// that is restricted to scopes receives the page counts but no other usage statistics.
v1::PoolStatus RedactPoolStatus(const Credential& caller, v1::PoolStatus status);

struct ScheduleAuthorization {
  // The request to execute instead of the original request, if set. It ends before the first denied
  // operation, and its pins have the caller as their owner.
  std::optional<v1::ScheduleRequest> rewritten_request;
  // The error of the first denied operation, or OK.
  absl::Status denial;
};

// Checks each operation of `request` against the caller's role and scopes.
ScheduleAuthorization AuthorizeScheduleRequest(const Credential& caller,
                                               const v1::ScheduleRequest& request);

}  // namespace kvkeep
