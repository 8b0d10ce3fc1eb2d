#include "client/cpp/pending_pages.h"

#include "client/cpp/pool_impl.h"

namespace kvkeep::client {

absl::StatusOr<v1::LeaseResult> PendingPages::Take() const {
  if (!impl_->is_applied) {
    return FailedPrecondition(
        "the order for these pages has not been applied: its batch has not been sent, or the "
        "daemon "
        "rejected the order");
  }
  impl_->is_taken = true;
  return impl_->result;
}

}  // namespace kvkeep::client
