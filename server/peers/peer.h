// A remote daemon from which the local daemon fetches pages, with a connection pool. Thread-safe.
//
// A timeout marks the peer unreachable: transfers then fail immediately, while a probe thread tries
// to reconnect. A network outage therefore costs one timeout in total, not one for each admission.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <string>
#include <thread>
#include <vector>

#include "absl/container/flat_hash_set.h"
#include "absl/synchronization/mutex.h"
#include "server/peers/peer_connection.h"
#include "server/pool/pool.h"

namespace kvkeep {

// A callback that receives a pool and the number of bytes that were transferred for it.
using TransferBytesCallback = std::function<void(const Pool&, int64_t)>;

struct PeerHealth {
  std::string name;
  int64_t failure_count = 0;  // The number of rejected or incomplete transfers.
  bool is_unreachable = false;
};

class Peer {
 public:
  static constexpr int kMaxConnections = 8;

  // The sender keeps the offered pages referenced until ReceivePages or the destructor is called.
  class IncomingTransfer {
   public:
    IncomingTransfer(IncomingTransfer&&) = default;
    ~IncomingTransfer();

    const v1::LoanOffer& offer() const { return offer_; }
    // Calls PeerConnection::ReceivePages, and returns an error only if a page is missing. Must be
    // called at most once. A cancellation does not count as a failure of the peer.
    absl::Status ReceivePages(absl::Span<const int32_t> offer_indices,
                              absl::Span<const PageId> pages, size_t& received_count,
                              CancelCheck is_cancelled);

   private:
    friend class Peer;
    IncomingTransfer(Peer& peer, const Pool& pool, std::unique_ptr<PeerConnection> connection,
                     v1::LoanOffer offer)
        : peer_(peer), pool_(pool), connection_(std::move(connection)), offer_(std::move(offer)) {}

    Peer& peer_;
    const Pool& pool_;
    std::unique_ptr<PeerConnection> connection_;
    v1::LoanOffer offer_;
  };

  // `options` must outlive the peer.
  Peer(std::string name, std::string address, const PeerOptions& options,
       TransferBytesCallback record_bytes)
      : name_(std::move(name)),
        address_(std::move(address)),
        options_(options),
        record_bytes_(std::move(record_bytes)) {}
  ~Peer();

  const std::string& address() const { return address_; }
  PeerHealth GetHealth() const ABSL_LOCKS_EXCLUDED(mutex_);

  // Sends `request` and returns the transfer with the peer's offer. If all connections are in use,
  // waits for up to five times --peer-timeout. Errors name the peer, and are counted and logged.
  absl::StatusOr<IncomingTransfer> BeginTransfer(const Pool& pool, const v1::LoanRequest& request,
                                                 CancelCheck is_cancelled);

 private:
  // Takes one of kMaxConnections permits. Returns an idle connection, or null if there is none.
  absl::StatusOr<std::unique_ptr<PeerConnection>> AcquireConnection(CancelCheck is_cancelled)
      ABSL_LOCKS_EXCLUDED(mutex_);
  // Returns the permit, and keeps `connection` for reuse if `status` is OK.
  void ReleaseConnection(std::unique_ptr<PeerConnection> connection, const absl::Status& status)
      ABSL_LOCKS_EXCLUDED(mutex_);
  absl::StatusOr<std::unique_ptr<PeerConnection>> OpenConnection(CancelCheck is_cancelled) const;
  absl::StatusOr<v1::LendResponse> RequestOffer(std::unique_ptr<PeerConnection>& connection,
                                                const v1::LoanRequest& request,
                                                CancelCheck is_cancelled) const;
  void ProbeUntilReachable() ABSL_LOCKS_EXCLUDED(mutex_);
  absl::Status RecordFailure(const absl::Status& failure) ABSL_LOCKS_EXCLUDED(mutex_);

  const std::string name_;
  const std::string address_;
  const PeerOptions& options_;
  const TransferBytesCallback record_bytes_;

  mutable absl::Mutex mutex_;
  std::vector<std::unique_ptr<PeerConnection>> idle_connections_ ABSL_GUARDED_BY(mutex_);
  int active_connection_count_ ABSL_GUARDED_BY(mutex_) = 0;
  absl::Status unreachable_status_ ABSL_GUARDED_BY(mutex_);  // OK while the peer is reachable.
  bool is_stopping_ ABSL_GUARDED_BY(mutex_) = false;
  int64_t failure_count_ ABSL_GUARDED_BY(mutex_) = 0;
  absl::flat_hash_set<std::string> logged_messages_ ABSL_GUARDED_BY(mutex_);
  absl::Time log_period_start_ ABSL_GUARDED_BY(mutex_);
  std::thread probe_thread_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace kvkeep
