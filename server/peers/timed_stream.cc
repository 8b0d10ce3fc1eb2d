#include "server/peers/timed_stream.h"

#include "kernels/base/status_macros.h"
#include "kernels/base/thread.h"
#include "proto/cpp/grpc_message.h"

namespace kvkeep {

void TimedStream::RunOperations(const BlockingStream& stream) {
  const absl::MutexLock lock(&mutex_);
  while (close_cause_.ok()) {
    if (!queued_operations_.empty()) {
      const Operation operation = std::move(queued_operations_.front());
      queued_operations_.pop_front();
      const absl::StatusOr<grpc::ByteBuffer> result = PerformOperation(stream, operation);
      if (result.ok() && close_cause_.ok()) results_.push_back(*result);
      continue;
    }
    const absl::Duration period = idle_period_;
    const auto has_changed = [&] {
      mutex_.AssertReaderHeld();
      return !close_cause_.ok() || !queued_operations_.empty() || idle_period_ != period;
    };
    if (mutex_.AwaitWithTimeout(absl::Condition(&has_changed), period)) continue;
    if (idle_action_ == IdleAction::kClose) {
      CloseWithStatus(Unavailable("the stream was idle for %s", absl::FormatDuration(period)));
    } else {
      const grpc::Slice empty;
      PerformOperation(stream, grpc::ByteBuffer(&empty, 1)).IgnoreError();
    }
  }
}

absl::StatusOr<grpc::ByteBuffer> TimedStream::PerformOperation(const BlockingStream& stream,
                                                               const Operation& operation) {
  active_stream_ = &stream;
  mutex_.Unlock();
  grpc::ByteBuffer received;
  const absl::Status status = operation ? stream.write(*operation) : stream.read(received);
  mutex_.Lock();
  active_stream_ = nullptr;
  if (status.ok()) return received;
  CloseWithStatus(status);
  return status;
}

void TimedStream::CloseWithStatus(const absl::Status& cause) {
  if (!close_cause_.ok()) return;
  close_cause_ = cause;
  queued_operations_.clear();
  if (active_stream_ != nullptr) active_stream_->cancel();
}

void TimedStream::CloseStream() {
  const absl::MutexLock lock(&mutex_);
  CloseWithStatus(absl::UnavailableError("the gRPC stream was closed by its local owner"));
}

bool TimedStream::IsClosed() const {
  const absl::MutexLock lock(&mutex_);
  return !close_cause_.ok();
}

void TimedStream::SetIdleAction(IdleAction action, absl::Duration period) {
  const absl::MutexLock lock(&mutex_);
  idle_action_ = action;
  idle_period_ = period;
}

void TimedStream::StartRead() {
  const absl::MutexLock lock(&mutex_);
  if (close_cause_.ok()) queued_operations_.emplace_back();
}

void TimedStream::StartWrite(const grpc::ByteBuffer& message) {
  const absl::MutexLock lock(&mutex_);
  if (close_cause_.ok()) queued_operations_.emplace_back(message);
}

absl::StatusOr<grpc::ByteBuffer> TimedStream::WaitForOldestOperation(absl::Duration timeout,
                                                                     CancelCheck is_cancelled) {
  const auto is_finished = [this] {
    mutex_.AssertReaderHeld();
    return !results_.empty() || !close_cause_.ok();
  };
  const absl::MutexLock lock(&mutex_);
  const absl::Status wait_status =
      WaitUntil(mutex_, is_finished, absl::Now(), timeout, is_cancelled);
  if (absl::IsCancelled(wait_status)) {
    CloseWithStatus(absl::CancelledError("the wait for a stream operation was cancelled"));
  } else if (!wait_status.ok()) {
    CloseWithStatus(
        DeadlineExceeded("the remote end has not responded for %s", absl::FormatDuration(timeout)));
  }
  if (results_.empty()) return close_cause_;
  grpc::ByteBuffer result;
  result.Swap(&results_.front());
  results_.pop_front();
  return result;
}

absl::Status TimedStream::ReadMessage(google::protobuf::Message& message, absl::Duration timeout,
                                      CancelCheck is_cancelled) {
  StartRead();
  KVKEEP_ASSIGN_OR_RETURN(grpc::ByteBuffer bytes, WaitForOldestOperation(timeout, is_cancelled));
  return ParseBoundedMessage(bytes, message);
}

absl::Status TimedStream::WriteMessage(const google::protobuf::Message& message,
                                       absl::Duration timeout, CancelCheck is_cancelled) {
  StartWrite(SerializeToByteBuffer(message));
  return WaitForOldestOperation(timeout, is_cancelled).status();
}

absl::Status RunWithTimedStream(const BlockingStream& blocking_stream,
                                absl::FunctionRef<absl::Status(TimedStream&)> function) {
  TimedStream stream;
  KVKEEP_ASSIGN_OR_RETURN(std::thread thread,
                          StartThread([&] { stream.RunOperations(blocking_stream); }));
  absl::Status status = function(stream);
  stream.CloseStream();
  thread.join();
  return status;
}

}  // namespace kvkeep
