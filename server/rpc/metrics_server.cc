#include "server/rpc/metrics_server.h"

#include <poll.h>
#include <sys/socket.h>

#include <array>
#include <vector>

#include "absl/strings/str_split.h"
#include "absl/time/clock.h"
#include "kernels/base/thread.h"
#include "server/base/log.h"
#include "server/rpc/tcp_socket.h"

namespace kvkeep {
namespace {

// At kMaxMetricsConnections, a new connection evicts the oldest connection, so that idle
// connections cannot block a scrape.
constexpr size_t kMaxMetricsConnections = 8;
constexpr size_t kMaxHttpRequestBytes = 16 << 10;
constexpr absl::Duration kHttpRequestTimeout = absl::Seconds(2);
constexpr absl::Duration kHttpResponseTimeout = absl::Seconds(10);

}  // namespace

absl::Status MetricsServer::BindListener() {
  absl::StatusOr<Fd> socket = BindTcpSocket(address_);
  if (socket.ok() && listen(socket->get(), SOMAXCONN) != 0) {
    socket = MakeErrnoError("cannot listen on " + address_);
  }
  if (!socket.ok()) {
    return Unavailable("cannot serve metrics: %s; specify another --metrics-address, or off",
                       socket.status().message());
  }
  KVKEEP_ASSIGN_OR_RETURN(const HostPort bound, GetBoundAddress(*socket));
  address_ = bound.ToString();
  listener_ = *std::move(socket);
  return absl::OkStatus();
}

absl::Status MetricsServer::StartServing(std::function<std::string()> render_page) {
  render_page_ = std::move(render_page);
  KVKEEP_ASSIGN_OR_RETURN(std::thread thread, StartThread([this] { RunAcceptLoop(); }));
  thread.detach();
  return absl::OkStatus();
}

void MetricsServer::RunAcceptLoop() {
  while (!listener_.valid()) {
    absl::SleepFor(absl::Seconds(1));
    if (BindListener().ok()) LogInfo("metrics are on http://%s/metrics again", address_);
  }
  while (true) ServeReadyConnections();
}

void MetricsServer::ServeReadyConnections() {
  std::vector<pollfd> poll_fds = {{listener_.get(), POLLIN}};
  for (const Connection& connection : connections_) {
    const int16_t event = connection.unsent_response.empty() ? POLLIN : POLLOUT;
    poll_fds.push_back({connection.socket.get(), event});
  }
  poll(poll_fds.data(), poll_fds.size(), connections_.empty() ? -1 : 250);
  size_t index = 0;
  for (auto connection = connections_.begin(); connection != connections_.end();) {
    const bool is_open = (poll_fds[++index].revents == 0 || ServeConnection(*connection)) &&
                         absl::Now() < connection->deadline;
    connection = is_open ? std::next(connection) : connections_.erase(connection);
  }
  if (poll_fds[0].revents == 0) return;
  if (connections_.size() == kMaxMetricsConnections) connections_.pop_front();
  if (Fd socket = acceptor_.AcceptConnection(listener_); socket.valid()) {
    connections_.push_back({std::move(socket), absl::Now() + kHttpRequestTimeout});
  }
}

bool MetricsServer::ServeConnection(Connection& connection) const {
  std::string& response = connection.unsent_response;
  if (response.empty()) {
    std::array<char, 4096> buffer;
    const ssize_t bytes = recv(connection.socket.get(), buffer.data(), buffer.size(), 0);
    if (bytes <= 0) return bytes < 0 && errno == EAGAIN;
    std::string& request = connection.request.append(buffer.data(), bytes);
    if (!request.contains("\n\r\n") && !request.contains("\n\n")) {
      return request.size() < kMaxHttpRequestBytes;
    }
    response = BuildResponse(request);
    connection.deadline = absl::Now() + kHttpResponseTimeout;
  }
  const ssize_t bytes =
      send(connection.socket.get(), response.data(), response.size(), MSG_NOSIGNAL);
  if (bytes < 0) return errno == EAGAIN;
  return !response.erase(0, bytes).empty();
}

std::string MetricsServer::BuildResponse(const std::string& request) const {
  const auto [method, path] = std::pair<absl::string_view, absl::string_view>(
      absl::StrSplit(request, absl::ByAnyChar(" ?\r\n")));
  const bool found = path == "/metrics" || path == "/metrics/";
  const bool allowed = method == "GET" || method == "HEAD";
  const std::string body = found && allowed ? render_page_() : "";
  return absl::StrFormat(
      "HTTP/1.1 %s\r\nContent-Type: text/plain; version=0.0.4; charset=utf-8\r\n"
      "Content-Length: %d\r\nAllow: GET, HEAD\r\nConnection: close\r\n\r\n%s",
      !found    ? "404 Not Found"
      : allowed ? "200 OK"
                : "405 Method Not Allowed",
      body.size(), method == "HEAD" ? "" : body);
}

}  // namespace kvkeep
