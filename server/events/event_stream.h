// The ZMQ sockets of one event stream: a live socket and an optional replay socket. Not
// thread-safe.
#pragma once

#include <cstdint>
#include <deque>
#include <memory>
#include <string>
#include <zmq.hpp>

#include "absl/status/statusor.h"
#include "absl/time/time.h"

namespace kvkeep::events {

struct StreamOptions {
  std::string endpoint;
  std::string replay_endpoint;  // An empty string disables the replay socket.
  std::string topic;
  // The limits of the replay history.
  size_t max_history_batches = 10'000;
  size_t max_history_bytes = 64 << 20;
};

// Except for Open, the methods throw zmq::error_t if libzmq fails.
class EventStream {
 public:
  // Validates the syntax of the endpoints.
  static absl::Status CheckOptions(const StreamOptions& options);
  // Binds or connects the sockets. Never replaces a regular file or a socket that is in use.
  static absl::StatusOr<std::unique_ptr<EventStream>> Open(const StreamOptions& options);
  // Returns once the queued batches are sent or have timed out, and the addresses are released.
  ~EventStream();

  // Assigns the next sequence number to `batch` and queues it. A subscriber with a full queue does
  // not receive `batch`.
  void SendBatch(const std::string& batch);
  // Waits up to `timeout` for a subscriber or for `descriptor` to become readable, and serves the
  // subscriber. Returns true if a subscriber is new, or requested batches that are no longer in the
  // history.
  bool ServeSubscribers(int descriptor, absl::Duration timeout);
  // Discards the history, and continues from a sequence number above those of any previous stream:
  // the Unix time in microseconds.
  void ResetSequenceNumberFromClock();
  // Replaces each batch of the history with `empty_batch`.
  void RedactHistory(const std::string& empty_batch);

  // Returns whether the file of an ipc:// endpoint was removed, so that no new subscriber can
  // connect.
  bool HasLostSocketFile() const;
  bool has_served_replay() const { return has_served_replay_; }

 private:
  EventStream(zmq::context_t& context, StreamOptions options);

  bool ServeReplayRequest();
  void SendFrames(zmq::socket_t& socket, uint64_t sequence_number, zmq::message_t& batch) const;

  const StreamOptions options_;
  zmq::socket_t live_socket_;
  zmq::socket_t replay_socket_;
  // Each monitor receives one message, when libzmq has destroyed the socket that it monitors.
  zmq::socket_t live_monitor_;
  zmq::socket_t replay_monitor_;
  uint64_t first_number_ = 0;  // The sequence number of the oldest batch in `history_`.
  std::deque<zmq::message_t> history_;
  size_t history_bytes_ = 0;
  bool has_served_replay_ = false;
};

}  // namespace kvkeep::events
