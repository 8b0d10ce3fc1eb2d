// Adds timeouts and cancellation to the reads and writes of a blocking gRPC stream, which itself
// has only one deadline for the whole call.
//
// One thread queues operations and waits for them, and another performs them in RunOperations. A
// write to a full socket can block even after its call is cancelled, so operations own their
// buffers, and the waiting thread can abandon them.
#pragma once

#include <google/protobuf/message.h>
#include <grpcpp/support/byte_buffer.h>

#include <deque>
#include <functional>
#include <optional>

#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"
#include "absl/time/time.h"
#include "server/base/timed_wait.h"

namespace kvkeep {

// The client or server end of a streaming call. `cancel` must be thread-safe and must not block.
struct BlockingStream {
  std::function<absl::Status(grpc::ByteBuffer&)> read;
  std::function<absl::Status(const grpc::ByteBuffer&)> write;
  std::function<void()> cancel;
};

// The first error, timeout or cancellation closes the stream, and becomes the result of every
// incomplete operation. Thread-safe.
class TimedStream {
 public:
  enum class IdleAction { kSendHeartbeat, kClose };

  // Performs queued operations on `stream` until this object is closed.
  void RunOperations(const BlockingStream& stream) ABSL_LOCKS_EXCLUDED(mutex_);
  // Closes the stream, and cancels the call if an operation is in progress.
  void CloseStream() ABSL_LOCKS_EXCLUDED(mutex_);
  bool IsClosed() const ABSL_LOCKS_EXCLUDED(mutex_);
  // Makes RunOperations perform `action` whenever it has been idle for `period`. A heartbeat is an
  // empty message.
  void SetIdleAction(IdleAction action, absl::Duration period) ABSL_LOCKS_EXCLUDED(mutex_);
  void ClearIdleAction() { SetIdleAction(IdleAction::kClose, absl::InfiniteDuration()); }

  void StartRead() ABSL_LOCKS_EXCLUDED(mutex_);
  void StartWrite(const grpc::ByteBuffer& message) ABSL_LOCKS_EXCLUDED(mutex_);
  // Waits for the oldest outstanding operation, and returns its message if it is a read.
  absl::StatusOr<grpc::ByteBuffer> WaitForOldestOperation(absl::Duration timeout,
                                                          CancelCheck is_cancelled)
      ABSL_LOCKS_EXCLUDED(mutex_);

  // ReadMessage and WriteMessage start an operation and wait for it to complete. REQUIRES: no other
  // operation is outstanding.
  absl::Status ReadMessage(google::protobuf::Message& message, absl::Duration timeout,
                           CancelCheck is_cancelled = IsNeverCancelled);
  absl::Status WriteMessage(const google::protobuf::Message& message, absl::Duration timeout,
                            CancelCheck is_cancelled = IsNeverCancelled);

 private:
  // The message to write, or std::nullopt for a read.
  using Operation = std::optional<grpc::ByteBuffer>;

  void CloseWithStatus(const absl::Status& cause) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  // Releases `mutex_` while `operation` is in progress.
  absl::StatusOr<grpc::ByteBuffer> PerformOperation(const BlockingStream& stream,
                                                    const Operation& operation)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  mutable absl::Mutex mutex_;
  std::deque<Operation> queued_operations_ ABSL_GUARDED_BY(mutex_);
  std::deque<grpc::ByteBuffer> results_ ABSL_GUARDED_BY(mutex_);
  // Non-null while an operation is in progress.
  const BlockingStream* active_stream_ ABSL_GUARDED_BY(mutex_) = nullptr;
  absl::Status close_cause_ ABSL_GUARDED_BY(mutex_);  // OK while the stream is open.
  IdleAction idle_action_ ABSL_GUARDED_BY(mutex_) = IdleAction::kClose;
  absl::Duration idle_period_ ABSL_GUARDED_BY(mutex_) = absl::InfiniteDuration();
};

// Calls `function` with a TimedStream whose operations another thread performs on
// `blocking_stream`. That thread is joined after `function` has returned, so a blocked write does
// not delay `function`.
absl::Status RunWithTimedStream(const BlockingStream& blocking_stream,
                                absl::FunctionRef<absl::Status(TimedStream&)> function);

}  // namespace kvkeep
