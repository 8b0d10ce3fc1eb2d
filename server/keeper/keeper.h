// Stores the descriptors and values that must outlive a server, and serves one server at a time. It
// does not parse them and never loads CUDA, so it is unlikely to crash and needs no upgrades. Not
// thread-safe.
#pragma once

#include <poll.h>

#include <array>
#include <memory>
#include <optional>
#include <string>

#include "server/keeper/runtime_dir.h"
#include "server/keeper/status_page.h"
#include "server/keeper/store.h"

namespace kvkeep {

// The keeper adds the following entries to its response to a claim. Release 0.2 adds only
// kListenersEntry.
//
// The gRPC listener and the local listener.
inline constexpr char kListenersEntry[] = "listeners";
// A socket on which both listeners are sent again after a repair of the runtime directory.
inline constexpr char kListenerUpdatesEntry[] = "keeper/listener-updates";
// The descriptor of a StatusPage.
inline constexpr char kStatusPageEntry[] = "keeper/status";
// The entry that is present if the daemon is stopping. The server then flushes the disk tiers and
// exits.
inline constexpr char kStoppingEntry[] = "keeper/stopping";

class Keeper {
 public:
  using PollSet = std::array<pollfd, 2>;

  static absl::StatusOr<std::unique_ptr<Keeper>> StartKeeper(const std::string& runtime_dir);

  const RuntimeDir& runtime_dir() const { return *runtime_dir_; }

  // Returns the descriptors to poll. Pass the polled set to HandlePollEvents.
  PollSet GetPollSet() const;
  void HandlePollEvents(const PollSet& poll_fds);
  // HandleTick must be called every kTickPeriod.
  void HandleTick();
  // Recreates any files that are missing from the runtime directory, and logs a failure.
  void RepairRuntimeDir();

  // Disconnects the server, which then flushes its disk tiers and exits. The entries are retained,
  // so that another server can flush if this one fails.
  void BeginStop();
  // Returns whether a server is connected, or has disconnected but not yet exited.
  bool HasServer() const { return connection_.valid() || server_process_.valid(); }
  // Returns the last server's outcome, or kComplete if there is no pool.
  FlushOutcome GetFlushOutcome() const;

 private:
  void AcceptServer();
  absl::Status ServePacket();
  absl::Status ServeClaim(Fd process);
  absl::Status SendEntry(const std::string& name, const std::string& value,
                         absl::Span<const int> fds) const;
  std::array<int, 2> GetListeners() const;
  void SignalServer(int signal_number) const;
  void CheckServerHeartbeat();
  bool HasSentHeartbeat() const;

  std::unique_ptr<RuntimeDir> runtime_dir_;
  absl::Status last_repair_status_;
  StoreEntries entries_;
  bool is_stopping_ = false;
  bool is_accept_paused_ = false;  // True from a failed accept until the next tick.

  Fd connection_;
  int unclaimed_tick_count_ = 0;
  // The server's pidfd. The next server is accepted only after the server process has exited, which
  // ends its GPU work, or after StatusPage::CheckServerReplaceable has returned true.
  Fd server_process_;
  Fd listener_updates_;
  std::optional<StatusPage> status_page_;
  int missed_heartbeat_count_ = 0;
};

}  // namespace kvkeep
