// The gRPC services and the state that they share. Each handler converts its request, calls a
// registry or a pool, and converts the result.
#pragma once

#include <grpcpp/impl/service_type.h>

#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "absl/time/time.h"
#include "server/registry/client_registry.h"
#include "server/registry/pool_registry.h"
#include "server/rpc/admission_controller.h"
#include "server/rpc/metrics.h"

namespace kvkeep {

class PeerNetwork;

// The dependencies of all handlers. It outlives the services and is immutable while they run.
struct ServiceBackend {
  PoolRegistry& pools;
  ClientRegistry& clients;
  Metrics& metrics;
  std::string runtime_dir;
  absl::Time start_time;
  int32_t restart_count = 0;
  // Validates the installed binary and the configuration, and schedules a restart of the server.
  std::function<absl::Status()> request_restart;
  // Each launch holds a reader lock. The server takes the writer lock before it exits, so that no
  // launch is interrupted.
  absl::Mutex& launch_mutex;
  std::shared_ptr<AdmissionController> admission = std::make_shared<AdmissionController>();
  std::string listen_address;  // Empty if there is no TCP listener.
  bool listen_tls = false;
  std::string metrics_address;  // Empty if metrics are off.
  int32_t crash_count = 0;
  std::string config_file;
  std::vector<std::string> config_problems;
  PeerNetwork* peers = nullptr;
};

std::unique_ptr<grpc::Service> CreateAdminService(const ServiceBackend& backend);
std::unique_ptr<grpc::Service> CreateComputeService(const ServiceBackend& backend);
std::unique_ptr<grpc::Service> CreatePeerService(const ServiceBackend& backend);
std::unique_ptr<grpc::Service> CreateHealthService();
std::unique_ptr<grpc::Service> CreateReflectionService();

}  // namespace kvkeep
