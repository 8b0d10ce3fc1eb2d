#include "server/keeper/keeper.h"

#include <sys/socket.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <csignal>

#include "absl/time/clock.h"
#include "kernels/base/quote.h"
#include "kernels/base/status_macros.h"
#include "kvkeep/v1/stored.pb.h"
#include "proto/cpp/local_socket.h"
#include "server/base/log.h"
#include "server/keeper/descriptor_reserve.h"

namespace kvkeep {
namespace {

// The timeout for a new connection's claim. A connection that sends no claim would otherwise block
// all later servers.
constexpr int kClaimTimeoutTicks = 3;
// The delay before a repair of the runtime directory. A repair during a recursive removal would
// make the removal's rmdir fail.
constexpr absl::Duration kRepairDelay = absl::Milliseconds(100);

}  // namespace

absl::StatusOr<std::unique_ptr<Keeper>> Keeper::StartKeeper(const std::string& runtime_dir) {
  auto keeper = std::make_unique<Keeper>();
  KVKEEP_ASSIGN_OR_RETURN(keeper->runtime_dir_, RuntimeDir::ClaimDirectory(runtime_dir));
  return keeper;
}

Keeper::PollSet Keeper::GetPollSet() const {
  int server = is_accept_paused_ ? -1 : runtime_dir_->keeper_listener().get();
  if (HasServer()) server = connection_.valid() ? connection_.get() : server_process_.get();
  return {{{server, POLLIN},
           {is_accept_paused_ ? -1 : runtime_dir_->instance_listener().get(), POLLIN}}};
}

void Keeper::HandlePollEvents(const PollSet& poll_fds) {
  if (poll_fds[1].revents != 0) {
    is_accept_paused_ = !Fd(accept4(poll_fds[1].fd, nullptr, nullptr, SOCK_CLOEXEC)).valid();
  }
  if (poll_fds[0].revents == 0) return;
  if (connection_.valid()) {
    if (!ServePacket().ok()) connection_ = Fd();
  } else if (server_process_.valid()) {
    server_process_ = Fd();
    listener_updates_ = Fd();
  } else {
    AcceptServer();
  }
}

void Keeper::AcceptServer() {
  connection_ = Fd(accept4(runtime_dir_->keeper_listener().get(), nullptr, nullptr, SOCK_CLOEXEC));
  is_accept_paused_ = !connection_.valid();
  unclaimed_tick_count_ = 0;
  // A server that stops reading must not block the keeper's signals.
  const timeval timeout = {.tv_sec = 5};
  setsockopt(connection_.get(), SOL_SOCKET, SO_SNDTIMEO, &timeout, sizeof(timeout));
}

absl::Status Keeper::ServePacket() {
  v1::KeeperPacket packet;
  absl::StatusOr<std::vector<Fd>> fds = ReceivePacket(connection_, packet);
  if (!server_process_.valid()) {
    KVKEEP_RETURN_IF_ERROR(fds.status());
    if (packet.kind() == v1::KeeperPacket::KIND_CLAIM && fds->size() == 1) {
      absl::Status status = ServeClaim(std::move((*fds)[0]));
      if (!status.ok()) {
        server_process_ = Fd();  // The server did not receive all entries, so it cannot serve.
      }
      return status;
    }
    return InvalidArgument(
        "the first packet to the keeper must be a claim with 1 descriptor; got kind %d with %d "
        "descriptors",
        packet.kind(), fds->size());
  }
  // An empty packet is the response to a rejected put, and to a ping.
  if (absl::IsResourceExhausted(fds.status())) return SendPacket(connection_, v1::KeeperPacket());
  KVKEEP_RETURN_IF_ERROR(fds.status());
  const auto entry = entries_.find(packet.name());
  const size_t old_count = entry == entries_.end() ? 0 : entry->second.fds.size();
  if (packet.kind() == v1::KeeperPacket::KIND_PUT &&
      CheckDescriptorReserve(packet.name(), old_count, fds->size()).ok()) {
    entries_[packet.name()] = {std::move(*packet.mutable_value()), *std::move(fds)};
    packet.clear_value();
  } else if (packet.kind() == v1::KeeperPacket::KIND_REMOVE) {
    ExtractTree(entries_, packet.name());
  } else {
    packet.Clear();
  }
  return SendPacket(connection_, packet);
}

absl::Status Keeper::ServeClaim(Fd process) {
  server_process_ = std::move(process);
  missed_heartbeat_count_ = 0;
  status_page_.reset();
  if (absl::StatusOr<StatusPage> page = StatusPage::Create(); page.ok()) {
    status_page_ = *std::move(page);
    KVKEEP_RETURN_IF_ERROR(SendEntry(kStatusPageEntry, "", {status_page_->fd().get()}));
  }
  if (std::array<int, 2> socket_pair = {};
      socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC | SOCK_NONBLOCK, 0, socket_pair.data()) ==
      0) {
    listener_updates_ = Fd(socket_pair[0]);
    const Fd server_end(socket_pair[1]);
    KVKEEP_RETURN_IF_ERROR(SendEntry(kListenerUpdatesEntry, "", {server_end.get()}));
  }
  KVKEEP_RETURN_IF_ERROR(SendEntry(kListenersEntry, "", GetListeners()));
  if (is_stopping_) KVKEEP_RETURN_IF_ERROR(SendEntry(kStoppingEntry, "", {}));
  for (const auto& [name, entry] : entries_) {
    KVKEEP_RETURN_IF_ERROR(SendEntry(name, entry.value, GetRawFds(entry.fds)));
  }
  v1::KeeperPacket end_packet;
  end_packet.set_kind(v1::KeeperPacket::KIND_CLAIM);
  KVKEEP_RETURN_IF_ERROR(SendPacket(connection_, end_packet));
  if (is_stopping_) connection_ = Fd();
  return absl::OkStatus();
}

absl::Status Keeper::SendEntry(const std::string& name, const std::string& value,
                               absl::Span<const int> fds) const {
  v1::KeeperPacket put;
  put.set_kind(v1::KeeperPacket::KIND_PUT);
  put.set_name(name);
  put.set_value(value);
  return SendPacket(connection_, put, fds);
}

std::array<int, 2> Keeper::GetListeners() const {
  return {runtime_dir_->grpc_listener().get(), runtime_dir_->local_listener().get()};
}

// SignalServer has no effect on a server in another PID namespace, which its own supervisor
// monitors.
void Keeper::SignalServer(int signal_number) const {
  if (server_process_.valid()) {
    syscall(SYS_pidfd_send_signal, server_process_.get(), signal_number, nullptr, 0);
  }
}

void Keeper::HandleTick() {
  is_accept_paused_ = false;
  if (!server_process_.valid() && ++unclaimed_tick_count_ >= kClaimTimeoutTicks) connection_ = Fd();
  if (server_process_.valid()) CheckServerHeartbeat();
  // The delay of kExitTimeoutTicks ensures that HandlePollEvents has applied the server's last
  // packet.
  if (server_process_.valid() && status_page_ && status_page_->CheckServerReplaceable()) {
    connection_ = Fd();
    server_process_ = Fd();
    listener_updates_ = Fd();
  }
  RepairRuntimeDir();
}

void Keeper::RepairRuntimeDir() {
  if (is_stopping_ || runtime_dir_->IsIntact()) return;
  if (last_repair_status_.ok()) absl::SleepFor(kRepairDelay);
  const int version = runtime_dir_->client_listener_version();
  const absl::Status status = runtime_dir_->RepairFiles();
  if (status.ok()) {
    LogWarning("files of %s were removed, and have been created again",
               EscapePath(runtime_dir_->path()));
  } else if (status != last_repair_status_) {
    LogWarning("cannot repair the runtime directory: %s", status.message());
  }
  last_repair_status_ = status;
  if (runtime_dir_->client_listener_version() == version) return;
  // A server of release 0.2 sends no heartbeat and reads no listener updates, so it is replaced by
  // a server that receives the new listeners.
  if (!HasSentHeartbeat() ||
      !SendPacket(listener_updates_, v1::KeeperPacket(), GetListeners()).ok()) {
    SignalServer(SIGTERM);
  }
}

void Keeper::BeginStop() {
  is_stopping_ = true;
  missed_heartbeat_count_ = 0;
  runtime_dir_->UnlinkClientSockets();
  if (server_process_.valid()) {
    connection_ = Fd();
    SignalServer(SIGCONT);
  } else if (GetFlushOutcome() == FlushOutcome::kFailed) {
    status_page_.reset();  // The disk may have recovered since the last server exited.
  }
}

// A hung server is normally replaced by its supervisor, unless both are frozen. The keeper
// intervenes only while a shutdown or a standby server is waiting.
void Keeper::CheckServerHeartbeat() {
  pollfd standby = {runtime_dir_->keeper_listener().get(), POLLIN};
  const bool is_awaited = is_stopping_ || (HasSentHeartbeat() && poll(&standby, 1, 0) > 0);
  const bool has_missed_heartbeat = !status_page_ || status_page_->CountMissedHeartbeats() > 0;
  missed_heartbeat_count_ = is_awaited && has_missed_heartbeat ? missed_heartbeat_count_ + 1 : 0;
  if (missed_heartbeat_count_ == kHangTimeoutTicks) SignalServer(SIGKILL);
  if (missed_heartbeat_count_ >= 2 * kHangTimeoutTicks && is_stopping_) {
    LogWarning("the server has had no heartbeat for %d s and has not exited",
               missed_heartbeat_count_);
    server_process_ = Fd();
  }
}

bool Keeper::HasSentHeartbeat() const {
  return status_page_ && (*status_page_)->heartbeat_count > 0;
}

FlushOutcome Keeper::GetFlushOutcome() const {
  const auto pool = entries_.lower_bound("pool/");
  if (pool == entries_.end() || !pool->first.starts_with("pool/")) return FlushOutcome::kComplete;
  return status_page_ ? (*status_page_)->flush_outcome.load() : FlushOutcome::kPending;
}

}  // namespace kvkeep
