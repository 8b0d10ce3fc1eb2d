#include "client/cpp/order_sender.h"

#include <algorithm>
#include <ranges>

#include "absl/time/clock.h"
#include "client/cpp/pool_impl.h"
#include "kernels/base/thread.h"
#include "proto/cpp/conversions.h"
#include "proto/cpp/local_socket.h"

namespace kvkeep::client {
namespace {

// The background thread's initial delay, which lets the releases of several handles share one
// message, or use the caller's next message.
constexpr absl::Duration kBackgroundDelay = absl::Milliseconds(10);
constexpr absl::Duration kTicketPollPeriod = absl::Milliseconds(100);
constexpr absl::Duration kMaxRetryDelay = absl::Seconds(10);

// Returns whether the daemon failed to parse the message, which any of its orders could cause.
bool IsParseFailure(const v1::ScheduleResponse& response) {
  return response.has_refusal() && response.number() == 0;
}

}  // namespace

absl::StatusOr<InterruptibleMutex::Lock> OrderSender::AcquireLock(Deadline& deadline) {
  KVKEEP_RETURN_IF_ERROR(pool_.connection().CheckConnectionUsable());
  KVKEEP_ASSIGN_OR_RETURN(InterruptibleMutex::Lock lock, call_mutex_.AcquireLock(deadline));
  call_mutex_.AssertHeld();
  if (has_deferred_work_) KVKEEP_RETURN_IF_ERROR(CompleteDeferredWork(deadline));
  return lock;
}

absl::Status OrderSender::FlushDeferredWork(Deadline deadline) {
  return has_deferred_work_ ? AcquireLock(deadline).status() : absl::OkStatus();
}

absl::Status OrderSender::FlushDeferredWork() {
  return FlushDeferredWork(Deadline(pool_.connection().timeout()));
}

OrderOutcome OrderSender::SendOrders(OrderList& orders, v1::ScheduleResponse& response,
                                     Deadline& deadline) {
  if (const std::shared_ptr<OrderOutcome> late_outcome = std::move(orders.late_outcome)) {
    orders.RemoveFirstOrders(late_outcome->completed_count);
    if (!late_outcome->status.ok()) return *late_outcome;
  }
  for (int max_count = kMaxMessageOrders;; deadline.ResetTimeout()) {
    const int count = orders.CountOrdersThatFit(max_count);
    if (count == 0 && !orders.empty()) {
      const size_t bytes = orders.request.orders(0).ByteSizeLong();
      orders.RemoveFirstOrders(1);
      return {InvalidArgument("an order has %d bytes, but the limit of a message is %d", bytes,
                              kMaxMessageBytes)};
    }
    OrderOutcome outcome = SendMessage(orders, count, response, deadline);
    if (!outcome.status.ok() || orders.empty()) return outcome;
    if (IsParseFailure(response)) max_count = count / 2;
  }
}

absl::StatusOr<v1::Result> OrderSender::ExecuteOrder(v1::Order order, OrderHandles handles) {
  OrderList orders;
  orders.AddOrder(std::move(handles)) = std::move(order);
  Deadline deadline(pool_.connection().timeout());
  KVKEEP_ASSIGN_OR_RETURN(const InterruptibleMutex::Lock lock, AcquireLock(deadline));
  call_mutex_.AssertHeld();
  v1::ScheduleResponse response;
  KVKEEP_RETURN_IF_ERROR(SendOrders(orders, response, deadline).status);
  return std::move(*response.mutable_results(0));
}

OrderOutcome OrderSender::SendMessage(OrderList& orders, int count, v1::ScheduleResponse& response,
                                      Deadline& deadline) {
  OrderList tail;
  orders.MoveTail(count, tail);
  orders.request.set_client(pool_.client_id());
  orders.request.set_pool(pool_.info().id());
  orders.request.set_number(pool_.connection().AllocateMessageNumber());
  ScheduleExchange exchange;
  OrderOutcome outcome = {
      exchange.ExchangeMessage(pool_.connection(), orders.request, response, deadline)};
  if (outcome.status.ok()) {
    outcome = RecordResponse(orders, response);
    orders.RemoveFirstOrders(outcome.completed_count);
  } else if (exchange.pending()) {
    orders.late_outcome = std::make_shared<OrderOutcome>();
    abandoned_message_ = {orders, std::move(exchange)};
    pool_.InvalidateLengths();
    const absl::MutexLock lock(&mutex_);
    ScheduleDeferredWork();
  }
  tail.MoveTail(0, orders);
  return outcome;
}

OrderOutcome OrderSender::RecordResponse(OrderList& orders, v1::ScheduleResponse& response) {
  const int applied_count = std::min(response.results_size(), orders.size());
  pool_.RecordResults(orders, response);
  for (int index = 0; index < applied_count; ++index) {
    UpdateHandles(*orders.request.mutable_orders(index), orders.handles[index],
                  *response.mutable_results(index));
  }
  // SendOrders bisects a message that the daemon failed to parse.
  if (!response.has_refusal() || (IsParseFailure(response) && orders.size() > 1)) {
    return {.completed_count = applied_count};
  }
  OrderOutcome outcome = {ToStatus(response.refusal()), applied_count};
  const bool whole_message = response.refusal().whole_message() && !IsParseFailure(response);
  if (whole_message || applied_count == orders.size()) return outcome;
  const OrderHandles& rejected = orders.handles[applied_count];
  outcome.step_rejected = rejected.new_step != nullptr;
  if (!outcome.step_rejected) ++outcome.completed_count;
  // A failed step can no longer be committed.
  if (rejected.step && absl::IsAborted(outcome.status)) RemoveOpenStep(rejected.step->id);
  return outcome;
}

void OrderSender::UpdateHandles(v1::Order& order, const OrderHandles& handles, v1::Result& result) {
  if (handles.step != nullptr) {
    RemoveOpenStep(handles.step->id);
  } else if (order.has_step()) {
    StepImpl& step = *handles.new_step;
    step.id = result.step().step();
    step.sequences.Swap(order.mutable_step()->mutable_sequences());
    step.counts.Swap(result.mutable_step()->mutable_counts());
    step.lengths.Swap(result.mutable_step()->mutable_lengths());
    const absl::MutexLock lock(&mutex_);
    dropped_sequences_.AddOpenStep(&step);
  } else if (order.has_admit() || order.has_fork()) {
    handles.sequence->cached_tokens = result.sequence().cached_tokens();
    const absl::MutexLock lock(&mutex_);
    handles.sequence->generation = generation_;
  } else if (order.has_release() && handles.sequence != nullptr) {
    handles.sequence->generation = 0;
  } else if (handles.pages != nullptr) {
    handles.pages->result = std::move(*result.mutable_lease());
    handles.pages->is_applied = true;
  } else if (order.has_clear()) {
    const absl::MutexLock lock(&mutex_);
    ++generation_;
    dropped_sequences_.ClearSequences();
  }
}

void OrderSender::DeferRelease(SequenceImpl& sequence, bool wait_for_users) {
  const uint64_t generation = sequence.generation.exchange(0);
  if (generation == 0 || !pool_.connection().CheckConnectionUsable().ok()) return;
  const absl::MutexLock lock(&mutex_);
  if (generation != generation_) return;
  if (wait_for_users) {
    const int64_t expiry = sequence.ticket_expiry_unix_nanos;
    dropped_sequences_.AddSequence(
        sequence.id, expiry == 0 ? absl::InfinitePast() : absl::FromUnixNanos(expiry));
  } else {
    closed_sequences_.push_back(sequence.id);
  }
  ScheduleDeferredWork();
}

void OrderSender::DeferPageRelease(absl::Span<const int32_t> pages) {
  v1::ReleasePagesOrder order;
  for (const int32_t page : std::views::reverse(pages)) {
    if (page != 0) order.add_pages(page);
  }
  if (order.pages().empty() || !pool_.connection().CheckConnectionUsable().ok()) return;
  const absl::MutexLock lock(&mutex_);
  page_releases_.push_back(std::move(order));
  ScheduleDeferredWork();
}

void OrderSender::RemoveOpenStep(uint64_t step_id) {
  if (pool_.connection().is_in_forked_child()) return;
  const absl::MutexLock lock(&mutex_);
  dropped_sequences_.RemoveOpenStep(step_id);
  if (dropped_sequences_.changed()) ScheduleDeferredWork();
}

void OrderSender::AddAbandonedWrite(RpcCall::Ptr write) {
  pool_.InvalidateLengths();
  const absl::MutexLock lock(&mutex_);
  abandoned_writes_.push_back(std::move(write));
  ScheduleDeferredWork();
}

absl::Status OrderSender::CompleteDeferredWork(Deadline& deadline) {
  while (true) {
    KVKEEP_RETURN_IF_ERROR(AwaitAbandonedWrites(deadline));
    KVKEEP_RETURN_IF_ERROR(AwaitAbandonedMessage(deadline));
    {
      const absl::MutexLock lock(&mutex_);
      closed_sequences_.append_range(dropped_sequences_.TakeReleasableSequences(absl::Now()));
      for (const uint64_t sequence : std::exchange(closed_sequences_, {})) {
        cleanup_orders_.AddOrder({}).mutable_release()->set_sequence(sequence);
      }
      for (v1::ReleasePagesOrder& order : std::exchange(page_releases_, {})) {
        *cleanup_orders_.AddOrder({}).mutable_release_pages() = std::move(order);
      }
      has_deferred_work_ = !cleanup_orders_.empty() || !abandoned_writes_.empty();
      if (!has_deferred_work_) return absl::OkStatus();
    }
    KVKEEP_RETURN_IF_ERROR(SendCleanupOrders(deadline));
  }
}

absl::Status OrderSender::AwaitAbandonedWrites(Deadline& deadline) {
  while (true) {
    RpcCall::Ptr write;
    {
      const absl::MutexLock lock(&mutex_);
      if (abandoned_writes_.empty()) return absl::OkStatus();
      write = std::move(abandoned_writes_.back());
      abandoned_writes_.pop_back();
    }
    if (absl::Status wait_status = write->WaitForCompletion(deadline); !wait_status.ok()) {
      AddAbandonedWrite(std::move(write));
      return wait_status;
    }
    pool_.InvalidateLengths();
  }
}

absl::Status OrderSender::AwaitAbandonedMessage(Deadline& deadline) {
  if (!abandoned_message_) return absl::OkStatus();
  OrderList& orders = abandoned_message_->orders;
  v1::ScheduleResponse response;
  KVKEEP_RETURN_IF_ERROR(abandoned_message_->exchange.ExchangeMessage(
      pool_.connection(), orders.request, response, deadline));
  OrderOutcome outcome = RecordResponse(orders, response);
  // The caller has already removed the step order from its own list.
  if (outcome.step_rejected) outcome = {.completed_count = outcome.completed_count};
  if (orders.EndsWithStep() && outcome.completed_count == orders.size()) {
    --outcome.completed_count;
    cleanup_orders_.AddOrder({}).mutable_abort()->set_step(orders.handles.back().new_step->id);
  }
  *orders.late_outcome = outcome;
  abandoned_message_.reset();
  return absl::OkStatus();
}

absl::Status OrderSender::SendCleanupOrders(Deadline& deadline) {
  if (const std::shared_ptr<OrderOutcome> late_outcome = std::move(cleanup_orders_.late_outcome)) {
    cleanup_orders_.RemoveFirstOrders(late_outcome->completed_count);
  }
  v1::ScheduleResponse response;
  // A rejected order, such as the release of a sequence that an operator already released, ends
  // its message. Messages are therefore kept short while rejections are frequent.
  for (int max_count = 1024; !cleanup_orders_.empty(); deadline.ResetTimeout()) {
    const int count = std::min(max_count, cleanup_orders_.size());
    const OrderOutcome outcome = SendMessage(cleanup_orders_, count, response, deadline);
    max_count = std::clamp(2 * outcome.completed_count, 1, kMaxMessageOrders);
    if (outcome.completed_count > 0) continue;
    if (!absl::IsNotFound(outcome.status)) return outcome.status;
    // The pool has been deleted, or the client has been released.
    cleanup_orders_.RemoveFirstOrders(cleanup_orders_.size());
  }
  return absl::OkStatus();
}

void OrderSender::ScheduleDeferredWork() {
  has_deferred_work_ = true;
  if (thread_running_) return;
  // The thread does not keep the client open while it sleeps, because closing the client releases
  // the same resources. If the thread cannot be started, the next call on the pool completes the
  // deferred work.
  absl::StatusOr<std::thread> thread =
      StartThread([pool = pool_.shared_from_this(), client = pool_.client().weak_from_this()] {
        for (std::optional<absl::Duration> delay = kBackgroundDelay; delay;) {
          absl::SleepFor(*delay);
          const std::shared_ptr<ClientImpl> open_client = client.lock();
          delay = open_client ? pool->sender().RunBackgroundIteration(*delay) : std::nullopt;
        }
      });
  thread_running_ = thread.ok();
  if (thread.ok()) thread->detach();
}

std::optional<absl::Duration> OrderSender::RunBackgroundIteration(absl::Duration last_delay) {
  const Connection& connection = pool_.connection();
  const absl::Status status = [&] {
    const InterruptScope interrupt_on_close(
        [&] { return !connection.CheckConnectionUsable().ok(); });
    return FlushDeferredWork();
  }();
  if (!connection.CheckConnectionAlive().ok()) {
    // The abandoned message's handles form a reference cycle with the pool.
    Deadline no_deadline(absl::InfiniteDuration());
    const absl::StatusOr<InterruptibleMutex::Lock> call_lock = call_mutex_.AcquireLock(no_deadline);
    call_mutex_.AssertHeld();
    abandoned_message_.reset();
    const absl::MutexLock lock(&mutex_);
    thread_running_ = false;
    return std::nullopt;
  }
  if (absl::IsDeadlineExceeded(status)) return kBackgroundDelay;
  if (!status.ok()) return std::min(2 * last_delay, kMaxRetryDelay);
  const absl::MutexLock lock(&mutex_);
  if (dropped_sequences_.HasExpiredTicket(absl::Now())) has_deferred_work_ = true;
  if (has_deferred_work_) return kBackgroundDelay;
  if (dropped_sequences_.has_tickets()) return kTicketPollPeriod;
  thread_running_ = false;
  return std::nullopt;
}

}  // namespace kvkeep::client
