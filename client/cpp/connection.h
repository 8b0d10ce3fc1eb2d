// A client's two Unix sockets to the daemon, or its TCP connection. Internal; thread-safe.
//
// If the server is replaced during a call, the call waits for the new server and retries, unless a
// retry could apply it twice. Every call has a timeout, and an InterruptScope can end it sooner.
#pragma once

#include <atomic>
#include <cstdint>
#include <memory>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"
#include "absl/time/time.h"
#include "client/cpp/endpoint.h"
#include "client/cpp/interruptible_mutex.h"
#include "client/cpp/rpc_call.h"
#include "client/cpp/rpc_methods.h"
#include "kernels/base/status_macros.h"
#include "kvkeep/v1/local.pb.h"

namespace kvkeep::client {

class Lease;
class LocalChannel;

class Connection {
 public:
  // `is_first` is true for the first response of a stream, which restarts with each new server.
  using ReadResponseHandler =
      absl::FunctionRef<absl::Status(const v1::ReadSequenceResponse&, bool is_first)>;
  // Returns false if the stream accepts no more messages.
  using WriteMessageSender = absl::FunctionRef<bool(const v1::WriteSequenceRequest&)>;

  static absl::StatusOr<std::shared_ptr<Connection>> Open(const ConnectOptions& options);
  // Returns whether Open has ever succeeded in this process, whose forked children cannot connect.
  static bool HasProcessConnected();

  // Returns the client's id. The first call registers the client with the daemon; administrative
  // RPCs do not require registration.
  absl::StatusOr<uint64_t> GetOrOpenClient();
  // Blocks until the daemon has released the client, or the timeout expires. Later calls fail.
  void CloseClient();

  // Returns whether this process was forked after a connection had been opened.
  bool is_in_forked_child() const;
  bool remote() const { return endpoint_.remote(); }
  const Endpoint& endpoint() const { return endpoint_; }
  absl::Duration timeout() const { return timeout_; }

  // Returns kFailedPrecondition after CloseClient, and in a forked child.
  absl::Status CheckConnectionUsable() const;
  // Like CheckConnectionUsable, but also returns kUnavailable if the daemon has closed the local
  // socket.
  absl::Status CheckConnectionAlive() const;
  // Returns kFailedPrecondition for a TCP connection, which cannot share memory.
  absl::Status CheckLocalConnection() const;

  // Calls a unary method. `server_wait` is the time for which the request instructs the server to
  // wait, and extends the timeout.
  template <typename Request, typename Response>
  absl::StatusOr<Response> CallRpc(const RpcMethod<Request, Response>& method,
                                   const Request& request,
                                   absl::Duration server_wait = absl::ZeroDuration()) {
    Response response;
    KVKEEP_RETURN_IF_ERROR(
        CallUnaryRpc(method.path, method.policy, server_wait, request, response));
    return response;
  }

  // Calls ReadSequence, and passes each response to `handle_response`.
  absl::Status ReadSequence(const v1::ReadSequenceRequest& request,
                            ReadResponseHandler handle_response);
  // Calls WriteSequence with the messages of `send_messages`, without retrying. After a timeout or
  // an interruption the daemon may still commit the rows, and `abandoned_call` is set to the call.
  absl::Status WriteSequence(absl::FunctionRef<absl::Status(WriteMessageSender)> send_messages,
                             RpcCall::Ptr& abandoned_call);

  // Returns an idle Schedule stream, or opens one. Each message in flight has its own stream, so
  // that a slow message does not delay another pool. If `failed_link` is not null, the stream uses
  // a different link.
  absl::StatusOr<RpcCall::Ptr> TakeScheduleStream(const RpcCall::Link& failed_link,
                                                  Deadline& deadline)
      ABSL_LOCKS_EXCLUDED(streams_mutex_);
  // Makes a stream with no message in flight available to TakeScheduleStream.
  void ReturnScheduleStream(RpcCall::Ptr stream) ABSL_LOCKS_EXCLUDED(streams_mutex_);
  uint64_t AllocateMessageNumber() { return ++last_message_number_; }

  // Sends a request on the local socket, and returns the descriptors of the response. Requires a
  // prior GetOrOpenClient. A detach or free_buffer request that times out returns OK, and completes
  // in the background.
  absl::StatusOr<std::vector<Fd>> SendLocalRequest(v1::LocalRequest request,
                                                   v1::LocalResponse& response);

  // Returns the current link. Reconnects first if it is `failed_link`, or its server has exited.
  absl::StatusOr<RpcCall::Link> GetLink(const RpcCall::Link& failed_link, Deadline& deadline)
      ABSL_LOCKS_EXCLUDED(streams_mutex_);
  // Returns the error for a call whose attempts all failed with kUnavailable.
  absl::Status MakeServerLostError() const;

 private:
  Connection(Endpoint endpoint, const ConnectOptions& options);
  ~Connection();

  absl::Status OpenFirstLink();
  absl::StatusOr<RpcCall::Link> DialTcp(Deadline& deadline) const;
  // Calls `call_rpc` up to `max_attempts` times, with a new link after each kUnavailable.
  absl::Status CallWithRetries(Deadline& deadline, int max_attempts,
                               absl::FunctionRef<absl::Status(const RpcCall::Link&)> call_rpc);
  absl::Status CallUnaryRpc(const char* path, RpcPolicy policy, absl::Duration server_wait,
                            const RpcCall::Message& request, RpcCall::Message& response);
  absl::Status OpenLease(Deadline& deadline) ABSL_EXCLUSIVE_LOCKS_REQUIRED(open_mutex_);

  const Endpoint endpoint_;
  const absl::Duration lease_duration_;
  const absl::Duration timeout_;
  std::atomic<bool> closed_ = false;
  std::atomic<uint64_t> last_message_number_ = 0;

  InterruptibleMutex open_mutex_ ABSL_ACQUIRED_BEFORE(link_mutex_);
  std::unique_ptr<Lease> lease_ ABSL_GUARDED_BY(open_mutex_);  // Null unless the client uses TCP.
  // `local_channel_` is set once under `open_mutex_`, before `client_id_`. A thread that has read a
  // nonzero `client_id_` may use the channel without a lock.
  std::shared_ptr<LocalChannel> local_channel_;
  std::atomic<uint64_t> client_id_ = 0;

  InterruptibleMutex link_mutex_ ABSL_ACQUIRED_BEFORE(streams_mutex_);
  RpcCall::Link link_ ABSL_GUARDED_BY(link_mutex_);

  absl::Mutex streams_mutex_;
  std::vector<RpcCall::Ptr> idle_streams_ ABSL_GUARDED_BY(streams_mutex_);
};

}  // namespace kvkeep::client
