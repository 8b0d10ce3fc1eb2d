#include "client/cpp/batch.h"

#include <algorithm>
#include <utility>

#include "client/cpp/annotated_mutex.h"
#include "client/cpp/pool_impl.h"
#include "proto/cpp/conversions.h"

namespace kvkeep::client {
namespace {

void FillStepOrder(absl::Span<const Extend> extends, absl::Span<const uint64_t> workers,
                   v1::StepOrder& order) {
  AssignRepeatedField(*order.mutable_workers(), workers);
  order.mutable_sequences()->Reserve(extends.size());
  order.mutable_counts()->Reserve(extends.size());
  bool is_decode_only = true;
  for (const Extend& extend : extends) {
    if (extend.clip_to_prompt || extend.lookahead != 0 || !extend.parents.empty()) {
      v1::Extension& extension = *order.add_extensions();
      extension.set_index(order.sequences_size());
      extension.set_clip_to_prompt(extend.clip_to_prompt);
      extension.set_lookahead(extend.lookahead);
      AssignRepeatedField(*extension.mutable_parents(), extend.parents);
    }
    order.mutable_sequences()->AddAlreadyReserved(extend.sequence);
    order.mutable_counts()->AddAlreadyReserved(extend.tokens);
    is_decode_only &= extend.tokens == 1;
  }
  if (is_decode_only) order.clear_counts();
}

// Returns whether the daemon rejected a step because a worker's plan ring is full.
bool IsRingFull(const OrderOutcome& outcome) {
  return outcome.step_rejected && absl::IsResourceExhausted(outcome.status) &&
         !GetPageShortfall(outcome.status);
}

}  // namespace

struct Batch::State {
  v1::CommitOrder& AddCommitOrder(std::shared_ptr<const StepImpl> step)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex) {
    const uint64_t step_id = step->id;
    v1::CommitOrder& order = *queued_orders.AddOrder({.step = std::move(step)}).mutable_commit();
    order.set_step(step_id);
    order.set_settle(commits_wait_for_workers);
    return order;
  }

  // Sends all queued orders, followed by the order for `new_step` if that is not null.
  absl::Status SendOrders(const std::shared_ptr<StepImpl>& new_step = nullptr,
                          absl::Span<const Extend> extends = {},
                          absl::Span<const uint64_t> workers = {}) ABSL_LOCKS_EXCLUDED(mutex) {
    Deadline deadline(pool->connection().timeout());
    KVKEEP_ASSIGN_OR_RETURN(const InterruptibleMutex::Lock call_lock,
                            pool->sender().AcquireLock(deadline));
    pool->sender().call_mutex().AssertHeld();
    {
      const AnnotatedMutexLock lock(&mutex);
      queued_orders.MoveTail(0, sending_orders);
      sending_count = sending_orders.size();
    }
    if (new_step != nullptr) {
      FillStepOrder(extends, workers,
                    *sending_orders.AddOrder({.new_step = new_step}).mutable_step());
    }
    OrderOutcome outcome = pool->sender().SendOrders(sending_orders, response, deadline);
    if (IsRingFull(outcome)) {
      pool->DiscardCancelledPlans();
      outcome = pool->sender().SendOrders(sending_orders, response, deadline);
    }
    if (sending_orders.EndsWithStep()) sending_orders.RemoveLastOrder();
    const AnnotatedMutexLock lock(&mutex);
    sending_count = sending_orders.size();
    return outcome.status;
  }

  const std::shared_ptr<PoolImpl> pool;
  const bool commits_wait_for_workers;

  AnnotatedMutex mutex;  // Never held while waiting for the daemon.
  OrderList queued_orders ABSL_GUARDED_BY(mutex);
  int sending_count ABSL_GUARDED_BY(mutex) = 0;  // The size of `sending_orders`, for size().

  // The orders in `sending_orders` precede the orders in `queued_orders`.
  OrderList sending_orders ABSL_GUARDED_BY(pool->sender().call_mutex());
  // The last response, stored as a member so that each step reuses its allocations.
  v1::ScheduleResponse response ABSL_GUARDED_BY(pool->sender().call_mutex());
};

Batch::Batch(const Pool& pool) : Batch(pool.impl_) {}

Batch::Batch(std::shared_ptr<PoolImpl> pool, bool commits_wait_for_workers)
    : state_(new State{std::move(pool), commits_wait_for_workers}) {}

Batch::~Batch() = default;

Sequence Batch::CreateSequenceHandle() const {
  auto sequence = std::make_shared<SequenceImpl>();
  sequence->pool = state_->pool;
  sequence->id = ++state_->pool->client().last_sequence_id;
  sequence->cached_tokens = Sequence::kNotApplied;
  return Sequence(std::move(sequence));
}

Sequence Batch::Admit(v1::Prompt prompt, const LoadOptions& load) {
  const AnnotatedMutexLock lock(&state_->mutex);
  Sequence sequence = CreateSequenceHandle();
  v1::AdmitOrder& order = *state_->queued_orders.AddOrder({sequence.impl_}).mutable_admit();
  order.set_sequence(sequence.id());
  *order.mutable_prompt() = std::move(prompt);
  order.set_resident_only(load.resident_only);
  if (!load.peer.empty()) order.set_peer(load.peer);
  return sequence;
}

void Batch::Prefetch(v1::Prompt prompt, const std::string& peer) {
  const AnnotatedMutexLock lock(&state_->mutex);
  v1::PrefetchOrder& order = *state_->queued_orders.AddOrder({}).mutable_prefetch();
  *order.mutable_prompt() = std::move(prompt);
  order.set_peer(peer);
}

Sequence Batch::Fork(const Sequence& parent, std::optional<int32_t> at) {
  const AnnotatedMutexLock lock(&state_->mutex);
  Sequence child = CreateSequenceHandle();
  v1::ForkOrder& order =
      *state_->queued_orders.AddOrder({child.impl_, parent.impl_}).mutable_fork();
  order.set_parent(parent.id());
  order.set_child(child.id());
  if (at) order.set_at(*at);
  return child;
}

void Batch::Truncate(const Sequence& sequence, int32_t length) {
  const AnnotatedMutexLock lock(&state_->mutex);
  v1::TruncateOrder& order = *state_->queued_orders.AddOrder({sequence.impl_}).mutable_truncate();
  order.set_sequence(sequence.id());
  order.set_length(length);
}

void Batch::Pop(const Sequence& sequence, int32_t tokens) {
  const AnnotatedMutexLock lock(&state_->mutex);
  v1::TruncateOrder& order = *state_->queued_orders.AddOrder({sequence.impl_}).mutable_truncate();
  order.set_sequence(sequence.id());
  order.set_pop(tokens);
}

void Batch::Accept(const Sequence& sequence, int32_t leaf, TokenIds ids) {
  const AnnotatedMutexLock lock(&state_->mutex);
  v1::AcceptOrder& order = *state_->queued_orders.AddOrder({sequence.impl_}).mutable_accept();
  order.set_sequence(sequence.id());
  order.set_leaf(leaf);
  AssignRepeatedField(*order.mutable_ids(), ids);
}

void Batch::SetWindow(const Sequence& sequence, const v1::Window& window) {
  const AnnotatedMutexLock lock(&state_->mutex);
  v1::SetWindowOrder& order =
      *state_->queued_orders.AddOrder({sequence.impl_}).mutable_set_window();
  order.set_sequence(sequence.id());
  *order.mutable_window() = window;
}

void Batch::Release(const Sequence& sequence, bool preempt) {
  const AnnotatedMutexLock lock(&state_->mutex);
  v1::ReleaseOrder& order = *state_->queued_orders.AddOrder({sequence.impl_}).mutable_release();
  order.set_sequence(sequence.id());
  order.set_preempt(preempt);
}

PendingPages Batch::CreatePagesHandle() const {
  auto pages = std::make_shared<PendingPagesImpl>();
  pages->pool = state_->pool;
  return PendingPages(std::move(pages));
}

PendingPages Batch::AllocatePages(int32_t count) {
  const AnnotatedMutexLock lock(&state_->mutex);
  PendingPages pages = CreatePagesHandle();
  state_->queued_orders.AddOrder({.pages = pages.impl_}).mutable_allocate_pages()->set_count(count);
  return pages;
}

void Batch::PublishPages(const std::string& scope, std::vector<v1::PublishedPage> pages,
                         uint64_t fence) {
  const AnnotatedMutexLock lock(&state_->mutex);
  v1::PublishPagesOrder& order = *state_->queued_orders.AddOrder({}).mutable_publish_pages();
  order.set_scope(scope);
  for (v1::PublishedPage& page : pages) *order.add_pages() = std::move(page);
  order.set_fence(fence);
}

PendingPages Batch::AcquirePages(v1::Prompt key_list, const LoadOptions& load) {
  const AnnotatedMutexLock lock(&state_->mutex);
  PendingPages pages = CreatePagesHandle();
  v1::AcquirePagesOrder& order =
      *state_->queued_orders.AddOrder({.pages = pages.impl_}).mutable_acquire_pages();
  *order.mutable_prompt() = std::move(key_list);
  order.set_resident_only(load.resident_only);
  order.set_peer(load.peer);
  return pages;
}

void Batch::ReleasePages(absl::Span<const int32_t> pages, const ReleaseOptions& options) {
  const AnnotatedMutexLock lock(&state_->mutex);
  v1::ReleasePagesOrder& order = *state_->queued_orders.AddOrder({}).mutable_release_pages();
  AssignRepeatedField(*order.mutable_pages(), pages);
  order.set_fence(options.fence);
  order.set_preempt(options.preempt);
  order.set_evict_first(options.evict_first);
}

void Batch::BindWorkers(absl::Span<const uint64_t> workers) {
  const AnnotatedMutexLock lock(&state_->mutex);
  v1::BindWorkersOrder& order = *state_->queued_orders.AddOrder({}).mutable_bind_workers();
  AssignRepeatedField(*order.mutable_workers(), workers);
}

void Batch::ReservePages(int32_t min_pages) {
  const AnnotatedMutexLock lock(&state_->mutex);
  state_->queued_orders.AddOrder({}).mutable_reserve_pages()->set_min_pages(min_pages);
}

// The daemon cannot verify the owner of `step`, because step ids are unique only within a pool.
absl::Status Batch::CheckStepOwner(const client::Step& step) const {
  if (step.impl_->pool == state_->pool) return absl::OkStatus();
  return InvalidArgument("step %d of pool %s is not this client's step in pool %s", step.id(),
                         step.impl_->pool->info().name(), state_->pool->info().name());
}

absl::Status Batch::Commit(const client::Step& step, TokenIds ids) {
  KVKEEP_RETURN_IF_ERROR(CheckStepOwner(step));
  const AnnotatedMutexLock lock(&state_->mutex);
  AssignRepeatedField(*state_->AddCommitOrder(step.impl_).mutable_ids(), ids);
  return absl::OkStatus();
}

absl::Status Batch::Commit(const client::Step& step, absl::Span<const SequenceIds> ids) {
  KVKEEP_RETURN_IF_ERROR(CheckStepOwner(step));
  const AnnotatedMutexLock lock(&state_->mutex);
  v1::CommitOrder& order = state_->AddCommitOrder(step.impl_);
  for (const SequenceIds& sequence_ids : ids) {
    order.add_sequences(sequence_ids.sequence);
    order.add_counts(sequence_ids.ids.size());
    order.mutable_ids()->Add(sequence_ids.ids.begin(), sequence_ids.ids.end());
  }
  return absl::OkStatus();
}

absl::Status Batch::Abort(const client::Step& step) {
  KVKEEP_RETURN_IF_ERROR(CheckStepOwner(step));
  const AnnotatedMutexLock lock(&state_->mutex);
  state_->queued_orders.AddOrder({.step = step.impl_}).mutable_abort()->set_step(step.id());
  return absl::OkStatus();
}

int Batch::size() const {
  const AnnotatedMutexLock lock(&state_->mutex);
  return state_->sending_count + state_->queued_orders.size();
}

absl::Status Batch::Send() { return state_->SendOrders(); }

absl::StatusOr<Step> Batch::Step(absl::Span<const Extend> extends,
                                 absl::Span<const uint64_t> workers) {
  std::shared_ptr<StepImpl> step = std::make_shared<ReservedStepImpl>();
  step->pool = state_->pool;
  step->may_have_trees =
      std::ranges::any_of(extends, [](const Extend& extend) { return !extend.parents.empty(); });
  KVKEEP_RETURN_IF_ERROR(state_->SendOrders(step, extends, workers));
  return client::Step(std::move(step));
}

}  // namespace kvkeep::client
