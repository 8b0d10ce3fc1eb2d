// The server's connection to the keeper. Thread-safe.
//
// At most one request is outstanding. Every keeper applies that request before it serves another
// server, even if the sender has terminated, so a request that has been sent counts as applied.
#pragma once

#include <deque>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "absl/synchronization/mutex.h"
#include "absl/time/time.h"
#include "kvkeep/v1/stored.pb.h"
#include "server/keeper/store.h"

namespace kvkeep {

// The keeper's response to a claim. keeper.h documents the entries from which the fields other than
// `entries` are read.
struct KeeperClaim {
  StoreEntries entries;  // The entries that previous servers stored.
  std::vector<Fd> listeners;
  Fd listener_updates;
  Fd status_page;
  bool is_stopping = false;
};

class KeeperClient final : public Store {
 public:
  static constexpr absl::Duration kResponseTimeout = absl::Seconds(5);

  struct ClaimOptions {
    std::string runtime_dir;
    // An O_PATH descriptor of the keeper's socket, which is tried before the path, or -1.
    int socket_file = -1;
    // Whether to wait as a standby while the keeper serves another server.
    bool is_standby = true;
  };

  // Waits until any previous server has terminated, and fills `claim`. Returns kCancelled if the
  // keeper has not responded within 3 s and either `is_standby` is false or SIGTERM is pending.
  // REQUIRES: SIGTERM is blocked.
  static absl::StatusOr<std::unique_ptr<KeeperClient>> ClaimKeeper(const ClaimOptions& options,
                                                                   KeeperClaim& claim);

  // The socket reports POLLHUP when the keeper is stopping or has exited.
  const Fd& socket() const { return socket_; }

  // Returns kFailedPrecondition if the keeper does not respond, and kResourceExhausted if the entry
  // would use reserved descriptors of this process or of the keeper.
  absl::Status PutEntry(const std::string& name, const std::string& value,
                        absl::Span<const int> fds) override ABSL_LOCKS_EXCLUDED(mutex_);
  void RemoveEntry(const std::string& name) override ABSL_LOCKS_EXCLUDED(mutex_);

  // Sends the deferred removals if the keeper is responding again.
  void SendDeferredRemovals() ABSL_LOCKS_EXCLUDED(mutex_);
  // Makes every later PutEntry fail, and leaves the keeper's entries unchanged.
  void CloseConnection();

 private:
  using Kind = v1::KeeperPacket::Kind;

  absl::Status SendRequest(Kind kind, const std::string& name, const std::string& value,
                           absl::Span<const int> fds) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  // After kDeadlineExceeded, the request remains outstanding.
  absl::Status ReceiveResponse(absl::Duration timeout) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  // Waits up to `timeout` for the response to a request that timed out, and then sends the deferred
  // removals.
  absl::Status FlushPendingRequests(absl::Duration timeout) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  absl::Status SendPut(const std::string& name, const std::string& value, absl::Span<const int> fds,
                       absl::Duration late_response_timeout) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  Fd socket_;
  absl::Mutex mutex_;
  std::optional<Kind> pending_request_kind_ ABSL_GUARDED_BY(mutex_);
  std::deque<std::string> deferred_removals_ ABSL_GUARDED_BY(mutex_);
  std::map<std::string, size_t> descriptor_counts_ ABSL_GUARDED_BY(mutex_);  // Keyed by entry name.
};

}  // namespace kvkeep
