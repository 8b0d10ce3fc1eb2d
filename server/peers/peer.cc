#include "server/peers/peer.h"

#include "absl/strings/escaping.h"
#include "absl/time/clock.h"
#include "kernels/base/thread.h"
#include "proto/cpp/conversions.h"
#include "server/base/log.h"

namespace kvkeep {
namespace {

constexpr absl::Duration kProbePeriod = absl::Seconds(1);
// Each distinct error message is logged once per period, up to kMaxLoggedMessages messages.
constexpr absl::Duration kLogPeriod = absl::Minutes(1);
constexpr size_t kMaxLoggedMessages = 16;
constexpr int kAcquireTimeoutFactor = 5;

}  // namespace

Peer::IncomingTransfer::~IncomingTransfer() {
  size_t received_count = 0;
  if (connection_ != nullptr) ReceivePages({}, {}, received_count, IsNeverCancelled).IgnoreError();
}

absl::Status Peer::IncomingTransfer::ReceivePages(absl::Span<const int32_t> offer_indices,
                                                  absl::Span<const PageId> pages,
                                                  size_t& received_count,
                                                  CancelCheck is_cancelled) {
  absl::Status status =
      connection_->ReceivePages(offer_indices, pool_.pages(), pages, received_count, is_cancelled);
  peer_.ReleaseConnection(std::move(connection_), status);
  peer_.record_bytes_(pool_, static_cast<int64_t>(received_count) * pool_.pages().page_bytes());
  if (received_count == pages.size()) return absl::OkStatus();
  return peer_.RecordFailure(status);
}

Peer::~Peer() {
  std::thread probe_thread;
  {
    const absl::MutexLock lock(&mutex_);
    is_stopping_ = true;
    probe_thread.swap(probe_thread_);
  }
  if (probe_thread.joinable()) probe_thread.join();
}

PeerHealth Peer::GetHealth() const {
  const absl::MutexLock lock(&mutex_);
  return {name_, failure_count_, !unreachable_status_.ok()};
}

absl::StatusOr<std::unique_ptr<PeerConnection>> Peer::AcquireConnection(CancelCheck is_cancelled) {
  const auto is_ready = [&] {
    mutex_.AssertReaderHeld();
    return !unreachable_status_.ok() || active_connection_count_ < kMaxConnections;
  };
  const absl::Duration timeout = absl::Seconds(kAcquireTimeoutFactor * options_.timeout_seconds);
  const absl::MutexLock lock(&mutex_);
  const absl::Status wait_status = WaitUntil(mutex_, is_ready, absl::Now(), timeout, is_cancelled);
  if (absl::IsCancelled(wait_status)) return wait_status;
  if (!wait_status.ok()) {
    return ResourceExhausted("all %d connections to the peer were in use for %s", kMaxConnections,
                             absl::FormatDuration(timeout));
  }
  if (!unreachable_status_.ok()) {
    return Unavailable("the peer is skipped until it is reachable again: %s",
                       unreachable_status_.message());
  }
  ++active_connection_count_;
  if (idle_connections_.empty()) return nullptr;
  std::unique_ptr<PeerConnection> connection = std::move(idle_connections_.back());
  idle_connections_.pop_back();
  return connection;
}

void Peer::ReleaseConnection(std::unique_ptr<PeerConnection> connection,
                             const absl::Status& status) {
  // Declared before `lock`, so that the stale connections are closed after `mutex_` is released.
  std::vector<std::unique_ptr<PeerConnection>> stale_connections;
  const absl::MutexLock lock(&mutex_);
  --active_connection_count_;
  if (status.ok()) return idle_connections_.push_back(std::move(connection));
  if (absl::IsCancelled(status)) return;
  stale_connections.swap(idle_connections_);
  if (!absl::IsDeadlineExceeded(status) || !unreachable_status_.ok()) return;
  // The previous probe has cleared `unreachable_status_`, and needs no lock to return.
  if (probe_thread_.joinable()) probe_thread_.join();
  // Only a probe can clear `unreachable_status_`, so it is left OK if StartThread fails.
  if (absl::StatusOr<std::thread> probe_thread = StartThread([this] { ProbeUntilReachable(); });
      probe_thread.ok()) {
    probe_thread_ = *std::move(probe_thread);
    unreachable_status_ = status;
  }
}

// Reports two kinds of failure as kDeadlineExceeded, which marks the peer unreachable: a failure
// after `slow_failure_time`, such as an unroutable host, and kFailedPrecondition, such as a UCX
// error or a protocol mismatch.
absl::StatusOr<std::unique_ptr<PeerConnection>> Peer::OpenConnection(
    CancelCheck is_cancelled) const {
  const absl::Time slow_failure_time = absl::Now() + absl::Seconds(options_.timeout_seconds / 4);
  absl::StatusOr<std::unique_ptr<PeerConnection>> connection =
      PeerConnection::Open(address_, options_, is_cancelled);
  if (absl::IsCancelled(connection.status())) return connection;
  if (connection.ok() ||
      (absl::Now() < slow_failure_time && !absl::IsFailedPrecondition(connection.status()))) {
    return connection;
  }
  return absl::DeadlineExceededError(connection.status().message());
}

// An OpenConnection error other than kDeadlineExceeded also marks the peer reachable, because such
// an error does not delay an admission.
void Peer::ProbeUntilReachable() {
  while (true) {
    const absl::Time next_probe_time = absl::Now() + kProbePeriod;
    absl::StatusOr<std::unique_ptr<PeerConnection>> connection = OpenConnection(IsNeverCancelled);
    const absl::MutexLock lock(&mutex_);
    unreachable_status_ =
        absl::IsDeadlineExceeded(connection.status()) ? connection.status() : absl::OkStatus();
    if (connection.ok()) {
      LogInfo("peer %s is reachable again", name_);
      idle_connections_.push_back(*std::move(connection));
    }
    if (unreachable_status_.ok() ||
        mutex_.AwaitWithDeadline(absl::Condition(&is_stopping_), next_probe_time)) {
      return;
    }
  }
}

absl::StatusOr<v1::LendResponse> Peer::RequestOffer(std::unique_ptr<PeerConnection>& connection,
                                                    const v1::LoanRequest& request,
                                                    CancelCheck is_cancelled) const {
  if (connection != nullptr) {
    absl::StatusOr<v1::LendResponse> response = connection->RequestOffer(request, is_cancelled);
    // kUnavailable means that the sender closed the idle connection or restarted, so the request is
    // retried on a new connection.
    if (!absl::IsUnavailable(response.status())) return response;
  }
  KVKEEP_ASSIGN_OR_RETURN(connection, OpenConnection(is_cancelled));
  return connection->RequestOffer(request, is_cancelled);
}

absl::StatusOr<Peer::IncomingTransfer> Peer::BeginTransfer(const Pool& pool,
                                                           const v1::LoanRequest& request,
                                                           CancelCheck is_cancelled) {
  absl::StatusOr<std::unique_ptr<PeerConnection>> connection = AcquireConnection(is_cancelled);
  if (!connection.ok()) return RecordFailure(connection.status());
  absl::StatusOr<v1::LendResponse> response = RequestOffer(*connection, request, is_cancelled);
  if (response.ok() && response->has_offer()) {
    return IncomingTransfer(*this, pool, *std::move(connection),
                            std::move(*response->mutable_offer()));
  }
  ReleaseConnection(*std::move(connection), response.status());
  if (!response.ok()) return RecordFailure(response.status());
  const v1::Refusal& refusal = response->refusal();
  return RecordFailure(
      ToStatus(refusal.code() == 0 ? grpc::UNKNOWN : refusal.code(), refusal.message()));
}

absl::Status Peer::RecordFailure(const absl::Status& failure) {
  if (absl::IsCancelled(failure)) return failure;
  absl::Status annotated =
      AnnotateStatus(failure, absl::StrFormat("peer %s at %s", name_, address_));
  const absl::MutexLock lock(&mutex_);
  ++failure_count_;
  if (const absl::Time now = absl::Now(); now - log_period_start_ > kLogPeriod) {
    logged_messages_.clear();
    log_period_start_ = now;
  }
  if (logged_messages_.size() < kMaxLoggedMessages &&
      logged_messages_.emplace(failure.message()).second) {
    LogWarning("%s", absl::Utf8SafeCHexEscape(annotated.message()));
  }
  return annotated;
}

}  // namespace kvkeep
