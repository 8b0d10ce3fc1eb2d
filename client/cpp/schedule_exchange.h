// The round trip of one numbered Schedule message. If the server is replaced, the message is resent
// with the same number. Internal; not thread-safe.
#pragma once

#include "client/cpp/connection.h"

namespace kvkeep::client {

class ScheduleExchange {
 public:
  // Returns OK if `response` is the daemon's response. After an error that leaves the exchange
  // pending, the caller must call ExchangeMessage again with the same `request`.
  absl::Status ExchangeMessage(Connection& connection, const v1::ScheduleRequest& request,
                               v1::ScheduleResponse& response, Deadline& deadline);
  // Returns whether the daemon may have applied the message, or may still apply it.
  bool pending() const { return unresolved_attempt_count_ > 0; }

 private:
  RpcCall::Ptr stream_;               // Set while an attempt is waiting for its response.
  int unresolved_attempt_count_ = 0;  // The number of attempts whose outcome is unknown.
};

}  // namespace kvkeep::client
