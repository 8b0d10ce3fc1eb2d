// A list of orders that have not been applied. Internal; not thread-safe.
#pragma once

#include <memory>
#include <vector>

#include "absl/status/status.h"
#include "kvkeep/v1/scheduler.pb.h"

namespace kvkeep::client {

struct PendingPagesImpl;
struct SequenceImpl;
struct StepImpl;

// The handles to which one order refers. Holding them prevents the release of their sequences.
struct OrderHandles {
  std::shared_ptr<SequenceImpl> sequence;   // The sequence that the order creates or modifies.
  std::shared_ptr<SequenceImpl> parent;     // The parent of a fork.
  std::shared_ptr<const StepImpl> step;     // The step of a commit or an abort.
  std::shared_ptr<StepImpl> new_step;       // Receives the result of a step order.
  std::shared_ptr<PendingPagesImpl> pages;  // Receives the result of an allocation or acquisition.
};

// The outcome of sending the first orders of a list.
struct OrderOutcome {
  absl::Status status;
  // The number of applied orders, plus 1 if an order other than a step order was rejected.
  int completed_count = 0;
  bool step_rejected = false;
};

struct OrderList {
  int size() const { return request.orders_size(); }
  bool empty() const { return request.orders().empty(); }
  bool EndsWithStep() const { return !empty() && request.orders().rbegin()->has_step(); }

  v1::Order& AddOrder(OrderHandles order_handles);
  void RemoveFirstOrders(int count);
  void RemoveLastOrder();
  // Moves the orders from index `begin` onward to the end of `other`.
  void MoveTail(int begin, OrderList& other);
  // Returns how many of the first orders fit in one message, up to `max_count`.
  int CountOrdersThatFit(int max_count) const;

  v1::ScheduleRequest request;
  std::vector<OrderHandles> handles;
  // `late_outcome` is non-null while the first orders are in a message that timed out or was
  // interrupted. OrderSender stores that message's outcome in it before sending another message.
  std::shared_ptr<OrderOutcome> late_outcome;
};

}  // namespace kvkeep::client
