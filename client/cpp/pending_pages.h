// The result of an allocation or an acquisition that a Batch has queued.
#pragma once

#include <memory>

#include "absl/status/statusor.h"
#include "kvkeep/v1/orders.pb.h"

namespace kvkeep::client {

struct PendingPagesImpl;

// A thread-safe handle that is cheap to copy. If the last handle is destroyed before a successful
// Take, the pages are released, even if the order is applied later.
class PendingPages {
 public:
  // Returns the order's result, and makes the caller responsible for releasing its pages. Every
  // call returns the same result. Returns kFailedPrecondition unless the order has been applied.
  absl::StatusOr<v1::LeaseResult> Take() const;

 private:
  friend class Batch;
  explicit PendingPages(std::shared_ptr<PendingPagesImpl> impl) : impl_(std::move(impl)) {}

  std::shared_ptr<PendingPagesImpl> impl_;
};

}  // namespace kvkeep::client
