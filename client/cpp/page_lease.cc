#include "client/cpp/page_lease.h"

#include <algorithm>

#include "absl/cleanup/cleanup.h"
#include "client/cpp/page_lease_impl.h"
#include "kernels/base/thread.h"

namespace kvkeep::client {
namespace {

absl::Status ValidateLeaseOptions(const v1::PoolInfo& pool, const PageLeaseOptions& options) {
  if (std::ssize(options.workers) != pool.devices_size()) {
    return InvalidArgument("workers has %d ids; expected %d, one for each shard of pool %s",
                           options.workers.size(), pool.devices_size(), pool.name());
  }
  if (options.spare_pages < 0) {
    return InvalidArgument("spare_pages is %d; expected 0 or more", options.spare_pages);
  }
  if (options.timeout <= absl::ZeroDuration() || options.timeout == absl::InfiniteDuration()) {
    return InvalidArgument("timeout must be positive and finite, not %s",
                           absl::FormatDuration(options.timeout));
  }
  return absl::OkStatus();
}

// Returns the result of an empty allocation, which has the pool's page counts.
absl::StatusOr<v1::Result> QueryLeaseCounts(PoolImpl& pool) {
  v1::Order order;
  order.mutable_allocate_pages();
  return pool.sender().ExecuteOrder(std::move(order));
}

// Records that the client has a lease for `pool`, or returns an error if it has had one.
absl::Status RegisterPageLease(const PoolImpl& pool) {
  ClientImpl& client = pool.client();
  const absl::MutexLock lock(&client.pools_mutex);
  if (client.leased_pool_ids.insert(pool.info().id()).second) return absl::OkStatus();
  return FailedPrecondition(
      "this client has already created a lease for pool %s; connect again to create another",
      pool.info().name());
}

void UnregisterPageLease(const PoolImpl& pool) {
  ClientImpl& client = pool.client();
  const absl::MutexLock lock(&client.pools_mutex);
  client.leased_pool_ids.erase(pool.info().id());
}

}  // namespace

bool PagePrefetch::IsDone() const {
  return progress_ == nullptr || lease_->IsPrefetchDone(*progress_);
}

absl::StatusOr<bool> PagePrefetch::Wait(absl::Duration timeout) const {
  if (!IsDone()) KVKEEP_RETURN_IF_ERROR(lease_->WaitForPrefetch(*progress_, timeout));
  return IsDone();
}

absl::StatusOr<std::unique_ptr<PageLease>> PageLease::Create(const Pool& pool,
                                                             const PageLeaseOptions& options) {
  KVKEEP_RETURN_IF_ERROR(ValidateLeaseOptions(pool.info(), options));
  KVKEEP_ASSIGN_OR_RETURN(const v1::PoolStatus status, pool.Describe());
  KVKEEP_RETURN_IF_ERROR(RegisterPageLease(*pool.impl_));
  absl::Cleanup unregister = [&] { UnregisterPageLease(*pool.impl_); };
  KVKEEP_RETURN_IF_ERROR(pool.BindWorkers(options.workers));
  std::unique_ptr<BoundWorkers> workers;
  if (pool.info().opaque() && !pool.impl_->connection().remote()) {
    const bool uses_mps = std::ranges::any_of(status.workers(), &v1::WorkerInfo::uses_mps);
    KVKEEP_ASSIGN_OR_RETURN(workers, BoundWorkers::Create(*pool.impl_, options.workers, uses_mps));
  }
  KVKEEP_ASSIGN_OR_RETURN(const v1::Result counts, QueryLeaseCounts(*pool.impl_));
  const auto impl = std::make_shared<PageLeaseImpl>(pool.impl_, options, !status.tiers().empty(),
                                                    std::move(workers), counts.lease());
  // The thread is detached, so that it can still return the pages if a hung daemon responds after
  // the lease is destroyed.
  KVKEEP_ASSIGN_OR_RETURN(std::thread thread, StartThread([impl] { impl->RunMessageLoop(); }));
  thread.detach();
  std::move(unregister).Cancel();
  std::unique_ptr<PageLease> lease(new PageLease(impl));
  KVKEEP_RETURN_IF_ERROR(lease->FlushAndWait());
  return lease;
}

PageLease::~PageLease() {
  // In a forked child the thread does not exist, and its reference keeps `impl_` from being freed.
  if (!impl_->pool().connection().is_in_forked_child()) impl_->StartClosing();
}

PageLeaseState PageLease::state() const { return impl_->GetState(); }

uint64_t PageLease::fence() const { return impl_->QueryPages(&LeasedPages::fence); }

int32_t PageLease::spare_page_count() const {
  return impl_->QueryPages(&LeasedPages::spare_page_count);
}

int32_t PageLease::held_page_count() const {
  return impl_->QueryPages(&LeasedPages::held_page_count);
}

int32_t PageLease::available_page_count() const {
  return impl_->QueryPages(&LeasedPages::available_page_count);
}

absl::StatusOr<int32_t> PageLease::EnsureSparePages(int32_t count) {
  return impl_->EnsureSparePages(count);
}

absl::StatusOr<std::vector<int32_t>> PageLease::TakePages(int32_t count) {
  return impl_->TakePages(count);
}

absl::StatusOr<std::vector<int32_t>> PageLease::AcquirePages(v1::Prompt key_list,
                                                             bool resident_only) {
  if (!resident_only) {
    KVKEEP_ASSIGN_OR_RETURN(const PagePrefetch prefetch, PrefetchPages(key_list));
    KVKEEP_RETURN_IF_ERROR(prefetch.Wait().status());
  }
  return impl_->AcquireResidentPages(std::move(key_list));
}

absl::StatusOr<PagePrefetch> PageLease::PrefetchPages(v1::Prompt key_list) {
  KVKEEP_ASSIGN_OR_RETURN(std::shared_ptr<PrefetchProgress> progress,
                          impl_->PrefetchPages(std::move(key_list)));
  return PagePrefetch(impl_, std::move(progress));
}

uint64_t PageLease::AdvanceFence() { return impl_->AdvanceFence(); }

absl::Status PageLease::PublishPages(const std::string& scope, std::vector<v1::PublishedPage> pages,
                                     uint64_t fence) {
  v1::PublishPagesOrder publication;
  publication.set_scope(scope);
  publication.set_fence(fence);
  const int32_t page_tokens = impl_->pool().info().page_tokens();
  for (v1::PublishedPage& page : pages) {
    if (!page.tokens().empty() && page.tokens_size() != page_tokens) {
      return InvalidArgument("page %d has %d tokens; expected none, or the pool's page_tokens=%d",
                             page.page(), page.tokens_size(), page_tokens);
    }
    *publication.add_pages() = std::move(page);
  }
  return impl_->PublishPages(std::move(publication));
}

absl::Status PageLease::ReleasePages(absl::Span<const int32_t> pages,
                                     const ReleaseOptions& options) {
  return impl_->ReleasePages(pages, options);
}

absl::Status PageLease::SetMinimum(int32_t page_count) { return impl_->SetMinimum(page_count); }

void PageLease::Flush() { impl_->Flush(); }

absl::Status PageLease::FlushAndWait() { return impl_->FlushAndWait(); }

absl::Status PageLease::Close() {
  if (impl_->pool().connection().is_in_forked_child()) return absl::OkStatus();
  impl_->StartClosing();
  return impl_->WaitUntilClosed();
}

}  // namespace kvkeep::client
