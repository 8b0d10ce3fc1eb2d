// One end of an ordered message connection between two daemons. Not thread-safe.
//
// A call that fails has closed the link. After a failure or destruction, the link accesses no
// buffer that was passed to it. A wait fails once no message has completed for the link's timeout.
#pragma once

#include <cstdint>

#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "kvkeep/v1/peer.pb.h"
#include "server/base/timed_wait.h"

namespace kvkeep {

class DataLink {
 public:
  // The information that the remote end needs in order to connect.
  using Address = v1::PeerHello::Lane;

  virtual ~DataLink() = default;

  virtual Address GetAddress() const = 0;
  // Both ends must call ConnectToPeer before they start a message.
  virtual absl::Status ConnectToPeer(const Address& remote_address, CancelCheck is_cancelled) = 0;

  // StartSend and StartReceive start transferring `bytes`, in host memory, and return a message id
  // for WaitForMessage. The remote end must start the opposite operation with the same size.
  virtual absl::StatusOr<int64_t> StartSend(absl::Span<const char> bytes) = 0;
  virtual absl::StatusOr<int64_t> StartReceive(absl::Span<char> bytes) = 0;
  // Blocks until the message with `message_id` and all earlier ones have released their buffers.
  // Returns immediately for id 0.
  virtual absl::Status WaitForMessage(int64_t message_id, CancelCheck is_cancelled) = 0;
};

}  // namespace kvkeep
