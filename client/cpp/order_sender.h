// Sends one client's orders to one pool, one message at a time, and records the results in the
// handles. Internal; thread-safe.
//
// Two kinds of deferred work are completed before the next message, or earlier by a background
// thread:
// - A message or write whose caller stopped waiting is awaited, so that it is applied at most once
//   and its results are recorded. A step that it reserved is aborted, because it has no handle.
// - Sequences whose last handle was destroyed are released, and so are the pages of a PendingPages
//   that was destroyed before its result was taken.
#pragma once

#include <atomic>
#include <cstdint>
#include <memory>
#include <optional>
#include <vector>

#include "absl/synchronization/mutex.h"
#include "client/cpp/dropped_sequences.h"
#include "client/cpp/interruptible_mutex.h"
#include "client/cpp/order_list.h"
#include "client/cpp/schedule_exchange.h"

namespace kvkeep::client {

class PoolImpl;

class OrderSender {
 public:
  explicit OrderSender(PoolImpl& pool) : pool_(pool) {}

  // Locks call_mutex(), and completes the deferred work.
  absl::StatusOr<InterruptibleMutex::Lock> AcquireLock(Deadline& deadline);
  InterruptibleMutex& call_mutex() ABSL_LOCK_RETURNED(call_mutex_) { return call_mutex_; }

  // Completes the deferred work, for a call that must observe its effects.
  absl::Status FlushDeferredWork(Deadline deadline);
  absl::Status FlushDeferredWork();
  bool has_deferred_work() const { return has_deferred_work_; }

  // Applies `orders` in sequence, in as many messages as the daemon's limits require, and removes
  // the completed ones. Sets `response` to the last response.
  OrderOutcome SendOrders(OrderList& orders, v1::ScheduleResponse& response, Deadline& deadline)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(call_mutex_);
  // Sends one order in its own message, and returns its result.
  absl::StatusOr<v1::Result> ExecuteOrder(v1::Order order, OrderHandles handles = {});

  // Schedules the release of `sequence`, if it exists in the daemon. If `wait_for_users` is set,
  // the release waits until the sequence's open steps have ended and its tickets have expired. Does
  // not block, and has no effect in a forked child.
  void DeferRelease(SequenceImpl& sequence, bool wait_for_users) ABSL_LOCKS_EXCLUDED(mutex_);
  // Schedules the release of the nonzero elements of `pages`, which no worker has accessed. Does
  // not block, and has no effect in a forked child.
  void DeferPageRelease(absl::Span<const int32_t> pages) ABSL_LOCKS_EXCLUDED(mutex_);
  // Records that a step no longer delays the release of its sequences.
  void RemoveOpenStep(uint64_t step_id) ABSL_LOCKS_EXCLUDED(mutex_);
  // Makes the next message wait for a WriteSequence call that timed out or was interrupted.
  void AddAbandonedWrite(RpcCall::Ptr write) ABSL_LOCKS_EXCLUDED(mutex_);

 private:
  struct AbandonedMessage {
    OrderList orders;  // Shares its `late_outcome` with the caller's list.
    ScheduleExchange exchange;
  };

  // Sends the first `count` of `orders` in one message, and removes the completed orders.
  OrderOutcome SendMessage(OrderList& orders, int count, v1::ScheduleResponse& response,
                           Deadline& deadline) ABSL_EXCLUSIVE_LOCKS_REQUIRED(call_mutex_);
  OrderOutcome RecordResponse(OrderList& orders, v1::ScheduleResponse& response)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(call_mutex_);
  void UpdateHandles(v1::Order& order, const OrderHandles& handles, v1::Result& result)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(call_mutex_);
  absl::Status CompleteDeferredWork(Deadline& deadline) ABSL_EXCLUSIVE_LOCKS_REQUIRED(call_mutex_);
  absl::Status AwaitAbandonedWrites(Deadline& deadline) ABSL_EXCLUSIVE_LOCKS_REQUIRED(call_mutex_);
  absl::Status AwaitAbandonedMessage(Deadline& deadline) ABSL_EXCLUSIVE_LOCKS_REQUIRED(call_mutex_);
  absl::Status SendCleanupOrders(Deadline& deadline) ABSL_EXCLUSIVE_LOCKS_REQUIRED(call_mutex_);

  void ScheduleDeferredWork() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  // Runs one iteration of the background thread. Returns the delay until the next iteration, or
  // nullopt if the thread must exit.
  std::optional<absl::Duration> RunBackgroundIteration(absl::Duration last_delay);

  PoolImpl& pool_;

  InterruptibleMutex call_mutex_ ABSL_ACQUIRED_BEFORE(mutex_);
  std::optional<AbandonedMessage> abandoned_message_ ABSL_GUARDED_BY(call_mutex_);
  OrderList cleanup_orders_ ABSL_GUARDED_BY(call_mutex_);

  absl::Mutex mutex_;                            // Never held while waiting for the daemon.
  std::atomic<bool> has_deferred_work_ = false;  // Written under `mutex_`.
  DroppedSequences dropped_sequences_ ABSL_GUARDED_BY(mutex_);
  std::vector<uint64_t> closed_sequences_ ABSL_GUARDED_BY(mutex_);
  // Each order releases the pages of one destroyed PendingPages.
  std::vector<v1::ReleasePagesOrder> page_releases_ ABSL_GUARDED_BY(mutex_);
  std::vector<RpcCall::Ptr> abandoned_writes_ ABSL_GUARDED_BY(mutex_);
  // A counter that is incremented whenever the daemon releases all of the client's sequences.
  uint64_t generation_ ABSL_GUARDED_BY(mutex_) = 1;
  bool thread_running_ ABSL_GUARDED_BY(mutex_) = false;
};

}  // namespace kvkeep::client
