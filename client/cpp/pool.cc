#include "client/cpp/pool.h"

#include <utility>

#include "absl/strings/numbers.h"
#include "absl/strings/str_split.h"
#include "client/cpp/batch.h"
#include "client/cpp/pool_impl.h"
#include "kernels/base/quote.h"
#include "proto/cpp/conversions.h"

namespace kvkeep::client {
namespace {

// Executes an order on a prompt, and returns the number of its tokens that are cached.
absl::StatusOr<int32_t> ExecutePrefixOrder(PoolImpl& pool, v1::Order order) {
  KVKEEP_ASSIGN_OR_RETURN(const v1::Result result, pool.sender().ExecuteOrder(std::move(order)));
  return result.tokens();
}

absl::StatusOr<std::vector<int32_t>> SendAndTakePages(Batch& batch, const PendingPages& pages) {
  KVKEEP_RETURN_IF_ERROR(batch.Send());
  KVKEEP_ASSIGN_OR_RETURN(const v1::LeaseResult result, pages.Take());
  return std::vector(result.pages().begin(), result.pages().end());
}

// Parses the result of Sequence::Ticket.
absl::StatusOr<v1::Ticket> ParseTicket(const std::string& text) {
  const std::vector<absl::string_view> parts = absl::StrSplit(text, absl::MaxSplits('-', 2));
  uint64_t client_id = 0;
  uint64_t sequence_id = 0;
  int32_t length = 0;
  if (parts.size() != 3 || !absl::SimpleHexAtoi(parts[0], &client_id) ||
      !absl::SimpleHexAtoi(parts[1], &sequence_id) || !absl::SimpleAtoi(parts[2], &length) ||
      length < 0) {
    return InvalidArgument("%s is not a ticket; expected the result of Sequence.ticket",
                           Quote(text));
  }
  v1::Ticket ticket;
  ticket.set_client(client_id);
  ticket.set_sequence(sequence_id);
  ticket.set_length(length);
  return ticket;
}

}  // namespace

v1::Prompt MakePrompt(const std::string& scope, TokenIds tokens) {
  v1::Prompt prompt;
  prompt.set_scope(scope);
  AssignRepeatedField(*prompt.mutable_tokens(), tokens);
  return prompt;
}

v1::Prompt MakeKeyList(const std::string& scope, absl::Span<const std::string> keys) {
  v1::Prompt prompt;
  prompt.set_scope(scope);
  prompt.mutable_keys()->Assign(keys.begin(), keys.end());
  return prompt;
}

const v1::PoolInfo& Pool::info() const { return impl_->info(); }

absl::StatusOr<v1::PoolStatus> Pool::Describe() const {
  KVKEEP_RETURN_IF_ERROR(impl_->sender().FlushDeferredWork());
  v1::GetPoolRequest request;
  request.set_name(info().name());
  KVKEEP_ASSIGN_OR_RETURN(auto response, impl_->connection().CallRpc(kGetPoolRpc, request));
  if (response.pool().info().id() != info().id()) {
    return NotFound("pool %s has been deleted, and a new pool has the same name", info().name());
  }
  return std::move(*response.mutable_pool());
}

absl::StatusOr<Sequence> Pool::Admit(v1::Prompt prompt, const LoadOptions& load) const {
  Batch batch(*this);
  Sequence sequence = batch.Admit(std::move(prompt), load);
  KVKEEP_RETURN_IF_ERROR(batch.Send());
  return sequence;
}

absl::StatusOr<Sequence> Pool::Receive(const v1::Prompt& prompt, const std::string& peer,
                                       const std::string& ticket) const {
  if (peer.empty()) return InvalidArgument("peer is empty; name a peer to receive from");
  v1::ReceiveSequenceRequest request;
  KVKEEP_ASSIGN_OR_RETURN(*request.mutable_ticket(), ParseTicket(ticket));
  if (prompt.tokens_size() < request.ticket().length()) {
    return InvalidArgument("the prompt has %d tokens, but the ticket is for %d",
                           prompt.tokens_size(), request.ticket().length());
  }
  request.set_client(impl_->client_id());
  request.set_pool(info().id());
  request.set_scope(prompt.scope());
  request.set_peer(peer);
  const auto receive_rows = [&](const Sequence& sequence) {
    request.set_sequence(sequence.id());
    KVKEEP_ASSIGN_OR_RETURN(const auto response,
                            impl_->connection().CallRpc(kReceiveSequenceRpc, request));
    KVKEEP_RETURN_IF_ERROR(ToStatus(response.refusal()));
    KVKEEP_ASSIGN_OR_RETURN(const v1::SequenceResult result, sequence.Describe());
    sequence.impl_->cached_tokens = result.length();
    return absl::OkStatus();
  };
  // If the peer had not indexed all of its pages yet, the admission finds too short a prefix for a
  // sliding-window model. The peer returns kOutOfRange after indexing them, so one retry suffices.
  for (int attempt = 1;; ++attempt) {
    KVKEEP_ASSIGN_OR_RETURN(Sequence sequence, Admit(prompt, {.peer = peer}));
    const absl::Status status = receive_rows(sequence);
    if (status.ok()) return sequence;
    sequence.Close().IgnoreError();
    if (!absl::IsOutOfRange(status) || attempt == 2) return status;
  }
}

absl::StatusOr<Step> Pool::Step(absl::Span<const Extend> extends,
                                absl::Span<const uint64_t> workers) const {
  return Batch(*this).Step(extends, workers);
}

absl::StatusOr<std::vector<int32_t>> Pool::AllocatePages(int32_t count) const {
  Batch batch(*this);
  return SendAndTakePages(batch, batch.AllocatePages(count));
}

absl::Status Pool::PublishPages(const std::string& scope, std::vector<v1::PublishedPage> pages,
                                uint64_t fence) const {
  Batch batch(*this);
  batch.PublishPages(scope, std::move(pages), fence);
  return batch.Send();
}

absl::StatusOr<std::vector<int32_t>> Pool::AcquirePages(v1::Prompt key_list,
                                                        const LoadOptions& load) const {
  Batch batch(*this);
  return SendAndTakePages(batch, batch.AcquirePages(std::move(key_list), load));
}

absl::Status Pool::ReleasePages(absl::Span<const int32_t> pages,
                                const ReleaseOptions& options) const {
  Batch batch(*this);
  batch.ReleasePages(pages, options);
  return batch.Send();
}

absl::Status Pool::BindWorkers(absl::Span<const uint64_t> workers) const {
  Batch batch(*this);
  batch.BindWorkers(workers);
  return batch.Send();
}

absl::Status Pool::ReservePages(int32_t min_pages) const {
  Batch batch(*this);
  batch.ReservePages(min_pages);
  return batch.Send();
}

absl::StatusOr<int32_t> Pool::Match(v1::Prompt prompt, bool resident_only) const {
  v1::Order order;
  *order.mutable_match()->mutable_prompt() = std::move(prompt);
  order.mutable_match()->set_resident_only(resident_only);
  return ExecutePrefixOrder(*impl_, std::move(order));
}

absl::StatusOr<int32_t> Pool::Prefetch(v1::Prompt prompt, const std::string& peer) const {
  v1::Order order;
  *order.mutable_prefetch()->mutable_prompt() = std::move(prompt);
  order.mutable_prefetch()->set_peer(peer);
  return ExecutePrefixOrder(*impl_, std::move(order));
}

absl::StatusOr<int32_t> Pool::Pin(v1::Prompt prompt, absl::Duration duration) const {
  v1::Order order;
  *order.mutable_pin()->mutable_prompt() = std::move(prompt);
  order.mutable_pin()->set_seconds(absl::ToDoubleSeconds(duration));
  return ExecutePrefixOrder(*impl_, std::move(order));
}

absl::StatusOr<int32_t> Pool::Prioritize(v1::Prompt prompt, int32_t priority) const {
  v1::Order order;
  *order.mutable_prioritize()->mutable_prompt() = std::move(prompt);
  order.mutable_prioritize()->set_priority(priority);
  return ExecutePrefixOrder(*impl_, std::move(order));
}

absl::StatusOr<int64_t> Pool::DropScope(const std::string& scope) const {
  v1::Order order;
  order.mutable_drop_scope()->set_scope(scope);
  KVKEEP_ASSIGN_OR_RETURN(const v1::Result result, impl_->sender().ExecuteOrder(std::move(order)));
  return result.pages();
}

absl::Status Pool::Clear(bool keep_index) const {
  v1::Order order;
  order.mutable_clear()->set_keep_index(keep_index);
  return impl_->sender().ExecuteOrder(std::move(order)).status();
}

absl::Status Pool::Sync() const {
  KVKEEP_RETURN_IF_ERROR(impl_->sender().FlushDeferredWork());
  // The message has no number, so that it does not block the client's other messages to the pool.
  v1::ScheduleOnceRequest request;
  request.mutable_request()->set_client(impl_->client_id());
  request.mutable_request()->set_pool(info().id());
  request.mutable_request()->add_orders()->mutable_sync();
  KVKEEP_ASSIGN_OR_RETURN(const auto response,
                          impl_->connection().CallRpc(kScheduleOnceRpc, request));
  impl_->RecordResults({}, response.response());
  return ToStatus(response.response().refusal());
}

absl::StatusOr<v1::PoolStatus> Pool::Resize(const std::string& size, int32_t pages) const {
  if (!size.empty() && pages != 0) {
    return InvalidArgument("specify size or pages, not both (got size=%s, pages=%d)", Quote(size),
                           pages);
  }
  // The request identifies the pool by name, which a new pool may have reused.
  KVKEEP_RETURN_IF_ERROR(Describe().status());
  v1::ResizePoolRequest request;
  request.set_name(info().name());
  size.empty() ? request.set_pages(pages) : request.set_size(size);
  KVKEEP_ASSIGN_OR_RETURN(auto response, impl_->connection().CallRpc(kResizePoolRpc, request));
  return std::move(*response.mutable_pool());
}

std::vector<v1::StepFailure> Pool::TakeFailures() const { return impl_->TakeFailures(); }

}  // namespace kvkeep::client
