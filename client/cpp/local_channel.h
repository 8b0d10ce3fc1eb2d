// A client's connection to the local socket, which carries file descriptors. Internal; thread-safe.
//
// The client exists as long as this connection does. The connection survives server restarts,
// because the keeper holds its other end.
#pragma once

#include <cstdint>
#include <deque>
#include <memory>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"
#include "absl/types/span.h"
#include "client/cpp/endpoint.h"
#include "client/cpp/interruptible_mutex.h"
#include "kvkeep/v1/local.pb.h"

namespace kvkeep::client {

class LocalChannel : public std::enable_shared_from_this<LocalChannel> {
 public:
  // Connects to the local socket, and opens a client.
  static absl::StatusOr<std::shared_ptr<LocalChannel>> Open(const Endpoint& endpoint,
                                                            Deadline& deadline);
  LocalChannel(Endpoint endpoint, Fd socket)
      : endpoint_(std::move(endpoint)), socket_(std::move(socket)) {}

  uint64_t client_id() const { return client_id_; }
  // Returns kUnavailable if the daemon has released the client or has stopped.
  absl::Status CheckSocketConnected() const;

  // Sends `request`, and returns the descriptors of the response. If an attach request succeeds
  // after `deadline` has expired or been interrupted, its worker is detached in the background.
  absl::StatusOr<std::vector<Fd>> SendRequest(v1::LocalRequest request, v1::LocalResponse& response,
                                              Deadline& deadline);
  // Sends a request that releases a resource. If `deadline` expires or is interrupted first,
  // returns OK, and a background thread retries the request until the daemon responds.
  absl::Status SendCleanupRequest(const v1::LocalRequest& request, Deadline& deadline);

  // Requests that the daemon release the client. Does not block.
  void ShutDownSocket();
  // After ShutDownSocket, blocks until the daemon has released the client.
  absl::Status WaitForHangup(Deadline& deadline);

 private:
  absl::Status MakeDisconnectedError() const;
  absl::StatusOr<std::vector<Fd>> ExchangePackets(v1::LocalRequest& request,
                                                  v1::LocalResponse& response,
                                                  absl::Span<const int> descriptors,
                                                  Deadline& deadline)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(call_mutex_);
  void DiscardStaleResponse(v1::LocalResponse& response) ABSL_EXCLUSIVE_LOCKS_REQUIRED(call_mutex_);
  void EnqueueCleanup(const v1::LocalRequest& request) ABSL_LOCKS_EXCLUDED(mutex_);
  void SendQueuedCleanups() ABSL_LOCKS_EXCLUDED(mutex_);

  const Endpoint endpoint_;
  const Fd socket_;
  uint64_t client_id_ = 0;  // Constant after Open.
  std::atomic<bool> shut_down_ = false;

  // `call_mutex_` is held during each exchange of packets on the socket.
  InterruptibleMutex call_mutex_ ABSL_ACQUIRED_BEFORE(mutex_);
  uint64_t last_request_number_ ABSL_GUARDED_BY(call_mutex_) = 0;

  absl::Mutex mutex_;
  std::deque<v1::LocalRequest> cleanup_queue_ ABSL_GUARDED_BY(mutex_);
  bool thread_running_ ABSL_GUARDED_BY(mutex_) = false;
};

}  // namespace kvkeep::client
