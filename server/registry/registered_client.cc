#include "server/registry/registered_client.h"

#include <algorithm>

#include "absl/strings/str_cat.h"

namespace kvkeep {

absl::Status MakeClientNotFoundError(uint64_t id) {
  return NotFound(
      "there is no client %d: it was closed or released, its lease expired, or it was never opened",
      id);
}

std::string RegisteredClient::GetEntryName() const {
  return absl::StrCat("client/", static_cast<uint64_t>(id));
}

std::string RegisteredClient::GetBufferEntryName(uint64_t buffer) const {
  return absl::StrCat(GetEntryName(), "/buffer/", buffer);
}

std::string RegisteredClient::GetLaunchTicketsEntryName() const {
  return GetEntryName() + "/launch-tickets";
}

absl::StatusOr<RegisteredClient::RequestGuard> RegisteredClient::AcquireRequestGuard(
    uint64_t pool_id, bool is_ordered) {
  const InFlightRequest request = {pool_id, is_ordered};
  const auto may_proceed = [&]() ABSL_SHARED_LOCKS_REQUIRED(mutex_) {
    return is_closed_ || !is_ordered || !std::ranges::contains(in_flight_requests_, request);
  };
  const absl::MutexLock lock(&mutex_, absl::Condition(&may_proceed));
  if (is_closed_) return MakeClientNotFoundError(static_cast<uint64_t>(id));
  in_flight_requests_.push_back(request);
  used_pool_ids_.insert(pool_id);
  return RequestGuard(this, {pool_id, is_ordered});
}

void RegisteredClient::RequestFinisher::operator()(RegisteredClient* client) const {
  const absl::MutexLock lock(&client->mutex_);
  client->in_flight_requests_.erase(
      std::ranges::find(client->in_flight_requests_, InFlightRequest{pool_id, is_ordered}));
}

void RegisteredClient::RejectRequests() {
  const absl::MutexLock lock(&mutex_);
  is_closed_ = true;
}

void RegisteredClient::WaitForRequests(uint64_t pool_id) {
  const auto is_idle = [&]() ABSL_SHARED_LOCKS_REQUIRED(mutex_) {
    return !std::ranges::contains(in_flight_requests_, pool_id, &InFlightRequest::pool_id);
  };
  const absl::MutexLock lock(&mutex_, absl::Condition(&is_idle));
}

void RegisteredClient::MarkPoolUsed(uint64_t pool_id) {
  const absl::MutexLock lock(&mutex_);
  used_pool_ids_.insert(pool_id);
}

bool RegisteredClient::MayHaveUsedPool(uint64_t pool_id) {
  const absl::MutexLock lock(&mutex_);
  return is_recovered || used_pool_ids_.contains(pool_id);
}

absl::Status RegisteredClient::MapLaunchTickets(const Fd& page) {
  KVKEEP_ASSIGN_OR_RETURN(std::shared_ptr<LaunchTickets> tickets, LaunchTickets::MapPage(page));
  const absl::MutexLock lock(&mutex_);
  launch_tickets_ = std::move(tickets);
  return absl::OkStatus();
}

absl::Status RegisteredClient::ClaimLaunchTicket(uint64_t ticket) {
  if (ticket == 0) return absl::OkStatus();
  const absl::MutexLock lock(&mutex_);
  if (launch_tickets_ != nullptr && launch_tickets_->ClaimTicket(ticket)) return absl::OkStatus();
  return absl::CancelledError(
      absl::StrCat("launch ticket ", ticket, " was withdrawn or was never issued"));
}

}  // namespace kvkeep
