#include "server/state/response_cache.h"

#include <algorithm>

#include "kernels/base/status_macros.h"

namespace kvkeep {
namespace {

constexpr int kMaxResponsesPerClient = 16;

}  // namespace

absl::StatusOr<ResponseCache::CachedResponse> ResponseCache::FindResponse(
    const v1::Record& record) const {
  const auto entry = clients_.find(record.client());
  if (entry == clients_.end()) return CachedResponse();
  const v1::StoredResponses& client = entry->second;
  const uint64_t number = record.request_number();
  const uint64_t last_number = client.responses().rbegin()->number();
  if (number > last_number) return CachedResponse();

  const auto response =
      std::ranges::find(client.responses(), number, &v1::ScheduleResponse::number);
  if (response == client.responses().end()) {
    return FailedPrecondition("request %d arrived after request %d, and its response is not cached",
                              number, last_number);
  }
  const auto index = static_cast<int>(response - client.responses().begin());
  const uint64_t digest = index < client.request_digests_size() ? client.request_digests(index) : 0;
  if (digest != 0 && digest != record.request_digest()) {
    return FailedPrecondition("request number %d has already been used for other operations",
                              number);
  }
  return CachedResponse{.response = &*response,
                        .is_complete = number < last_number || client.attempt_count() == 0};
}

int32_t ResponseCache::BeginRequest(const v1::Record& record) {
  v1::StoredResponses& client = clients_[record.client()];
  auto& responses = *client.mutable_responses();
  if (responses.empty() || responses.rbegin()->number() != record.request_number()) {
    auto& digests = *client.mutable_request_digests();
    digests.Resize(responses.size(), 0);  // State formats 1 and 2 store no digests.
    if (responses.size() < kMaxResponsesPerClient) {
      responses.Add();
      digests.Add();
    } else {  // Evicts the oldest response and reuses its memory.
      std::rotate(responses.pointer_begin(), responses.pointer_begin() + 1,
                  responses.pointer_end());
      std::shift_left(digests.begin(), digests.end(), 1);
    }
    responses.rbegin()->Clear();
    responses.rbegin()->set_number(record.request_number());
    *digests.rbegin() = record.request_digest();
    client.set_client(record.client());
    client.set_attempt_count(0);
  }
  client.set_attempt_count(client.attempt_count() + 1);
  return client.attempt_count();
}

absl::StatusOr<v1::ScheduleResponse*> ResponseCache::GetOpenResponse(const v1::Record& record) {
  if (record.request_number() == 0) return nullptr;
  const auto entry = clients_.find(record.client());
  if (entry == clients_.end() || entry->second.attempt_count() == 0) {
    return Internal("a record belongs to request %d, but its client has no request in progress",
                    record.request_number());
  }
  return &*entry->second.mutable_responses()->rbegin();
}

void ResponseCache::SaveSnapshot(v1::StoredPoolState& snapshot) const {
  for (const auto& [client_id, client] : clients_) *snapshot.add_client_responses() = client;
}

absl::Status ResponseCache::LoadSnapshot(v1::StoredPoolState& snapshot) {
  for (v1::StoredResponses& client : *snapshot.mutable_client_responses()) {
    if (client.responses().empty()) {
      return absl::DataLossError(
          "the snapshot's response cache has a client with 0 responses; expected at least 1");
    }
    clients_[client.client()].Swap(&client);
  }
  return absl::OkStatus();
}

}  // namespace kvkeep
