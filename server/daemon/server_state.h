// The state that a server builds from the keeper's entries and from its configuration before it
// starts serving.
#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "server/config/configuration.h"
#include "server/daemon/tcp_listener.h"
#include "server/keeper/store.h"
#include "server/peers/peer_network.h"
#include "server/registry/client_registry.h"
#include "server/rpc/metrics.h"
#include "server/rpc/metrics_server.h"

namespace kvkeep {

// Call PreloadConfiguration, RecoverPools and RecoverClients once each, in that order. If one of
// them fails, the process must exit.
class ServerState {
 public:
  explicit ServerState(const CommandLine& command_line) : command_line_(command_line) {}

  // Reads the configuration file and opens its devices. Opening devices is slow, so it precedes the
  // claim of the keeper, while the previous server may still be serving.
  absl::Status PreloadConfiguration();
  // Selects the configuration, opens the listeners and recovers the pools from `entries`, which are
  // the contents of `store`. Everything that it writes is readable in the entries' state format.
  absl::Status RecoverPools(StoreEntries& entries, Store& store);
  // Creates the declared pools, which may be slow, and then recovers the clients, which starts
  // their leases.
  absl::Status RecoverClients(StoreEntries& entries,
                              std::vector<LocalConnection>& local_connections);
  // Returns an error if the keeper does not respond, because the server could then not be replaced.
  absl::Status CheckKeeperResponds() const;
  // Records in the keeper that this server did not crash.
  void RecordCleanExit();

  const Configuration& config() const { return config_; }
  int32_t restart_count() const { return restart_count_; }
  int32_t crash_count() const { return crash_count_; }
  Metrics& metrics() { return metrics_; }
  PoolRegistry& pools() { return *pools_; }
  ClientRegistry& clients() { return *clients_; }
  PeerNetwork* peers() { return peers_.get(); }
  // tcp_listener() and metrics_server() return null if the respective listener is disabled.
  TcpListener* tcp_listener() { return tcp_listener_ ? &*tcp_listener_ : nullptr; }
  MetricsServer* metrics_server() { return metrics_server_.get(); }

 private:
  using ExecutorList = std::vector<std::unique_ptr<DeviceExecutor>>;

  absl::Status SelectConfiguration(StoreEntries& entries);
  absl::Status OpenListeners(StoreEntries& entries);
  absl::Status StartPeers();
  absl::Status CreateDeclaredPools(StoreEntries& entries);
  // Returns `status` if a failed start loses no state: in a new daemon, or with an edited
  // configuration that the next server would revert. Otherwise adds `status`, prefixed with
  // `consequence`, to the configuration's problems(), and returns OK.
  absl::Status DowngradeErrorInRecovery(const absl::Status& status, const char* consequence);

  const CommandLine& command_line_;
  absl::StatusOr<Configuration> preloaded_config_;
  absl::StatusOr<ExecutorList> executors_;
  Store* store_ = nullptr;
  int32_t restart_count_ = 0;
  int32_t crash_count_ = 0;
  Configuration config_;
  std::optional<TcpListener> tcp_listener_;
  std::unique_ptr<MetricsServer> metrics_server_;
  Metrics metrics_;
  std::unique_ptr<PeerNetwork> peers_;
  std::unique_ptr<PoolRegistry> pools_;
  std::unique_ptr<ClientRegistry> clients_;
};

}  // namespace kvkeep
