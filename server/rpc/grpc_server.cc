#include "server/rpc/grpc_server.h"

#include <grpcpp/alarm.h>
#include <grpcpp/security/server_credentials.h>
#include <grpcpp/server_posix.h>

#include <climits>

#include "proto/cpp/local_socket.h"
#include "server/rpc/schedule_stream.h"
#include "server/rpc/thread_reservation.h"

namespace kvkeep {
namespace {

// Idle handler threads sleep on a condition variable. They serve all calls at the thread limit.
constexpr int kIdleHandlerThreadCount = 6;

std::shared_ptr<grpc::ServerCredentials> MakeTcpCredentials(const AccessFiles& files) {
  if (!files.has_tls()) return grpc::InsecureServerCredentials();
  // A client certificate is optional, because a caller may authenticate with a token instead.
  grpc::SslServerCredentialsOptions tls(files.contents.client_ca().empty()
                                            ? GRPC_SSL_DONT_REQUEST_CLIENT_CERTIFICATE
                                            : GRPC_SSL_REQUEST_CLIENT_CERTIFICATE_AND_VERIFY);
  tls.pem_root_certs = files.contents.client_ca();
  tls.pem_key_cert_pairs = {{files.contents.key(), files.contents.certificate()}};
  return grpc::SslServerCredentials(tls);
}

std::unique_ptr<grpc::experimental::ExternalConnectionAcceptor> AddTcpAcceptor(
    const AccessFiles& files, AdmissionController& admission, grpc::ServerBuilder& builder) {
  builder.AddChannelArgument(GRPC_ARG_SERVER_HANDSHAKE_TIMEOUT_MS, 10'000);
  builder.AddChannelArgument(GRPC_ARG_HTTP2_MIN_RECV_PING_INTERVAL_WITHOUT_DATA_MS, 5'000);
  std::vector<std::unique_ptr<grpc::experimental::ServerInterceptorFactoryInterface>> factories;
  factories.push_back(admission.CreateInterceptorFactory());
  builder.experimental().SetInterceptorCreators(std::move(factories));
  return builder.experimental().AddExternalConnectionAcceptor(
      grpc::ServerBuilder::experimental_type::ExternalConnectionType::FROM_FD,
      MakeTcpCredentials(files));
}

}  // namespace

GrpcServer::GrpcServer(const ServiceBackend& backend) : backend_(backend), scheduler_(backend) {
  for (const auto create_service : {CreateAdminService, CreateComputeService, CreatePeerService}) {
    services_.push_back(create_service(backend));
  }
  services_.push_back(CreateHealthService());
  services_.push_back(CreateReflectionService());
}

absl::Status GrpcServer::StartServing(const AccessFiles* tcp_files) {
  grpc::ServerBuilder builder;
  builder.SetMaxReceiveMessageSize(kMaxMessageBytes);
  builder.AddChannelArgument(GRPC_ARG_MAX_CONCURRENT_STREAMS,
                             2 * AdmissionController::kMaxCredentialCalls);
  // Compression is disabled, because gRPC would inflate a message before checking its size.
  for (const auto algorithm : {GRPC_COMPRESS_DEFLATE, GRPC_COMPRESS_GZIP}) {
    builder.SetCompressionAlgorithmSupportStatus(algorithm, false);
  }
  builder.SetResourceQuota(quota_);
  builder.SetSyncServerOption(grpc::ServerBuilder::MIN_POLLERS, kIdleHandlerThreadCount);
  builder.SetSyncServerOption(grpc::ServerBuilder::MAX_POLLERS, kIdleHandlerThreadCount + 1);
  if (tcp_files != nullptr)
    tcp_acceptor_ = AddTcpAcceptor(*tcp_files, *backend_.admission, builder);
  builder.RegisterService(&scheduler_);
  for (const auto& service : services_) builder.RegisterService(service.get());
  queue_ = builder.AddCompletionQueue();
  // gRPC aborts if it cannot start its first threads.
  if (!ThreadReservation(kIdleHandlerThreadCount + kReservedThreadCount).is_complete()) {
    return ResourceExhausted(
        "cannot start the %d threads that the gRPC server requires; raise the limit on threads",
        kIdleHandlerThreadCount + kReservedThreadCount);
  }
  server_ = builder.BuildAndStart();
  if (server_ == nullptr) return absl::InternalError("grpc::ServerBuilder::BuildAndStart failed");
  const auto poll = [this] {
    ServeScheduleStreams(scheduler_, *queue_, [this] { probe_handled_.release(); });
  };
  KVKEEP_ASSIGN_OR_RETURN(std::thread thread, StartThread(poll));
  thread.detach();
  return absl::OkStatus();
}

void GrpcServer::AddUnixConnection(Fd socket) {
  UpdateThreadQuota();
  grpc::AddInsecureChannelFromFd(server_.get(), socket.Release());
}

void GrpcServer::AddTcpConnection(const Fd& listener, Fd socket) {
  grpc::experimental::ExternalConnectionAcceptor::NewConnectionParameters connection;
  connection.listener_fd = listener.get();
  connection.fd = socket.Release();
  tcp_acceptor_->HandleNewConnection(&connection);
}

void GrpcServer::ProbePollingThread() {
  grpc::Alarm alarm;
  alarm.Set(queue_.get(), gpr_inf_past(GPR_CLOCK_MONOTONIC), /*tag=*/nullptr);
  probe_handled_.acquire();
}

void GrpcServer::UpdateThreadQuota() {
  const absl::MutexLock lock(&mutex_);
  is_near_thread_limit_ = !ThreadReservation(kReservedThreadCount).is_complete();
  quota_.SetMaxThreads(is_near_thread_limit_ ? 1 : INT_MAX);
}

bool GrpcServer::IsNearThreadLimit() const {
  const absl::MutexLock lock(&mutex_);
  return is_near_thread_limit_;
}

}  // namespace kvkeep
