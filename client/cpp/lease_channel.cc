#include "client/cpp/lease_channel.h"

#include <algorithm>

#include "absl/time/clock.h"
#include "proto/cpp/conversions.h"
#include "proto/cpp/local_socket.h"

namespace kvkeep::client {
namespace {

constexpr absl::Duration kLeaseRetryDelay = absl::Milliseconds(50);

}  // namespace

bool LeaseChannel::CheckConnected() {
  is_connected_ =
      is_connected_ && pool_.connection().CheckConnectionAlive().ok() && !should_stop_();
  return is_connected_;
}

std::vector<absl::StatusOr<v1::Result>> LeaseChannel::ExecuteOrders(std::vector<v1::Order> orders) {
  const InterruptScope interrupt_on_disconnection([this] { return !CheckConnected(); });
  OrderList remaining;
  for (v1::Order& order : orders) remaining.AddOrder({}) = std::move(order);
  std::vector<absl::StatusOr<v1::Result>> results;
  results.reserve(orders.size());
  for (int max_count = kMaxMessageOrders; !remaining.empty();) {
    const int count = remaining.CountOrdersThatFit(max_count);
    if (count == 0) {
      results.emplace_back(InvalidArgument("an order has %d bytes; the limit of a message is %d",
                                           remaining.request.orders(0).ByteSizeLong(),
                                           kMaxMessageBytes));
      remaining.RemoveFirstOrders(1);
      continue;
    }
    OrderList tail;
    remaining.MoveTail(count, tail);
    v1::ScheduleResponse response;
    if (!DeliverMessage(remaining.request, response)) break;
    for (v1::Result& result : *response.mutable_results()) results.emplace_back(std::move(result));
    int completed_count = response.results_size();
    if (response.number() == 0 && count > 1) {
      max_count = count / 2;  // Any order could have caused the parse failure.
    } else if (response.has_refusal() && completed_count < count) {
      results.emplace_back(ToStatus(response.refusal()));
      ++completed_count;
    }
    remaining.RemoveFirstOrders(completed_count);
    tail.MoveTail(0, remaining);
  }
  results.resize(orders.size(),
                 absl::UnavailableError("the lease is disconnected from the daemon"));
  return results;
}

bool LeaseChannel::DeliverMessage(v1::ScheduleRequest& request, v1::ScheduleResponse& response) {
  while (is_connected_) {
    const absl::Status status = ExchangeMessage(request, response);
    if (status.ok()) return true;
    if (absl::IsNotFound(status)) is_connected_ = false;
    if (CheckConnected()) absl::SleepFor(kLeaseRetryDelay);
  }
  return false;
}

absl::Status LeaseChannel::ExchangeMessage(v1::ScheduleRequest& request,
                                           v1::ScheduleResponse& response) {
  Deadline deadline(absl::InfiniteDuration());
  KVKEEP_ASSIGN_OR_RETURN(const InterruptibleMutex::Lock lock,
                          pool_.sender().AcquireLock(deadline));
  request.set_client(pool_.client_id());
  request.set_pool(pool_.info().id());
  request.set_number(pool_.connection().AllocateMessageNumber());
  for (ScheduleExchange exchange;; absl::SleepFor(kLeaseRetryDelay)) {
    absl::Status status = exchange.ExchangeMessage(pool_.connection(), request, response, deadline);
    if (status.ok()) break;
    if (!exchange.pending() || !CheckConnected()) return status;
  }
  pool_.RecordResults({}, response);
  const bool is_rejected = response.refusal().whole_message() && response.number() != 0;
  return is_rejected ? ToStatus(response.refusal()) : absl::OkStatus();
}

}  // namespace kvkeep::client
