// The gRPC methods that the client calls, with their timeout and retry policies. Internal.
#pragma once

#include "client/cpp/endpoint.h"
#include "kvkeep/v1/admin.pb.h"
#include "kvkeep/v1/peer.pb.h"
#include "kvkeep/v1/scheduler.pb.h"

namespace kvkeep::client {

struct RpcPolicy {
  int timeout_factor = 1;  // Multiplies ConnectOptions::timeout.
  int max_attempts = kMaxAttempts;
};

// The timeout factor of RPCs whose duration depends on the size of a pool.
inline constexpr int kLongRpcFactor = 10;

template <typename Request, typename Response>
struct RpcMethod {
  const char* path;
  RpcPolicy policy;
};

// Defines the RpcMethod k<Name>Rpc. The remaining arguments initialize its RpcPolicy.
#define KVKEEP_DEFINE_RPC(Service, Name, ...)                                        \
  inline constexpr RpcMethod<v1::Name##Request, v1::Name##Response> k##Name##Rpc = { \
      "/kvkeep.v1." #Service "Service/" #Name, {__VA_ARGS__}}

KVKEEP_DEFINE_RPC(Admin, GetStatus);
KVKEEP_DEFINE_RPC(Admin, CreatePool, .timeout_factor = kLongRpcFactor);
KVKEEP_DEFINE_RPC(Admin, GetPool);
KVKEEP_DEFINE_RPC(Admin, ListPools);
KVKEEP_DEFINE_RPC(Admin, ResizePool, .timeout_factor = kLongRpcFactor);
KVKEEP_DEFINE_RPC(Admin, DeletePool, .timeout_factor = kLongRpcFactor, .max_attempts = 1);
KVKEEP_DEFINE_RPC(Admin, Restart, .max_attempts = 1);
KVKEEP_DEFINE_RPC(Admin, GetActivity);
KVKEEP_DEFINE_RPC(Admin, ListClients);
KVKEEP_DEFINE_RPC(Admin, ReleaseClient);
KVKEEP_DEFINE_RPC(Admin, ListSequences);
KVKEEP_DEFINE_RPC(Admin, ReleaseSequences);
KVKEEP_DEFINE_RPC(Admin, ListPins);
KVKEEP_DEFINE_RPC(Scheduler, OpenClient);
// ScheduleOnce is used only for slow, idempotent messages that have no number.
KVKEEP_DEFINE_RPC(Scheduler, ScheduleOnce, .timeout_factor = kLongRpcFactor);
KVKEEP_DEFINE_RPC(Scheduler, WaitStep);
KVKEEP_DEFINE_RPC(Peer, ReceiveSequence, .timeout_factor = kLongRpcFactor);

#undef KVKEEP_DEFINE_RPC

// The paths of the methods whose callers implement their own timeouts and retries.
inline constexpr char kSchedulePath[] = "/kvkeep.v1.SchedulerService/Schedule";
inline constexpr char kReadSequencePath[] = "/kvkeep.v1.SchedulerService/ReadSequence";
inline constexpr char kWriteSequencePath[] = "/kvkeep.v1.SchedulerService/WriteSequence";
inline constexpr char kLaunchPath[] = "/kvkeep.v1.ComputeService/Launch";

}  // namespace kvkeep::client
