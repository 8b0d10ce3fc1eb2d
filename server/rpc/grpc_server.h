// The gRPC server with its services and threads. It receives accepted connections instead of
// addresses, because gRPC would bind with SO_REUSEPORT and its listeners would close when this
// process exits. Thread-safe.
#pragma once

#include <grpcpp/resource_quota.h>
#include <grpcpp/server.h>
#include <grpcpp/server_builder.h>

#include <memory>
#include <semaphore>
#include <vector>

#include "absl/synchronization/mutex.h"
#include "server/auth/access_files.h"
#include "server/rpc/scheduler_service.h"

namespace kvkeep {

class GrpcServer {
 public:
  // The number of threads that a new client must leave available for the calls of existing clients.
  static constexpr size_t kReservedThreadCount = 4;

  // The server and `backend` must live until the process exits.
  explicit GrpcServer(const ServiceBackend& backend);

  // `tcp_files` is null if there is no TCP listener.
  absl::Status StartServing(const AccessFiles* tcp_files);

  void AddUnixConnection(Fd socket);
  void AddTcpConnection(const Fd& listener, Fd socket);

  // Blocks until the polling thread has handled a test event. Only one thread may call it.
  void ProbePollingThread();

  // Near the operating system's thread limit, sets a quota that restricts gRPC to its idle threads,
  // because gRPC fails a call if it cannot start a thread for the next call.
  void UpdateThreadQuota() ABSL_LOCKS_EXCLUDED(mutex_);
  bool IsNearThreadLimit() const ABSL_LOCKS_EXCLUDED(mutex_);

 private:
  const ServiceBackend& backend_;
  SchedulerService scheduler_;
  std::vector<std::unique_ptr<grpc::Service>> services_;
  grpc::ResourceQuota quota_;
  std::unique_ptr<grpc::experimental::ExternalConnectionAcceptor> tcp_acceptor_;
  std::unique_ptr<grpc::ServerCompletionQueue> queue_;
  std::unique_ptr<grpc::Server> server_;
  std::binary_semaphore probe_handled_{0};

  mutable absl::Mutex mutex_;
  bool is_near_thread_limit_ ABSL_GUARDED_BY(mutex_) = false;
};

}  // namespace kvkeep
