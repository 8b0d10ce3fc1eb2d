#include "client/cpp/step.h"

#include "client/cpp/batch.h"
#include "client/cpp/pool_impl.h"
#include "kernels/base/status_macros.h"

namespace kvkeep::client {

uint64_t Step::id() const { return impl_->id; }
uint64_t Step::pool_id() const { return impl_->pool->info().id(); }
absl::Span<const uint64_t> Step::sequences() const { return impl_->sequences; }
absl::Span<const int32_t> Step::counts() const { return impl_->counts; }
absl::Span<const int32_t> Step::lengths() const { return impl_->lengths; }

absl::Status Step::Commit(TokenIds ids) const {
  Batch batch(impl_->pool, /*commits_wait_for_workers=*/true);
  KVKEEP_RETURN_IF_ERROR(batch.Commit(*this, ids));
  return batch.Send();
}

absl::Status Step::Commit(absl::Span<const SequenceIds> ids) const {
  Batch batch(impl_->pool, /*commits_wait_for_workers=*/true);
  KVKEEP_RETURN_IF_ERROR(batch.Commit(*this, ids));
  return batch.Send();
}

absl::Status Step::Abort() const {
  Batch batch(impl_->pool);
  KVKEEP_RETURN_IF_ERROR(batch.Abort(*this));
  return batch.Send();
}

absl::Status Step::Wait(absl::Duration timeout) const {
  PoolImpl& pool = *impl_->pool;
  KVKEEP_RETURN_IF_ERROR(pool.sender().FlushDeferredWork());
  v1::WaitStepRequest request;
  request.set_client(pool.client_id());
  request.set_pool(pool_id());
  request.set_step(id());
  request.set_timeout_seconds(absl::ToDoubleSeconds(timeout));
  KVKEEP_RETURN_IF_ERROR(pool.connection().CallRpc(kWaitStepRpc, request, timeout).status());
  // The response to any Schedule message, even an empty one, reports step failures.
  return Batch(impl_->pool).Send();
}

}  // namespace kvkeep::client
