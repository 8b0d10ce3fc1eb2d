// The responses to each client's most recent numbered Schedule requests. A request that is resent
// after a lost response or a server crash is thus executed exactly once.
#pragma once

#include <cstdint>
#include <map>

#include "absl/status/statusor.h"
#include "kvkeep/v1/stored.pb.h"

namespace kvkeep {

// A component of PoolState. Deterministic and not thread-safe.
class ResponseCache {
 public:
  struct CachedResponse {
    // The cached response, or null for a new request. Valid until the cache is next modified.
    const v1::ScheduleResponse* response = nullptr;
    // False if the request still has to be executed, from the first operation without a result.
    bool is_complete = false;
  };

  // Looks up the request that the begin_request record `record` describes. Returns
  // kFailedPrecondition if its response has been evicted, or its number was used for other
  // operations.
  absl::StatusOr<CachedResponse> FindResponse(const v1::Record& record) const;

  // Opens a response for the begin_request record `record`, unless an earlier attempt opened one.
  // Returns the number of attempts at the request, including the current attempt.
  int32_t BeginRequest(const v1::Record& record);
  // Returns the open response of the request that `record` belongs to, or null if the request is
  // unnumbered. Returns kInternal if the client has no open response.
  absl::StatusOr<v1::ScheduleResponse*> GetOpenResponse(const v1::Record& record);
  // Marks the open response of `client_id` as complete.
  void EndRequest(uint64_t client_id) { clients_.at(client_id).set_attempt_count(0); }
  void RemoveClient(uint64_t client_id) { clients_.erase(client_id); }

  void SaveSnapshot(v1::StoredPoolState& snapshot) const;
  // Moves the responses out of `snapshot`. Returns kDataLoss if they are inconsistent.
  absl::Status LoadSnapshot(v1::StoredPoolState& snapshot);

 private:
  // The cached responses, keyed by client id. Each entry has at least one response.
  std::map<uint64_t, v1::StoredResponses> clients_;
};

}  // namespace kvkeep
