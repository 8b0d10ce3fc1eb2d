#include "server/keeper/keeper_client.h"

#include <poll.h>
#include <sys/signalfd.h>
#include <sys/socket.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <csignal>

#include "absl/time/clock.h"
#include "kernels/base/status_macros.h"
#include "proto/cpp/local_socket.h"
#include "server/base/log.h"
#include "server/keeper/descriptor_reserve.h"
#include "server/keeper/keeper.h"

namespace kvkeep {
namespace {

constexpr absl::Duration kClaimResponseTimeout = absl::Seconds(3);
// The time that PutEntry waits for the response to an earlier request that timed out. It suffices
// for a keeper that has just resumed.
constexpr absl::Duration kLateResponseTimeout = absl::Milliseconds(500);
// Claims are retried because a repair of the keeper's socket resets the connections in its backlog.
constexpr int kMaxClaimAttempts = 3;

bool WaitForKeeperPacket(const Fd& socket, absl::Duration timeout) {
  pollfd poll_fd = {socket.get(), POLLIN};
  const int timeout_ms = absl::ToInt64Milliseconds(std::max(timeout, absl::ZeroDuration()));
  return TEMP_FAILURE_RETRY(poll(&poll_fd, 1, timeout_ms)) > 0;
}

absl::StatusOr<Fd> DialKeeper(const KeeperClient::ClaimOptions& options) {
  if (options.socket_file >= 0) {
    const std::string name = std::to_string(options.socket_file);
    absl::StatusOr<Fd> socket = DialSocket("/proc/self/fd", name.c_str(), SOCK_SEQPACKET);
    if (socket.ok()) return socket;
  }
  return DialSocket(options.runtime_dir, kKeeperSocket, SOCK_SEQPACKET);
}

absl::Status WaitForClaimResponse(const Fd& socket, bool is_standby) {
  if (WaitForKeeperPacket(socket, kClaimResponseTimeout)) return absl::OkStatus();
  if (is_standby) {
    LogInfo("another server is connected to this keeper; waiting to take over from it");
    sigset_t signals;
    sigemptyset(&signals);
    sigaddset(&signals, SIGTERM);
    const Fd signal_fd(signalfd(-1, &signals, SFD_CLOEXEC));
    std::array<pollfd, 2> poll_fds = {{{socket.get(), POLLIN}, {signal_fd.get(), POLLIN}}};
    TEMP_FAILURE_RETRY(poll(poll_fds.data(), poll_fds.size(), -1));
    if (poll_fds[0].revents != 0) return absl::OkStatus();
  }
  return absl::CancelledError("the claim was cancelled while waiting for the keeper's response");
}

absl::StatusOr<StoreEntries> RequestEntries(const Fd& socket, bool is_standby) {
  KVKEEP_ASSIGN_OR_RETURN(const Fd process, OpenSelfPidFd());
  v1::KeeperPacket packet;
  packet.set_kind(v1::KeeperPacket::KIND_CLAIM);
  KVKEEP_RETURN_IF_ERROR(SendPacket(socket, packet, {process.get()}));
  StoreEntries entries;
  while (true) {
    KVKEEP_RETURN_IF_ERROR(WaitForClaimResponse(socket, is_standby));
    absl::StatusOr<std::vector<Fd>> received = ReceivePacket(socket, packet);
    // A partially received claim is not retried: a keeper of release 0.2 accepts no other claim
    // until this process exits.
    if (absl::IsUnavailable(received.status()) && !entries.empty()) {
      return Aborted("the keeper closed the connection during the claim, after %d entries",
                     entries.size());
    }
    KVKEEP_ASSIGN_OR_RETURN(std::vector<Fd> fds, std::move(received));
    if (packet.kind() == v1::KeeperPacket::KIND_CLAIM) return entries;
    if (packet.kind() != v1::KeeperPacket::KIND_PUT) {
      return absl::ResourceExhaustedError(
          "the keeper has reached its limit of open files (RLIMIT_NOFILE)");
    }
    entries[packet.name()] = {packet.value(), std::move(fds)};
  }
}

std::vector<Fd> TakeKeeperDescriptors(StoreEntries& entries, const char* name, size_t count) {
  auto entry = entries.extract(name);
  std::vector<Fd> fds = entry ? std::move(entry.mapped().fds) : std::vector<Fd>();
  fds.resize(count);
  return fds;
}

}  // namespace

absl::StatusOr<std::unique_ptr<KeeperClient>> KeeperClient::ClaimKeeper(const ClaimOptions& options,
                                                                        KeeperClaim& claim) {
  auto client = std::make_unique<KeeperClient>();
  for (int attempt = 1;; ++attempt) {
    KVKEEP_ASSIGN_OR_RETURN(client->socket_, DialKeeper(options));
    absl::StatusOr<StoreEntries> entries = RequestEntries(client->socket_, options.is_standby);
    if (absl::IsUnavailable(entries.status()) && attempt < kMaxClaimAttempts) {
      absl::SleepFor(absl::Milliseconds(100));
      continue;
    }
    KVKEEP_ASSIGN_OR_RETURN(claim.entries, std::move(entries));
    break;
  }
  StoreEntries& entries = claim.entries;
  claim.listeners = TakeKeeperDescriptors(entries, kListenersEntry, 2);
  claim.listener_updates = std::move(TakeKeeperDescriptors(entries, kListenerUpdatesEntry, 1)[0]);
  claim.status_page = std::move(TakeKeeperDescriptors(entries, kStatusPageEntry, 1)[0]);
  claim.is_stopping = entries.contains(kStoppingEntry);
  ExtractTree(entries, "keeper");
  const absl::MutexLock lock(&client->mutex_);
  for (const auto& [name, entry] : entries) client->descriptor_counts_[name] = entry.fds.size();
  return client;
}

absl::Status KeeperClient::SendRequest(Kind kind, const std::string& name, const std::string& value,
                                       absl::Span<const int> fds) {
  v1::KeeperPacket packet;
  packet.set_kind(kind);
  packet.set_name(name);
  packet.set_value(value);
  KVKEEP_RETURN_IF_ERROR(SendPacket(socket_, packet, fds));
  pending_request_kind_ = kind;
  return absl::OkStatus();
}

absl::Status KeeperClient::ReceiveResponse(absl::Duration timeout) {
  if (!WaitForKeeperPacket(socket_, timeout)) {
    return DeadlineExceeded("the keeper (pid %d) has not responded in %s; it is stopped or hung",
                            GetPeerCredentials(socket_).pid,
                            absl::FormatDuration(kResponseTimeout));
  }
  v1::KeeperPacket response;
  KVKEEP_RETURN_IF_ERROR(ReceivePacket(socket_, response).status());
  if (response.kind() == std::exchange(pending_request_kind_, std::nullopt)) {
    return absl::OkStatus();
  }
  return absl::ResourceExhaustedError(
      "the keeper has reached its limit of open files (RLIMIT_NOFILE)");
}

absl::Status KeeperClient::FlushPendingRequests(absl::Duration timeout) {
  if (pending_request_kind_) {
    const absl::Status status = ReceiveResponse(timeout);
    // The server's state now differs from the keeper's, and only a recovery can reconcile them.
    if (absl::IsResourceExhausted(status)) {
      DieIfFailed("a keeper put that was assumed to be applied", status);
    }
    KVKEEP_RETURN_IF_ERROR(status);
  }
  while (!deferred_removals_.empty()) {
    KVKEEP_RETURN_IF_ERROR(
        SendRequest(v1::KeeperPacket::KIND_REMOVE, deferred_removals_.front(), "", {}));
    deferred_removals_.pop_front();
    KVKEEP_RETURN_IF_ERROR(ReceiveResponse(kResponseTimeout));
  }
  return absl::OkStatus();
}

absl::Status KeeperClient::SendPut(const std::string& name, const std::string& value,
                                   absl::Span<const int> fds,
                                   absl::Duration late_response_timeout) {
  KVKEEP_RETURN_IF_ERROR(FlushPendingRequests(late_response_timeout));
  // A put cannot be cancelled once sent, so a ping first detects a stopped keeper.
  KVKEEP_RETURN_IF_ERROR(SendRequest(v1::KeeperPacket::KIND_UNSPECIFIED, "", "", {}));
  KVKEEP_RETURN_IF_ERROR(ReceiveResponse(kResponseTimeout));
  KVKEEP_RETURN_IF_ERROR(SendRequest(v1::KeeperPacket::KIND_PUT, name, value, fds));
  const absl::Status status = ReceiveResponse(kResponseTimeout);
  return absl::IsDeadlineExceeded(status) ? absl::OkStatus() : status;
}

absl::Status KeeperClient::PutEntry(const std::string& name, const std::string& value,
                                    absl::Span<const int> fds) {
  RunWritePointHook();
  const absl::Time late_response_deadline = absl::Now() + kLateResponseTimeout;
  const absl::MutexLock lock(&mutex_);
  const auto count = descriptor_counts_.find(name);
  KVKEEP_RETURN_IF_ERROR(CheckDescriptorReserve(
      name, count == descriptor_counts_.end() ? 0 : count->second, fds.size()));
  const absl::Status status = SendPut(name, value, fds, late_response_deadline - absl::Now());
  if (status.ok()) descriptor_counts_[name] = fds.size();
  if (status.ok() || absl::IsResourceExhausted(status)) return status;
  // The code must be kFailedPrecondition: with any other code, a client would retry, and a recovery
  // would treat the pool as corrupt.
  return absl::FailedPreconditionError(absl::IsUnavailable(status) ? "the daemon is stopping"
                                                                   : status.message());
}

void KeeperClient::RemoveEntry(const std::string& name) {
  RunWritePointHook();
  const absl::MutexLock lock(&mutex_);
  descriptor_counts_.erase(name);
  // '0' follows '/' in ASCII, so the erased range contains exactly the names under "name/".
  descriptor_counts_.erase(descriptor_counts_.lower_bound(name + "/"),
                           descriptor_counts_.lower_bound(name + "0"));
  deferred_removals_.push_back(name);
  FlushPendingRequests(absl::ZeroDuration()).IgnoreError();
}

void KeeperClient::SendDeferredRemovals() {
  const absl::MutexLock lock(&mutex_);
  FlushPendingRequests(absl::ZeroDuration()).IgnoreError();
}

void KeeperClient::CloseConnection() { shutdown(socket_.get(), SHUT_RDWR); }

}  // namespace kvkeep
