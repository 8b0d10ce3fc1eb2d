#include "client/cpp/sequence.h"

#include <algorithm>
#include <utility>

#include "absl/time/clock.h"
#include "client/cpp/batch.h"
#include "client/cpp/pool_impl.h"
#include "client/cpp/row_transfer.h"
#include "kernels/base/status_macros.h"

namespace kvkeep::client {
namespace {

// How long a ticket prevents the release of a sequence that has no handle.
constexpr absl::Duration kTicketLifetime = absl::Seconds(60);

absl::StatusOr<SequenceLengths> GetLengths(const Sequence& sequence, PoolImpl& pool) {
  if (const std::optional<SequenceLengths> lengths = pool.FindLengths(sequence.id())) {
    return *lengths;
  }
  KVKEEP_ASSIGN_OR_RETURN(const v1::SequenceResult result, sequence.Describe());
  return SequenceLengths{result.length(), result.reserved()};
}

}  // namespace

uint64_t Sequence::id() const { return impl_->id; }
int32_t Sequence::cached_tokens() const { return impl_->cached_tokens; }

absl::StatusOr<int32_t> Sequence::Length() const {
  KVKEEP_ASSIGN_OR_RETURN(const SequenceLengths lengths, GetLengths(*this, *impl_->pool));
  return lengths.committed;
}

absl::StatusOr<int32_t> Sequence::Reserved() const {
  KVKEEP_ASSIGN_OR_RETURN(const SequenceLengths lengths, GetLengths(*this, *impl_->pool));
  return lengths.reserved;
}

absl::StatusOr<v1::SequenceResult> Sequence::Describe() const {
  v1::Order order;
  order.mutable_describe()->set_sequence(id());
  KVKEEP_ASSIGN_OR_RETURN(const v1::Result result,
                          impl_->pool->sender().ExecuteOrder(std::move(order), {impl_}));
  return result.sequence();
}

absl::StatusOr<Sequence> Sequence::Fork(std::optional<int32_t> at) const {
  Batch batch(impl_->pool);
  Sequence child = batch.Fork(*this, at);
  KVKEEP_RETURN_IF_ERROR(batch.Send());
  return child;
}

absl::Status Sequence::Truncate(int32_t length) const {
  Batch batch(impl_->pool);
  batch.Truncate(*this, length);
  return batch.Send();
}

absl::Status Sequence::Pop(int32_t tokens) const {
  Batch batch(impl_->pool);
  batch.Pop(*this, tokens);
  return batch.Send();
}

absl::Status Sequence::Accept(int32_t leaf, TokenIds ids) const {
  Batch batch(impl_->pool);
  batch.Accept(*this, leaf, ids);
  return batch.Send();
}

absl::Status Sequence::SetWindow(const v1::Window& window) const {
  Batch batch(impl_->pool);
  batch.SetWindow(*this, window);
  return batch.Send();
}

absl::Status Sequence::Release(bool preempt) const {
  Batch batch(impl_->pool);
  batch.Release(*this, preempt);
  return batch.Send();
}

absl::Status Sequence::Close() const {
  PoolImpl& pool = *impl_->pool;
  pool.sender().DeferRelease(*impl_, /*wait_for_users=*/false);
  if (!pool.connection().CheckConnectionAlive().ok()) return absl::OkStatus();
  return pool.sender().FlushDeferredWork(Deadline::CreateForCleanup(pool.connection().timeout()));
}

absl::StatusOr<KeysAndValues> Sequence::Read(int32_t layer, const ReadOptions& options) const {
  KVKEEP_RETURN_IF_ERROR(impl_->pool->sender().FlushDeferredWork());
  return ReadRows(*impl_, layer, options);
}

absl::Status Sequence::Write(const Tensor& keys, const Tensor& values, TokenIds ids,
                             Stream stream) const {
  KVKEEP_ASSIGN_OR_RETURN(const RowTensors rows, ValidateRows(keys, values, impl_->pool->info()));
  // If the server exits during the write, a comparison with the length in `before` determines
  // whether the rows were committed.
  KVKEEP_ASSIGN_OR_RETURN(const v1::SequenceResult before, Describe());
  if (rows.token_count() == 0 && ids.empty()) return absl::OkStatus();
  for (int attempt = 1;; ++attempt) {
    absl::Status status = WriteRows(*impl_, rows, ids, stream);
    if (absl::IsDeadlineExceeded(status) || absl::IsCancelled(status)) return status;
    KVKEEP_ASSIGN_OR_RETURN(const v1::SequenceResult after, Describe());
    if (!absl::IsUnavailable(status) || attempt == kMaxAttempts) return status;
    if (after.length() == before.length() + rows.token_count()) return absl::OkStatus();
  }
}

absl::StatusOr<std::string> Sequence::Ticket() const {
  KVKEEP_ASSIGN_OR_RETURN(const int32_t length, Length());
  impl_->ticket_expiry_unix_nanos = absl::ToUnixNanos(absl::Now() + kTicketLifetime);
  // ParseTicket in pool.cc parses the ticket string.
  return absl::StrFormat("%x-%x-%d", impl_->pool->client_id(), id(), length);
}

}  // namespace kvkeep::client
