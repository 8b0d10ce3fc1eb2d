#include "client/cpp/pool_impl.h"

#include <algorithm>
#include <utility>

#include "client/cpp/worker.h"

namespace kvkeep::client {
namespace {

constexpr size_t kMaxRetainedFailures = 1024;

// Sets `member` of each of `sequence_ids` that has an entry in `cached_lengths`.
void UpdateCachedLengths(absl::Span<const uint64_t> sequence_ids, absl::Span<const int32_t> lengths,
                         int32_t SequenceLengths::* member,
                         absl::flat_hash_map<uint64_t, SequenceLengths>& cached_lengths) {
  for (size_t index = 0; index < sequence_ids.size(); ++index) {
    const auto entry = cached_lengths.find(sequence_ids[index]);
    if (entry != cached_lengths.end()) entry->second.*member = lengths[index];
  }
}

}  // namespace

void PoolImpl::RecordLengths(const v1::Order& order, const OrderHandles& handles,
                             const v1::Result& result) {
  if (result.has_sequence()) {
    lengths_[handles.sequence->id] = {result.sequence().length(), result.sequence().reserved()};
  } else if (order.has_step()) {
    UpdateCachedLengths(order.step().sequences(), result.step().lengths(),
                        &SequenceLengths::reserved, lengths_);
  } else if (order.has_commit()) {
    const StepImpl& step = *handles.step;
    if (step.may_have_trees) {
      // If a later step of a tree has failed, the commit succeeds without that tree's tokens.
      for (const uint64_t sequence_id : step.sequences) lengths_.erase(sequence_id);
    } else {
      UpdateCachedLengths(step.sequences, step.lengths, &SequenceLengths::committed, lengths_);
    }
  } else if (order.has_release()) {
    lengths_.erase(order.release().sequence());
  } else if (order.has_abort() || order.has_clear()) {
    lengths_.clear();
  }
}

void PoolImpl::RecordResults(const OrderList& orders, const v1::ScheduleResponse& response) {
  const AnnotatedMutexLock lock(&mutex_);
  for (int index = 0; index < std::min(response.results_size(), orders.size()); ++index) {
    RecordLengths(orders.request.orders(index), orders.handles[index], response.results(index));
  }
  if (response.failures().empty()) return;
  lengths_.clear();
  failures_.append_range(response.failures());
  failures_.erase(failures_.begin(),
                  failures_.end() - std::min(failures_.size(), kMaxRetainedFailures));
}

std::optional<SequenceLengths> PoolImpl::FindLengths(uint64_t sequence_id) {
  const AnnotatedMutexLock lock(&mutex_);
  const auto entry = lengths_.find(sequence_id);
  return entry == lengths_.end() ? std::nullopt : std::optional(entry->second);
}

void PoolImpl::InvalidateLengths() {
  const AnnotatedMutexLock lock(&mutex_);
  lengths_.clear();
}

std::vector<v1::StepFailure> PoolImpl::TakeFailures() {
  const AnnotatedMutexLock lock(&mutex_);
  return std::exchange(failures_, {});
}

void PoolImpl::AddWorker(Worker* worker) {
  const AnnotatedMutexLock lock(&workers_mutex_);
  workers_.push_back(worker);
}

void PoolImpl::RemoveWorker(Worker* worker) {
  const AnnotatedMutexLock lock(&workers_mutex_);
  std::erase(workers_, worker);
}

void PoolImpl::DetachUnusedWorkers() {
  const AnnotatedMutexLock lock(&workers_mutex_);
  for (Worker* worker : workers_) worker->DetachIfUnused();
}

void PoolImpl::DiscardCancelledPlans() {
  const AnnotatedMutexLock lock(&workers_mutex_);
  for (Worker* worker : workers_) worker->NextStep(absl::ZeroDuration()).IgnoreError();
}

}  // namespace kvkeep::client
