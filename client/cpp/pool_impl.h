// The shared state of the Pool, Sequence, PendingPages and Step handles. Internal; thread-safe.
#pragma once

#include <atomic>
#include <cstdint>
#include <memory>
#include <optional>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "client/cpp/annotated_mutex.h"
#include "client/cpp/client_impl.h"
#include "client/cpp/order_sender.h"

namespace kvkeep::client {

class Worker;

struct SequenceLengths {
  int32_t committed = 0;
  int32_t reserved = 0;  // Includes the tokens of uncommitted steps.
};

// One client's state for one pool.
class PoolImpl : public std::enable_shared_from_this<PoolImpl> {
 public:
  PoolImpl(ClientImpl& client, uint64_t client_id, v1::PoolInfo info)
      : client_(client), client_id_(client_id), info_(std::move(info)) {}

  ClientImpl& client() const { return client_; }
  Connection& connection() const { return *client_.connection; }
  uint64_t client_id() const { return client_id_; }
  const v1::PoolInfo& info() const { return info_; }
  OrderSender& sender() { return sender_; }

  // Updates the cached lengths and the step failures from the response to `orders`.
  void RecordResults(const OrderList& orders, const v1::ScheduleResponse& response)
      ABSL_LOCKS_EXCLUDED(mutex_);
  // Returns the sequence's lengths as of the last response, or nullopt if they must be queried.
  std::optional<SequenceLengths> FindLengths(uint64_t sequence_id) ABSL_LOCKS_EXCLUDED(mutex_);
  // Discards the cached lengths, after an event that may have changed them without a response.
  void InvalidateLengths() ABSL_LOCKS_EXCLUDED(mutex_);
  // Returns and clears the recorded step failures.
  std::vector<v1::StepFailure> TakeFailures() ABSL_LOCKS_EXCLUDED(mutex_);

  // AddWorker and RemoveWorker track this process's workers. A worker must be removed before it is
  // destroyed.
  void AddWorker(Worker* worker) ABSL_LOCKS_EXCLUDED(workers_mutex_);
  void RemoveWorker(Worker* worker) ABSL_LOCKS_EXCLUDED(workers_mutex_);
  // Makes each worker consume the cancelled plans at the head of its ring. An idle worker does not
  // read its ring, so cancelled plans can fill it.
  void DiscardCancelledPlans() ABSL_LOCKS_EXCLUDED(workers_mutex_);
  // Detaches each worker whose memory no tensor refers to, which ends the quarantine of a closed
  // client's leases. REQUIRES: the pool is opaque, because a plan's tensors have no owner.
  void DetachUnusedWorkers() ABSL_LOCKS_EXCLUDED(workers_mutex_);

 private:
  void RecordLengths(const v1::Order& order, const OrderHandles& handles, const v1::Result& result)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  ClientImpl& client_;
  const uint64_t client_id_;
  const v1::PoolInfo info_;

  // The lock order is `workers_mutex_`, then a worker's mutex, then `mutex_`.
  AnnotatedMutex workers_mutex_ ABSL_ACQUIRED_BEFORE(mutex_);
  std::vector<Worker*> workers_ ABSL_GUARDED_BY(workers_mutex_);

  AnnotatedMutex mutex_;  // Never held while waiting for the daemon.
  absl::flat_hash_map<uint64_t, SequenceLengths> lengths_ ABSL_GUARDED_BY(mutex_);
  std::vector<v1::StepFailure> failures_ ABSL_GUARDED_BY(mutex_);

  OrderSender sender_{*this};
};

struct SequenceImpl {
  ~SequenceImpl() { pool->sender().DeferRelease(*this, /*wait_for_users=*/true); }

  std::shared_ptr<PoolImpl> pool;
  uint64_t id = 0;
  std::atomic<int32_t> cached_tokens = 0;
  // OrderSender's generation when the daemon created the sequence. It is 0 before the creation and
  // after the release.
  std::atomic<uint64_t> generation = 0;
  // The time until which a peer may request the sequence's rows, or 0 if no ticket was issued.
  std::atomic<int64_t> ticket_expiry_unix_nanos = 0;
};

struct PendingPagesImpl {
  ~PendingPagesImpl() {
    if (is_applied && !is_taken) pool->sender().DeferPageRelease(result.pages());
  }

  std::shared_ptr<PoolImpl> pool;
  v1::LeaseResult result;  // Constant once `is_applied` is set.
  std::atomic<bool> is_applied = false;
  std::atomic<bool> is_taken = false;
};

// The state of a step, which is immutable once the step has a handle.
struct StepImpl {
  std::shared_ptr<PoolImpl> pool;
  uint64_t id = 0;
  google::protobuf::RepeatedField<uint64_t> sequences;
  google::protobuf::RepeatedField<int32_t> counts;
  google::protobuf::RepeatedField<int32_t> lengths;
  bool may_have_trees = true;
};

// A step that this client reserved. Until it is committed, aborted or destroyed, it prevents the
// release of its sequences when their handles are destroyed.
struct ReservedStepImpl : StepImpl {
  ~ReservedStepImpl() {
    if (id != 0) pool->sender().RemoveOpenStep(id);
  }
};

}  // namespace kvkeep::client
