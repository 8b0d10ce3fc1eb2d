#include "server/rpc/schedule_stream.h"

#include "absl/time/clock.h"
#include "proto/cpp/conversions.h"
#include "proto/cpp/grpc_message.h"
#include "server/rpc/polling_thread_pool.h"

namespace kvkeep {
namespace {

// A request larger than kMaxInlineRequestBytes is parsed and executed only after polling has been
// handed off.
constexpr size_t kMaxInlineRequestBytes = 64 << 10;
// If a stream's request takes longer than kMaxInlineRequestTime, its next request is expected to be
// slow too.
constexpr absl::Duration kMaxInlineRequestTime = absl::Milliseconds(1);

// One Schedule call. It has one pending gRPC operation at a time, whose tag is the stream itself:
//   accept -> read -> write -> read -> ... -> finish
// Only the thread that dequeued the tag accesses the stream, so it needs no lock, and a client that
// stops reading blocks only its own stream. The stream deletes itself after its last operation.
class ScheduleStream {
 public:
  // Creates the stream for the next Schedule call.
  static void AcceptNextCall(SchedulerService& service, grpc::ServerCompletionQueue& queue,
                             PollingThreadPool& threads) {
    auto* const stream = new ScheduleStream(service, queue, threads);
    service.AcceptStream(stream->context_, stream->stream_, queue, stream);
  }

  bool is_reading() const { return operation_ == Operation::kRead; }

  // Executes the request that was just read, and starts writing its response. Returns whether the
  // calling thread is still the poller.
  bool HandleRequest() {
    const bool is_large = request_bytes_.Length() > kMaxInlineRequestBytes;
    absl::Status status =
        is_large ? absl::OkStatus() : ParseBoundedMessage(request_bytes_, request_);
    bool may_block = !is_large && status.ok() && service_.MayBlock(request_);
    absl::Status handoff_status;
    bool is_poller = true;
    if (is_large || may_block || was_last_request_slow_ || threads_.HasBlockedTask()) {
      handoff_status = threads_.HandOffPolling();
      is_poller = !handoff_status.ok();
    }

    const uint32_t task_epoch = is_poller ? threads_.BeginMonitoredTask() : 0;
    const absl::Time start_time = absl::Now();
    if (is_large) {
      status = ParseBoundedMessage(request_bytes_, request_);
      may_block = is_poller && status.ok() && service_.MayBlock(request_);
    }
    if (!status.ok()) {
      RejectRequest(status, /*number=*/0, response_);
    } else if (is_poller && may_block) {
      // The handoff failed, and blocking the only poller would stall every stream.
      RejectRequest(handoff_status, request_.number(), response_);
    } else {
      service_.HandleScheduleRequest(**permit_, request_, response_);
    }
    if (is_large) v1::ScheduleRequest().Swap(&request_);  // Clear() would keep the memory.
    was_last_request_slow_ = absl::Now() - start_time > kMaxInlineRequestTime;
    is_poller = is_poller && threads_.EndMonitoredTask(task_epoch);

    operation_ = Operation::kWrite;
    stream_.Write(SerializeToByteBuffer(response_), this);  // Another thread may now own `this`.
    return is_poller;
  }

  // Handles the completion of any operation except a successful read. `ok` is the operation's
  // result.
  void StartNextOperation(bool ok) {
    if (operation_ == Operation::kFinish || (operation_ == Operation::kAccept && !ok)) {
      delete this;
      return;
    }
    if (operation_ == Operation::kAccept) {
      AcceptNextCall(service_, queue_, threads_);
      permit_ = service_.AdmitStream(context_);
    }
    if (ok && permit_.ok()) {
      operation_ = Operation::kRead;
      stream_.Read(&request_bytes_, this);
    } else {
      operation_ = Operation::kFinish;
      stream_.Finish(ToGrpcStatus(permit_.status()), this);
    }
  }

 private:
  enum class Operation : uint8_t { kAccept, kRead, kWrite, kFinish };

  ScheduleStream(SchedulerService& service, grpc::ServerCompletionQueue& queue,
                 PollingThreadPool& threads)
      : service_(service), queue_(queue), threads_(threads) {}

  SchedulerService& service_;
  grpc::ServerCompletionQueue& queue_;
  PollingThreadPool& threads_;
  grpc::ServerContext context_;
  SchedulerService::AsyncStream stream_{&context_};
  Operation operation_ = Operation::kAccept;
  absl::StatusOr<AdmissionController::CallPermit> permit_;
  grpc::ByteBuffer request_bytes_;
  v1::ScheduleRequest request_;
  v1::ScheduleResponse response_;
  bool was_last_request_slow_ = false;
};

}  // namespace

void ServeScheduleStreams(SchedulerService& service, grpc::ServerCompletionQueue& queue,
                          const std::function<void()>& on_probe) {
  PollingThreadPool threads;
  ScheduleStream::AcceptNextCall(service, queue, threads);
  threads.RunMonitor([&] {
    void* tag = nullptr;
    bool ok = false;
    for (bool is_poller = true; is_poller && queue.Next(&tag, &ok);) {
      auto* const stream = static_cast<ScheduleStream*>(tag);
      if (stream == nullptr) {
        on_probe();
      } else if (ok && stream->is_reading()) {
        is_poller = stream->HandleRequest();
      } else {
        stream->StartNextOperation(ok);
      }
    }
  });
}

}  // namespace kvkeep
