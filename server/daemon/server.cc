#include "server/daemon/server.h"

#include <poll.h>
#include <unistd.h>

#include <array>
#include <csignal>

#include "absl/time/clock.h"
#include "kernels/base/quote.h"
#include "proto/cpp/local_socket.h"
#include "server/base/log.h"
#include "server/daemon/accept_loop.h"
#include "server/daemon/config_check.h"
#include "server/daemon/disk_flush.h"
#include "server/daemon/server_state.h"
#include "server/keeper/checksum_store.h"
#include "server/keeper/keeper_client.h"
#include "server/keeper/lock_file.h"
#include "server/keeper/rollback_guard.h"
#include "server/keeper/server_process.h"
#include "server/keeper/signals.h"
#include "server/keeper/state_format.h"
#include "server/keeper/systemd_notify.h"
#include "server/peers/ucx_defaults.h"
#include "server/registry/revocation.h"
#include "server/rpc/metrics_page.h"
#include "server/tiers/drop_log.h"

namespace kvkeep {
namespace {

// The signal that RequestRestart sends to the main thread after validating the installed binary.
constexpr int kRestartSignal = SIGUSR1;
constexpr int kProbePeriodMs = 3000;

// The server is never destroyed. All durable state is in the keeper, so the process exits without
// running destructors, which makes every exit take the same recovery path as a crash.
class Server {
 public:
  explicit Server(const CommandLine& command_line)
      : command_line_(command_line),
        state_(command_line),
        pid_lock_(command_line.runtime_dir + "/" + kServerLockFile) {}

  // Returns the exit code, or an error if the server cannot start.
  absl::StatusOr<ServerExit> RunUntilExit(bool flush_only) {
    KVKEEP_RETURN_IF_ERROR(InitializeProcess());
    if (!flush_only) {
      KVKEEP_RETURN_IF_ERROR(state_.PreloadConfiguration());
      EventPublisher::InitializeLibrary();
    }

    KeeperClaim claim;
    KVKEEP_RETURN_IF_ERROR(ClaimKeeper(flush_only, claim));
    if (flush_only || claim.is_stopping) return FlushWithoutServing(claim.entries);
    KVKEEP_RETURN_IF_ERROR(StartServing(std::move(claim)));
    return ServeUntilStopped();
  }

 private:
  // Sets up signal handling, the environment and the watchdog. No other thread may exist yet.
  absl::Status InitializeProcess() {
    std::signal(SIGINT, SIG_IGN);   // Ctrl-C also reaches the supervisor, which stops the server.
    std::signal(SIGXFSZ, SIG_IGN);  // A file size limit then fails only the disk tier's writes.
    SetUcxDefaults();
    keeper_socket_file_ = TakeInheritedDescriptor(kKeeperSocketVariable);
    supervisor_checks_format_ = reporter_.AddPage(TakeInheritedDescriptor(kStatusPageVariable));
    KVKEEP_ASSIGN_OR_RETURN(signals_, WatchSignals({SIGTERM, SIGHUP, kRestartSignal}));
    return watchdog_.StartMonitoring(reporter_);
  }
  absl::Status ClaimKeeper(bool flush_only, KeeperClaim& claim) {
    auto keeper = KeeperClient::ClaimKeeper(
        {command_line_.runtime_dir, keeper_socket_file_.get(), !flush_only}, claim);
    // If there is no keeper, or another server has claimed it, this server has nothing to flush.
    if (absl::IsCancelled(keeper.status()) || absl::IsUnavailable(keeper.status())) {
      reporter_.ReportFlushOutcome(FlushOutcome::kComplete);
    }
    KVKEEP_ASSIGN_OR_RETURN(keeper_, std::move(keeper));
    reporter_.AddPage(std::exchange(claim.status_page, Fd()));
    if (flush_only) keeper_->CloseConnection();
    store_ = std::make_unique<ChecksumStore>(*keeper_, claim.entries);
    KVKEEP_RETURN_IF_ERROR(CheckStateFormat(claim.entries));
    store_->DropCorruptEntries(claim.entries);
    pid_lock_.AcquireLock().IgnoreError();  // Only `kvkeep doctor` reads this lock.
    return absl::OkStatus();
  }

  ServerExit FlushWithoutServing(StoreEntries& entries) {
    const PoolDependencies dependencies = {
        .store = store_.get(),
        .drop_log_directory = GetDropLogDirectory(command_line_.runtime_dir)};
    reporter_.ReportFlushOutcome(RecoverAndFlushDiskTiers(entries, dependencies));
    return kKeeperStopped;
  }

  absl::Status StartServing(KeeperClaim claim) {
    KVKEEP_RETURN_IF_ERROR(state_.RecoverPools(claim.entries, *store_));
    KVKEEP_RETURN_IF_ERROR(UpgradeStateFormat());
    std::vector<LocalConnection> local_connections;
    KVKEEP_RETURN_IF_ERROR(state_.RecoverClients(claim.entries, local_connections));
    CreateBackend();
    ApplyCredentials();
    KVKEEP_RETURN_IF_ERROR(StartServices());
    KVKEEP_RETURN_IF_ERROR(StartAccepting(std::move(claim), std::move(local_connections)));
    ReportReady();
    return absl::OkStatus();
  }

  // Revokes the recovered state that the current credentials no longer allow. If the TCP listener
  // failed to open, the credentials are unknown, so nothing is revoked.
  void ApplyCredentials() {
    if (state_.tcp_listener() != nullptr || state_.config().options().listen.address.empty()) {
      RevokeAccess(backend_->admission->credentials(), state_.pools(), state_.clients());
    }
  }

  // Starts the gRPC server and the metrics endpoint.
  absl::Status StartServices() {
    grpc_server_ = std::make_unique<GrpcServer>(*backend_);
    accept_loop_ = std::make_unique<AcceptLoop>(*backend_, *grpc_server_, watchdog_);
    const TcpListener* const tcp = state_.tcp_listener();
    KVKEEP_RETURN_IF_ERROR(grpc_server_->StartServing(tcp != nullptr ? &tcp->files : nullptr));
    MetricsServer* const metrics = state_.metrics_server();
    if (metrics == nullptr) return absl::OkStatus();
    return metrics->StartServing([this] { return RenderMetricsPage(*backend_); });
  }

  absl::Status StartAccepting(KeeperClaim claim, std::vector<LocalConnection> local_connections) {
    TcpListener* const tcp = state_.tcp_listener();
    return accept_loop_->StartLoop({.grpc = std::move(claim.listeners[0]),
                                    .local = std::move(claim.listeners[1]),
                                    .tcp = tcp != nullptr ? std::move(tcp->socket) : Fd(),
                                    .updates = std::move(claim.listener_updates)},
                                   std::move(local_connections));
  }

  // Logs the listeners' addresses and notifies systemd.
  void ReportReady() {
    if (const TcpListener* const tcp = state_.tcp_listener()) {
      LogInfo("listening on %s, %s TLS", tcp->address, tcp->files.has_tls() ? "with" : "without");
    }
    const std::string& metrics_address = backend_->metrics_address;
    LogInfo("serving in %s, with metrics %s", EscapePath(command_line_.runtime_dir),
            metrics_address.empty() ? "off" : "on http://" + metrics_address + "/metrics");
    NotifySystemd("READY=1\nSTATUS=Serving");
  }

  // Raises the state format to kStateFormat, after which a binary that supports only an earlier
  // format cannot recover the state.
  absl::Status UpgradeStateFormat() {
    reporter_.ReportStateFormat(kStateFormat);
    if (store_->checksums_enabled()) return absl::OkStatus();
    if (!supervisor_checks_format_) ArmRollbackGuard();
    return store_->EnableChecksums(EncodeStateFormat(state_.restart_count() + 1));
  }

  void CreateBackend() {
    backend_.emplace(ServiceBackend{.pools = state_.pools(),
                                    .clients = state_.clients(),
                                    .metrics = state_.metrics(),
                                    .runtime_dir = command_line_.runtime_dir,
                                    .start_time = absl::Now(),
                                    .restart_count = state_.restart_count(),
                                    .request_restart = [this] { return RequestRestart(); },
                                    .launch_mutex = launch_mutex_,
                                    .crash_count = state_.crash_count(),
                                    .config_file = command_line_.config_file,
                                    .config_problems = state_.config().problems(),
                                    .peers = state_.peers()});
    if (const MetricsServer* const metrics = state_.metrics_server()) {
      backend_->metrics_address = metrics->address();
    }
    if (const TcpListener* const tcp = state_.tcp_listener()) {
      backend_->admission = std::make_shared<AdmissionController>(tcp->files.credentials);
      backend_->listen_address = tcp->address;
      backend_->listen_tls = tcp->files.has_tls();
    }
  }

  // Validates the installed binary and the configuration, and then signals the main thread to
  // restart. Thread-safe.
  absl::Status RequestRestart() const {
    KVKEEP_RETURN_IF_ERROR(CheckBinarySupportsFormat(command_line_.installed_binary, kStateFormat));
    KVKEEP_RETURN_IF_ERROR(CheckConfiguration(command_line_));
    KVKEEP_RETURN_IF_ERROR(state_.CheckKeeperResponds());
    kill(getpid(), kRestartSignal);
    return absl::OkStatus();
  }

  ServerExit ServeUntilStopped() {
    while (true) {
      std::array<pollfd, 2> poll_fds = {{{keeper_->socket().get(), 0}, {signals_.get(), POLLIN}}};
      poll(poll_fds.data(), poll_fds.size(), kProbePeriodMs);
      if (poll_fds[0].revents != 0) return StopWithKeeper();
      const int signal = poll_fds[1].revents != 0 ? ReadSignal(signals_) : 0;
      if (signal == SIGTERM) return CheckpointForExit(kStoppedBySignal);
      if (signal == kRestartSignal) return CheckpointForExit(kUpgradeRequested);
      if (const absl::Status status = signal == SIGHUP ? RequestRestart() : absl::OkStatus();
          !status.ok()) {
        LogWarning("not restarting: %s", status.message());
      }
      ProbeProgress();
      keeper_->SendDeferredRemovals();
      pid_lock_.AcquireLock().IgnoreError();
    }
  }

  // Acquires each lock that a step needs. If a lock is never released, ProbeProgress blocks until
  // the watchdog kills the process.
  void ProbeProgress() {
    std::vector<std::shared_ptr<Pool>> pools;
    {
      const Watchdog::Scope scope(watchdog_, "locking the pool and client registries");
      pools = state_.pools().ListPools();
      state_.clients().CountClients();
    }
    for (const std::shared_ptr<Pool>& pool : pools) {
      const Watchdog::Scope scope(watchdog_, "locking pool " + pool->info().name());
      pool->GetStatus();  // GetStatus also refreshes the pool's cached status.
    }
    const Watchdog::Scope scope(watchdog_, "a probe of the polling thread");
    grpc_server_->ProbePollingThread();
  }

  FlushOutcome FlushPools() {
    return FlushDiskTiers(state_.pools().ListPools(), [this] { ProbeProgress(); });
  }

  // Waits for the running launches, and blocks later ones until the process exits.
  void BlockLaunches() {
    const Watchdog::Scope scope(watchdog_, "a launch");
    launch_lock_.emplace(&launch_mutex_);
  }

  // Flushes the disk tiers twice. Clients are still served during the first flush, which may be
  // slow. The second flush writes the pages that clients added during the first flush.
  FlushOutcome FlushBeforeExit() {
    const FlushOutcome outcome = FlushPools();
    BlockLaunches();
    const auto has_disk_tier = [](const auto& pool) { return pool->descriptor().disk_pages() > 0; };
    if (!std::ranges::any_of(state_.pools().ListPools(), has_disk_tier)) return outcome;
    // A disconnected client cannot renew its lease, so acquire each client to suspend its lease.
    for (const ClientRegistry::ClientSummary& summary : state_.clients().ListClients()) {
      auto client = state_.clients().AcquireClient(static_cast<uint64_t>(summary.id));
      if (client.ok()) acquired_clients_.push_back(*std::move(client));
    }
    accept_loop_->DisconnectClients();
    return outcome == FlushOutcome::kComplete ? FlushPools() : outcome;
  }

  ServerExit CheckpointForExit(ServerExit reason) {
    if (reason == kStoppedBySignal) {
      reporter_.ReportFlushOutcome(FlushBeforeExit());
    } else {
      LogInfo("restarting with %s", EscapePath(command_line_.installed_binary));
      BlockLaunches();
      absl::SleepFor(absl::Milliseconds(10));  // Lets gRPC send pending responses.
    }
    const std::vector<std::shared_ptr<Pool>> pools = state_.pools().ListPools();
    for (const std::shared_ptr<Pool>& pool : pools) {
      const Watchdog::Scope scope(watchdog_, "saving pool " + pool->info().name());
      if (const absl::Status status = pool->state().CheckpointForShutdown(); !status.ok()) {
        LogWarning("pool %s: %s; its journal will be replayed", pool->info().name(),
                   status.message());
      }
    }
    state_.RecordCleanExit();
    return reason;
  }

  // Stops the server after the keeper has closed its connection. The keeper's entries stay intact,
  // so if the server crashes while stopping, another server can flush the disk tiers.
  ServerExit StopWithKeeper() {
    LogInfo("stopping");
    accept_loop_->DisconnectClients();
    for (const auto& pool : state_.pools().ListPools()) {
      const Watchdog::Scope scope(watchdog_, "shutting down pool " + pool->info().name());
      pool->StopServing();
    }
    reporter_.ReportFlushOutcome(FlushPools());
    return kKeeperStopped;
  }

  const CommandLine& command_line_;
  Fd keeper_socket_file_;
  Fd signals_;
  StatusReporter reporter_;
  Watchdog watchdog_;
  bool supervisor_checks_format_ = false;
  std::unique_ptr<KeeperClient> keeper_;
  std::unique_ptr<ChecksumStore> store_;
  ServerState state_;
  LockFile pid_lock_;
  absl::Mutex launch_mutex_;
  std::optional<absl::MutexLock> launch_lock_;
  std::optional<ServiceBackend> backend_;
  std::unique_ptr<GrpcServer> grpc_server_;
  std::unique_ptr<AcceptLoop> accept_loop_;
  std::vector<std::shared_ptr<RegisteredClient>> acquired_clients_;
};

}  // namespace

void RunServer(const CommandLine& command_line, bool flush_only) {
  Server server(command_line);
  const absl::StatusOr<ServerExit> exit_code = server.RunUntilExit(flush_only);
  if (exit_code.ok()) {
    FlushLog();
    _exit(*exit_code);
  }
  LogExitError("kvkeepd", exit_code.status().message());
  ExitAfterFailedStart();
}

}  // namespace kvkeep
