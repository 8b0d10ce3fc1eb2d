#include "client/cpp/schedule_exchange.h"

#include "proto/cpp/conversions.h"

namespace kvkeep::client {

absl::Status ScheduleExchange::ExchangeMessage(Connection& connection,
                                               const v1::ScheduleRequest& request,
                                               v1::ScheduleResponse& response, Deadline& deadline) {
  KVKEEP_RETURN_IF_ERROR(connection.CheckConnectionUsable());
  RpcCall::Link failed_link;
  for (int attempt = 1; attempt <= kMaxAttempts; ++attempt) {
    if (stream_ == nullptr) {
      KVKEEP_ASSIGN_OR_RETURN(stream_, connection.TakeScheduleStream(failed_link, deadline));
      ++unresolved_attempt_count_;
      stream_->StartWrite(request);
      stream_->StartRead();
    }
    KVKEEP_RETURN_IF_ERROR(stream_->WaitForCompletion(deadline));
    RpcCall::Ptr stream = std::move(stream_);
    if (stream->finished()) {
      failed_link = stream->link();
      if (!IsRejection(stream->GetStatus())) continue;
      --unresolved_attempt_count_;
      return stream->GetStatus();
    }
    KVKEEP_RETURN_IF_ERROR(stream->ParseResponse(response));
    connection.ReturnScheduleStream(std::move(stream));
    // A rejection for lack of resources does not reveal the outcome of earlier attempts.
    const v1::Refusal& refusal = response.refusal();
    if (refusal.whole_message() && response.number() != 0 &&
        absl::IsResourceExhausted(ToStatus(refusal))) {
      --unresolved_attempt_count_;
      return ToStatus(refusal);
    }
    unresolved_attempt_count_ = 0;
    return absl::OkStatus();
  }
  return connection.endpoint().MakeUnavailableError(
      absl::StrFormat("closed the connection during each of %d attempts of Schedule message %d",
                      kMaxAttempts, request.number()));
}

}  // namespace kvkeep::client
