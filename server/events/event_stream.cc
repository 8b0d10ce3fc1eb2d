#include "server/events/event_stream.h"

#include <endian.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/un.h>
#include <unistd.h>

#include <array>
#include <cstring>
#include <zmq_addon.hpp>

#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/strip.h"
#include "absl/time/clock.h"
#include "kernels/base/fd.h"
#include "kernels/base/quote.h"
#include "kernels/base/status_macros.h"
#include "server/events/zmq_context.h"

namespace kvkeep::events {
namespace {

constexpr auto kSendMore = zmq::send_flags::sndmore | zmq::send_flags::dontwait;
constexpr uint64_t kEndOfReplay = UINT64_MAX;
constexpr int kLingerMs = 100;
constexpr int64_t kMaxRequestBytes = 4096;

absl::Status AnnotateEndpointError(const std::string& endpoint, const absl::Status& status) {
  if (status.ok()) return status;
  return AnnotateStatus(status, "cannot publish events at " + Quote(endpoint));
}

absl::Status CheckEndpoint(absl::string_view endpoint) {
  absl::ConsumePrefix(&endpoint, "@");
  const bool is_ipc = absl::ConsumePrefix(&endpoint, "ipc://");
  const absl::string_view port = endpoint.substr(endpoint.rfind(':') + 1);
  uint32_t port_number = 0;  // libzmq would reduce the port modulo 65536.
  const bool has_port =
      port == "*" || (absl::SimpleAtoi(port, &port_number) && port_number <= UINT16_MAX);
  if (absl::StrContains(endpoint, '\0') ||
      !(is_ipc || (absl::StartsWith(endpoint, "tcp://") && has_port))) {
    return absl::InvalidArgumentError(
        "expected tcp://HOST:PORT, with a port up to 65535, or ipc:///PATH");
  }
  constexpr size_t kMaxPathBytes = sizeof(sockaddr_un::sun_path);
  if (is_ipc && (!absl::StartsWith(endpoint, "/") || endpoint.size() >= kMaxPathBytes)) {
    return InvalidArgument("the ipc path must be absolute, and under %d bytes; got %d bytes",
                           kMaxPathBytes, endpoint.size());
  }
  return absl::OkStatus();
}

// libzmq unlinks `path` before it binds, which is acceptable only for a socket with no listener.
absl::Status CheckPathIsFree(const std::string& path) {
  sockaddr_un address = {.sun_family = AF_UNIX};
  struct stat file = {};
  if (lstat(path.c_str(), &file) != 0) return absl::OkStatus();
  if (!S_ISSOCK(file.st_mode)) {
    return FailedPrecondition("the ipc path exists and is not a socket (mode %o)", file.st_mode);
  }
  path.copy(address.sun_path, path.size());
  const Fd probe(socket(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0));
  if (connect(probe.get(), reinterpret_cast<sockaddr*>(&address), sizeof(address)) != 0 &&
      errno == ECONNREFUSED) {
    return absl::OkStatus();
  }
  return absl::FailedPreconditionError("Address already in use: the ipc socket has a listener");
}

// Binds or connects by vLLM's rules, except that a leading @ forces a bind.
absl::Status BindOrConnect(zmq::socket_t& socket, absl::string_view endpoint, bool bind) {
  bind |= absl::ConsumePrefix(&endpoint, "@") || absl::StrContains(endpoint, "*") ||
          absl::StrContains(endpoint, "::");
  const std::string address(endpoint);
  const bool is_ipc = absl::ConsumePrefix(&endpoint, "ipc://");
  if (is_ipc) KVKEEP_RETURN_IF_ERROR(CheckPathIsFree(std::string(endpoint)));
  try {
    socket.set(zmq::sockopt::ipv6, absl::StrContains(address, "["));
    socket.set(zmq::sockopt::tcp_keepalive, 1);
    socket.set(zmq::sockopt::maxmsgsize, kMaxRequestBytes);
    socket.set(zmq::sockopt::affinity, bind || is_ipc ? kListenerAffinity : kConnectorAffinity);
    bind || is_ipc ? socket.bind(address) : socket.connect(address);
  } catch (const zmq::error_t& error) {
    return absl::FailedPreconditionError(error.what());
  }
  return absl::OkStatus();
}

// Returns a socket that receives a message once libzmq has destroyed `socket`. Throws zmq::error_t
// at the descriptor limit.
zmq::socket_t CreateCloseMonitor(zmq::context_t& context, zmq::socket_t& socket) {
  static std::atomic<uint64_t> monitor_count = 0;
  const std::string address = "inproc://monitor-" + std::to_string(++monitor_count);
  // The monitor connects first, because libzmq blocks if it reports an event while there is no
  // peer.
  zmq::socket_t monitor(context, zmq::socket_type::pair);
  monitor.connect(address);
  if (zmq_socket_monitor(socket.handle(), address.c_str(), ZMQ_EVENT_MONITOR_STOPPED) != 0) {
    throw zmq::error_t();
  }
  return monitor;
}

void CloseAndWait(zmq::socket_t& socket, zmq::socket_t& monitor) {
  socket.close();
  if (!monitor) return;
  for (int frame = 0; frame < 2; ++frame) {
    TEMP_FAILURE_RETRY(zmq_recv(monitor.handle(), nullptr, 0, 0));
  }
}

}  // namespace

EventStream::~EventStream() {
  CloseAndWait(replay_socket_, replay_monitor_);
  CloseAndWait(live_socket_, live_monitor_);
}

// An XPUB socket is a PUB socket that also reports subscriptions.
EventStream::EventStream(zmq::context_t& context, StreamOptions options)
    : options_(std::move(options)),
      live_socket_(context, zmq::socket_type::xpub),
      replay_socket_(context, zmq::socket_type::router) {
  const auto max_batch_count = static_cast<int>(options_.max_history_batches);
  live_socket_.set(zmq::sockopt::xpub_verbose, 1);
  live_socket_.set(zmq::sockopt::sndhwm, max_batch_count);
  live_socket_.set(zmq::sockopt::linger, kLingerMs);
  // libzmq updates a reader's progress only at every half of the high-water mark, so the mark is
  // doubled.
  replay_socket_.set(zmq::sockopt::sndhwm, 2 * (max_batch_count + 1));
  replay_socket_.set(zmq::sockopt::linger, 0);
}

absl::Status EventStream::CheckOptions(const StreamOptions& options) {
  KVKEEP_RETURN_IF_ERROR(AnnotateEndpointError(options.endpoint, CheckEndpoint(options.endpoint)));
  const std::string& replay = options.replay_endpoint;
  return replay.empty() ? absl::OkStatus() : AnnotateEndpointError(replay, CheckEndpoint(replay));
}

absl::StatusOr<std::unique_ptr<EventStream>> EventStream::Open(const StreamOptions& options) {
  KVKEEP_RETURN_IF_ERROR(CheckOptions(options));
  KVKEEP_ASSIGN_OR_RETURN(zmq::context_t* const context, GetZmqContext());
  std::unique_ptr<EventStream> stream;
  try {
    stream.reset(new EventStream(*context, options));
    stream->live_monitor_ = CreateCloseMonitor(*context, stream->live_socket_);
    stream->replay_monitor_ = CreateCloseMonitor(*context, stream->replay_socket_);
  } catch (const zmq::error_t& error) {
    return ResourceExhausted("cannot create the sockets for events: %s", error.what());
  }
  const auto bind_or_connect = [](zmq::socket_t& socket, const std::string& endpoint, bool bind) {
    return AnnotateEndpointError(endpoint, BindOrConnect(socket, endpoint, bind));
  };
  KVKEEP_RETURN_IF_ERROR(bind_or_connect(stream->live_socket_, options.endpoint, /*bind=*/false));
  if (!options.replay_endpoint.empty()) {
    KVKEEP_RETURN_IF_ERROR(
        bind_or_connect(stream->replay_socket_, options.replay_endpoint, /*bind=*/true));
  }
  return stream;
}

void EventStream::SendFrames(zmq::socket_t& socket, uint64_t sequence_number,
                             zmq::message_t& batch) const {
  const uint64_t big_endian = htobe64(sequence_number);
  zmq::message_t shared_batch;
  shared_batch.copy(batch);
  socket.send(sequence_number == kEndOfReplay ? zmq::const_buffer() : zmq::buffer(options_.topic),
              kSendMore);
  socket.send(zmq::buffer(&big_endian, sizeof(big_endian)), kSendMore);
  socket.send(shared_batch, zmq::send_flags::dontwait);
}

void EventStream::SendBatch(const std::string& batch) {
  const uint64_t sequence_number = first_number_ + history_.size();
  SendFrames(live_socket_, sequence_number, history_.emplace_back(batch));
  history_bytes_ += batch.size();
  const size_t max_batch_count =
      options_.replay_endpoint.empty() ? 0 : options_.max_history_batches;
  for (; history_.size() > max_batch_count || history_bytes_ > options_.max_history_bytes;
       ++first_number_) {
    history_bytes_ -= history_.front().size();
    history_.pop_front();
  }
}

bool EventStream::HasLostSocketFile() const {
  const auto is_lost = [](absl::string_view endpoint) {
    absl::ConsumePrefix(&endpoint, "@");
    return absl::ConsumePrefix(&endpoint, "ipc://") &&
           access(std::string(endpoint).c_str(), F_OK) != 0 && errno == ENOENT;
  };
  return is_lost(options_.endpoint) || is_lost(options_.replay_endpoint);
}

void EventStream::ResetSequenceNumberFromClock() {
  first_number_ =
      std::max<uint64_t>(first_number_ + history_.size(), absl::ToUnixMicros(absl::Now()));
  history_.clear();
  history_bytes_ = 0;
}

void EventStream::RedactHistory(const std::string& empty_batch) {
  for (zmq::message_t& batch : history_) batch = zmq::message_t(empty_batch);
  history_bytes_ = history_.size() * empty_batch.size();
}

bool EventStream::ServeReplayRequest() {
  std::vector<zmq::message_t> request;  // The routing id, an empty frame and a sequence number.
  uint64_t start_number = 0;
  const auto frame_count =
      zmq::recv_multipart(replay_socket_, std::back_inserter(request), zmq::recv_flags::dontwait);
  if (frame_count != 3 || request[2].size() != sizeof(start_number)) return false;
  std::memcpy(&start_number, request[2].data(), sizeof(start_number));
  start_number = be64toh(start_number);
  has_served_replay_ = true;
  const auto send_response = [&](uint64_t sequence_number, zmq::message_t& batch) {
    replay_socket_.send(zmq::buffer(request[0].data(), request[0].size()), kSendMore);
    replay_socket_.send(zmq::const_buffer(), kSendMore);
    SendFrames(replay_socket_, sequence_number, batch);
  };
  for (uint64_t i = std::max(start_number, first_number_) - first_number_; i < history_.size();
       ++i) {
    send_response(first_number_ + i, history_[i]);
  }
  zmq::message_t empty_batch;
  send_response(kEndOfReplay, empty_batch);
  return start_number < first_number_;
}

bool EventStream::ServeSubscribers(int descriptor, absl::Duration timeout) {
  std::array<zmq::pollitem_t, 3> items = {{{live_socket_.handle(), 0, ZMQ_POLLIN},
                                           {replay_socket_.handle(), 0, ZMQ_POLLIN},
                                           {nullptr, descriptor, ZMQ_POLLIN}}};
  if (zmq_poll(items.data(), items.size(), absl::ToInt64Milliseconds(timeout)) < 0) {
    if (errno != EINTR) throw zmq::error_t();
    return false;
  }
  zmq::message_t subscription;  // The first byte is 1 for a subscription.
  const bool has_new_subscriber = live_socket_.recv(subscription, zmq::recv_flags::dontwait) &&
                                  !subscription.empty() && *subscription.data<char>() == 1;
  const bool has_missed_batches = !options_.replay_endpoint.empty() && ServeReplayRequest();
  return has_new_subscriber || has_missed_batches;  // Some subscribers never use replay.
}

}  // namespace kvkeep::events
