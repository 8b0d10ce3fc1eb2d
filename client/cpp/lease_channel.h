// Sends the orders of a PageLease to the daemon. Internal; only the lease's thread uses it.
#pragma once

#include <functional>
#include <utility>
#include <vector>

#include "absl/status/statusor.h"
#include "client/cpp/pool_impl.h"

namespace kvkeep::client {

// Unlike OrderSender, the channel has no timeout. It waits until the daemon responds or the
// connection ends, so that the lease learns the result of every order that the daemon applied.
class LeaseChannel {
 public:
  // `pool` must outlive the channel. The channel disconnects once `should_stop` returns true.
  LeaseChannel(PoolImpl& pool, std::function<bool()> should_stop)
      : pool_(pool), should_stop_(std::move(should_stop)) {}

  // Returns false, and then always false, if the daemon has exited, deleted the pool or released
  // the client, or if the client has been closed. Only a message reveals a deleted pool.
  bool CheckConnected();
  // Returns the result of each of `orders`. A rejected order does not prevent the later ones. After
  // a disconnection the remaining results are kUnavailable, although the daemon may have applied
  // their orders.
  std::vector<absl::StatusOr<v1::Result>> ExecuteOrders(std::vector<v1::Order> orders);

 private:
  // Sends `request` until the daemon accepts it. Returns false if the channel disconnects first.
  bool DeliverMessage(v1::ScheduleRequest& request, v1::ScheduleResponse& response);
  // Sends `request` under one new number. After an error the daemon has not applied it, unless the
  // channel has disconnected.
  absl::Status ExchangeMessage(v1::ScheduleRequest& request, v1::ScheduleResponse& response);

  PoolImpl& pool_;
  const std::function<bool()> should_stop_;
  bool is_connected_ = true;
};

}  // namespace kvkeep::client
