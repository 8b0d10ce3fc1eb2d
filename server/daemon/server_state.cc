#include "server/daemon/server_state.h"

#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "kernels/base/call_with_timeout.h"
#include "server/base/log.h"
#include "server/daemon/declared_pools.h"
#include "server/keeper/state_format.h"
#include "server/tiers/drop_log.h"

namespace kvkeep {
namespace {

// The keeper entry that exists from a server's start until its clean exit, so that the next server
// can detect a crash.
constexpr char kRunningEntry[] = "running";
constexpr char kCrashesEntry[] = "crashes";  // The crash count, as decimal text.

absl::StatusOr<std::vector<std::unique_ptr<DeviceExecutor>>> OpenDevices(
    const ServerOptions& options) {
  std::vector<std::unique_ptr<DeviceExecutor>> executors;
  for (const DeviceId id : options.devices) {
    absl::StatusOr<std::unique_ptr<DeviceExecutor>> executor = DeviceExecutor::Create(id);
    if (!executor.ok()) {
      return FailedPrecondition("cannot use %s: %s; to run without a GPU, pass --device cpu",
                                GetName(id), executor.status().message());
    }
    LogInfo("using %s (%s)", GetName(id), (*executor)->device().product_name());
    executors.push_back(*std::move(executor));
  }
  return executors;
}

}  // namespace

absl::Status ServerState::PreloadConfiguration() {
  preloaded_config_ = Configuration::LoadFile(command_line_);
  executors_ = preloaded_config_.ok() ? OpenDevices(preloaded_config_->options())
                                      : preloaded_config_.status();
  // An error in the configuration file is not fatal yet, because the keeper may have a
  // last-known-good configuration.
  return command_line_.config_file.empty() ? executors_.status() : absl::OkStatus();
}

absl::Status ServerState::RecoverPools(StoreEntries& entries, Store& store) {
  store_ = &store;
  KVKEEP_ASSIGN_OR_RETURN(restart_count_, AdoptStateFormat(entries, store));
  KVKEEP_RETURN_IF_ERROR(SelectConfiguration(entries));
  KVKEEP_RETURN_IF_ERROR(OpenListeners(entries));
  KVKEEP_RETURN_IF_ERROR(StartPeers());
  PoolDependencies dependencies = {
      .store = &store,
      .peers = peers_.get(),
      .drop_log_directory = GetDropLogDirectory(command_line_.runtime_dir)};
  for (const auto& executor : *executors_) dependencies.executors.push_back(executor.get());
  pools_ = std::make_unique<PoolRegistry>(dependencies);
  return pools_->RecoverPools(entries, command_line_.after_crash);
}

absl::Status ServerState::SelectConfiguration(StoreEntries& entries) {
  const bool crashed = entries.contains(kRunningEntry);
  if (!absl::SimpleAtoi(entries[kCrashesEntry].value, &crash_count_)) crash_count_ = 0;
  crash_count_ += crashed;
  KVKEEP_RETURN_IF_ERROR(store_->PutEntry(kCrashesEntry, std::to_string(crash_count_), {}));
  KVKEEP_RETURN_IF_ERROR(store_->PutEntry(kRunningEntry, "", {}));
  KVKEEP_ASSIGN_OR_RETURN(
      config_, Configuration::SelectConfiguration(command_line_, preloaded_config_, crashed,
                                                  entries, *store_));
  if (!preloaded_config_.ok() ||
      preloaded_config_->options().devices != config_.options().devices) {
    executors_ = OpenDevices(config_.options());
  }
  return executors_.status();
}

absl::Status ServerState::OpenListeners(StoreEntries& entries) {
  const ServerOptions& options = config_.options();
  auto tcp_listener = TcpListener::Open(options.listen, entries, *store_);
  KVKEEP_RETURN_IF_ERROR(
      DowngradeErrorInRecovery(tcp_listener.status(), "this server has no TCP listener"));
  if (tcp_listener.ok()) tcp_listener_ = *std::move(tcp_listener);
  if (options.metrics_address.empty()) return absl::OkStatus();
  metrics_server_ = std::make_unique<MetricsServer>(options.metrics_address);
  return DowngradeErrorInRecovery(metrics_server_->BindListener(),
                                  "this server started without metrics, and retries every second");
}

absl::Status ServerState::StartPeers() {
  const auto count_bytes = [this](const Pool& pool, int64_t bytes) {
    metrics_.GetPoolMetrics(pool.info().id())->peer.inbound += bytes;
  };
  KVKEEP_ASSIGN_OR_RETURN(peers_, PeerNetwork::Create(config_.options().peers, count_bytes));
  // A network interface that is down, or a partially edited file, must not block a recovery.
  const absl::Status status = CallWithTimeout(
      "checking the peers' files and interface", 2 * kFileReadTimeout,
      [peers = peers_.get()] { return ExtractStatus(peers->CheckPeerConfiguration()); });
  if (status.ok() || restart_count_ == 0) return status;
  LogWarning("%s; until that is fixed, every fetch from a peer is a cache miss", status.message());
  return absl::OkStatus();
}

absl::Status ServerState::DowngradeErrorInRecovery(const absl::Status& status,
                                                   const char* consequence) {
  if (status.ok() || restart_count_ == 0 || config_.has_fallback()) return status;
  config_.AddProblem(absl::StrCat(consequence, ": ", status.message()));
  return absl::OkStatus();
}

absl::Status ServerState::CreateDeclaredPools(StoreEntries& entries) {
  if (!config_.has_file()) return absl::OkStatus();
  // An error in a declared pool is fatal only for a new daemon, which has no state to lose.
  const bool is_new_daemon = !config_.has_last_good_config() && pools_->ListPools().empty();
  for (const absl::Status& error :
       EnsureDeclaredPools(config_.declared_pools(), *pools_, entries)) {
    if (is_new_daemon) return error;
    config_.AddProblem(std::string(error.message()));
  }
  config_.SaveLastKnownGoodConfig(*store_);
  return absl::OkStatus();
}
absl::Status ServerState::RecoverClients(StoreEntries& entries,
                                         std::vector<LocalConnection>& local_connections) {
  KVKEEP_RETURN_IF_ERROR(CreateDeclaredPools(entries));
  clients_ = std::make_unique<ClientRegistry>(*pools_);
  local_connections = clients_->RecoverClients(entries);
  return absl::OkStatus();
}

absl::Status ServerState::CheckKeeperResponds() const {
  return store_->PutEntry(kCrashesEntry, std::to_string(crash_count_),
                          {});  // The value is unchanged.
}

void ServerState::RecordCleanExit() { store_->RemoveEntry(kRunningEntry); }

}  // namespace kvkeep
