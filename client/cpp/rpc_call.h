// One gRPC call. Internal; not thread-safe.
//
// As in gRPC's blocking API, the waiting thread performs the call's I/O. Unlike in that API, a wait
// can time out or be interrupted, and any thread can resume the wait later.
#pragma once

#include <google/protobuf/message_lite.h>
#include <grpcpp/client_context.h>
#include <grpcpp/completion_queue.h>
#include <grpcpp/impl/codegen/proto_utils.h>
#include <grpcpp/support/async_stream.h>
#include <grpcpp/support/async_unary_call.h>
#include <grpcpp/support/byte_buffer.h>

#include <cstdint>
#include <memory>

#include "client/cpp/deadline.h"
#include "client/cpp/endpoint.h"

namespace kvkeep::client {

class RpcCall {
 public:
  using Message = google::protobuf::MessageLite;
  using Link = std::shared_ptr<ServerLink>;

  // Cancels the call if it has not finished, without waiting for the daemon.
  struct Deleter {
    void operator()(RpcCall* call) const;
  };
  using Ptr = std::unique_ptr<RpcCall, Deleter>;

  // StartUnaryCall and StartStream call the method `path`, "/SERVICE/METHOD". `endpoint` must
  // outlive all waits. Requests are serialized before StartUnaryCall and StartWrite return.
  static Ptr StartUnaryCall(const Endpoint& endpoint, Link link, const char* path,
                            const Message& request);
  static Ptr StartStream(const Endpoint& endpoint, Link link, const char* path);

  // A stream can start one write and one read between two calls of WaitForCompletion.
  void StartWrite(const Message& request, bool is_last = false);
  void StartRead();
  // Makes WaitForCompletion half-close the stream, then receive any last response and the status.
  void RequestFinish();

  // Blocks until all started operations have completed or, if an operation failed, until the call
  // has finished. Returns only errors of `deadline`, after which the wait may be repeated.
  absl::Status WaitForCompletion(Deadline& deadline);

  bool finished() const { return state_ == State::kFinishing && pending_count_ == 0; }
  // Returns the call's final status. Requires finished().
  absl::Status GetStatus() const;
  // Parses and consumes the most recent response.
  absl::Status ParseResponse(Message& response);
  const Link& link() const { return link_; }

 private:
  enum class State : uint8_t { kOpen, kClosing, kFailed, kFinishing };

  RpcCall(const Endpoint& endpoint, Link link);
  ~RpcCall() = default;

  // Increments the number of pending operations, and returns the completion queue tag.
  void* AddOperation();
  // Returns whether an operation completed within `timeout`.
  bool PollQueue(absl::Duration timeout);
  absl::Status WaitForOperations(Deadline& deadline);
  // A terminated server that cannot exit, because a thread is in uninterruptible I/O, keeps its
  // sockets open. If another server has started since the link's `first_seen_time`,
  // ShutDownLinkIfStale shuts the link down, so that its calls fail with kUnavailable.
  absl::Status ShutDownLinkIfStale(Deadline& deadline);

  const Endpoint& endpoint_;
  Link link_;
  grpc::CompletionQueue queue_;
  grpc::ClientContext context_;
  std::unique_ptr<grpc::ClientAsyncResponseReader<grpc::ByteBuffer>> unary_;
  std::unique_ptr<grpc::ClientAsyncReaderWriter<Message, grpc::ByteBuffer>> stream_;
  grpc::ByteBuffer response_;
  grpc::Status status_;
  State state_ = State::kOpen;
  int pending_count_ = 0;
};

// Returns whether `status` means that the daemon rejected the caller, as opposed to a lost server.
bool IsRejection(const absl::Status& status);

}  // namespace kvkeep::client
