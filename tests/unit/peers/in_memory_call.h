// A bidirectional streaming call without a network.
#pragma once

#include <array>
#include <deque>
#include <memory>
#include <thread>

#include "absl/synchronization/mutex.h"
#include "server/peers/timed_stream.h"

namespace kvkeep {

// Connects two TimedStreams, and performs the operations of each on its own thread. Thread-safe.
class InMemoryCall {
 public:
  InMemoryCall();
  ~InMemoryCall();

  const std::shared_ptr<TimedStream>& client() const { return streams_[0]; }
  const std::shared_ptr<TimedStream>& server() const { return streams_[1]; }

  // Inverts the last byte of the server's message with the zero-based `message_index`.
  void CorruptServerMessage(int message_index) ABSL_LOCKS_EXCLUDED(mutex_);

 private:
  // `end` is 0 for the client and 1 for the server.
  absl::Status ReadMessage(int end, grpc::ByteBuffer& message) ABSL_LOCKS_EXCLUDED(mutex_);
  absl::Status WriteMessage(int end, const grpc::ByteBuffer& message) ABSL_LOCKS_EXCLUDED(mutex_);
  void CancelCall() ABSL_LOCKS_EXCLUDED(mutex_);

  const std::array<std::shared_ptr<TimedStream>, 2> streams_ = {std::make_shared<TimedStream>(),
                                                                std::make_shared<TimedStream>()};
  absl::Mutex mutex_;
  // The unread messages, indexed by the end that reads them.
  std::array<std::deque<std::string>, 2> queues_ ABSL_GUARDED_BY(mutex_);
  int server_message_count_ ABSL_GUARDED_BY(mutex_) = 0;
  int corrupt_message_index_ ABSL_GUARDED_BY(mutex_) = -1;
  bool is_cancelled_ ABSL_GUARDED_BY(mutex_) = false;
  std::array<std::jthread, 2> threads_;
};

}  // namespace kvkeep
