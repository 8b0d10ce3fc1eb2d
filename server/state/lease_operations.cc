#include "server/state/lease_operations.h"

#include <algorithm>
#include <ranges>
#include <utility>
#include <vector>

#include "kernels/base/status_macros.h"
#include "server/cache/index/key_list.h"

namespace kvkeep {
namespace {

absl::Status BindWorkers(LeaseTable& leases, WorkerTable& workers, ClientId client,
                         absl::Span<const uint64_t> worker_ids) {
  KVKEEP_RETURN_IF_ERROR(workers.BindWorkers(std::to_underlying(client), worker_ids));
  leases.SetBinding(client, WorkerBinding::kComplete);
  return absl::OkStatus();
}

// Binds the client's own workers if `fence` is set and no worker is bound. A client whose bound
// workers were all removed needs none, because nothing accesses its pages.
absl::Status BindWorkersForFence(LeaseTable& leases, WorkerTable& workers, ClientId client,
                                 uint64_t fence) {
  if (fence == 0 || workers.HasBoundWorker(std::to_underlying(client))) return absl::OkStatus();
  const absl::Status status = BindWorkers(leases, workers, client, /*worker_ids=*/{});
  const ClientLease* const lease = leases.FindLease(client);
  if (lease != nullptr && lease->binding() == WorkerBinding::kAllRemoved) return absl::OkStatus();
  return AnnotateStatus(status, absl::StrFormat("no worker can signal fence %d", fence));
}

absl::Status ValidatePageTokens(const v1::PublishedPage& page, int32_t page_tokens) {
  if (!page.tokens().empty() && page.tokens_size() != page_tokens) {
    return InvalidArgument("page %d has %d tokens; expected none, or the pool's page_tokens=%d",
                           page.page(), page.tokens_size(), page_tokens);
  }
  int64_t previous_end = -kMaxSequenceTokens;
  for (const v1::MediaSpan& span : page.media()) {
    const int64_t end = int64_t{span.begin()} + span.length();
    if (span.begin() < previous_end || span.begin() >= page.tokens_size() || end <= 0 ||
        span.length() < 1 || end > kMaxSequenceTokens || span.digest().empty() ||
        span.digest().size() > kMaxDigestBytes) {
      return InvalidArgument(
          "page %d has a media span of %d tokens at index %d with a digest of %d bytes; expected "
          "disjoint, ordered spans that overlap its %d tokens, with digests of 1 to %d bytes",
          page.page(), span.length(), span.begin(), span.digest().size(), page.tokens_size(),
          kMaxDigestBytes);
    }
    previous_end = end;
  }
  return absl::OkStatus();
}

// `keys` has the key of each of `order.pages`.
absl::StatusOr<std::vector<LeaseTable::Publication>> ToPublications(
    const v1::PublishPagesOrder& order, const PromptContent& keys, int32_t page_tokens) {
  std::vector<LeaseTable::Publication> publications(order.pages_size());
  for (int i = 0; i < order.pages_size(); ++i) {
    const v1::PublishedPage& page = order.pages(i);
    KVKEEP_RETURN_IF_ERROR(ValidatePageTokens(page, page_tokens));
    publications[i] = {PageId{page.page()}, keys.keys[i]};
    if (page.parent_key().empty()) continue;
    if (i > 0 && page.parent_key() == order.pages(i - 1).key()) {
      publications[i].parent_key = keys.keys[i - 1];
    } else {
      KVKEEP_ASSIGN_OR_RETURN(publications[i].parent_key,
                              HashEngineKey(keys.root_key, page.parent_key()));
    }
  }
  return publications;
}

absl::Status PublishPages(Cache& cache, WorkerTable& workers, ClientId client,
                          const v1::PublishPagesOrder& order, const PromptContent& keys) {
  LeaseTable& leases = cache.leases();
  KVKEEP_ASSIGN_OR_RETURN(const std::vector<LeaseTable::Publication> publications,
                          ToPublications(order, keys, cache.options().page_tokens));
  KVKEEP_RETURN_IF_ERROR(leases.ValidatePublication(client, publications, order.fence()));
  KVKEEP_RETURN_IF_ERROR(BindWorkersForFence(leases, workers, client, order.fence()));
  for (const auto& [page, publication] : std::views::zip(order.pages(), publications)) {
    if (page.tokens().empty()) continue;
    std::vector<MediaSpan> media;
    for (const v1::MediaSpan& span : page.media()) {
      media.push_back({span.begin(), span.length(), span.digest()});
    }
    cache.NotifyLeasedPageTokens({keys.scope, publication.key, publication.parent_key,
                                  page.tokens(), media, publication.page});
  }
  leases.PublishPages(client, keys.scope, publications, order.fence());
  return absl::OkStatus();
}

absl::Status ReleasePages(LeaseTable& leases, WorkerTable& workers, ClientId client,
                          const v1::ReleasePagesOrder& order) {
  if (order.preempt() && order.evict_first()) {
    return absl::InvalidArgumentError("a release cannot set both `preempt` and `evict_first`");
  }
  const ReleaseHint hint = order.preempt()       ? ReleaseHint::kPreempted
                           : order.evict_first() ? ReleaseHint::kEvictFirst
                                                 : ReleaseHint::kNone;
  std::vector<PageId> pages;
  pages.reserve(order.pages_size());
  for (const int32_t page : order.pages()) pages.push_back(PageId{page});
  KVKEEP_RETURN_IF_ERROR(leases.ValidateRelease(client, pages, order.fence()));
  KVKEEP_RETURN_IF_ERROR(BindWorkersForFence(leases, workers, client, order.fence()));
  leases.ReleasePages(client, pages, hint, order.fence());
  return absl::OkStatus();
}

absl::Status SetLeaseResult(const LeaseTable& leases, ClientId client,
                            const absl::StatusOr<std::vector<PageId>>& pages, v1::Result& result) {
  KVKEEP_RETURN_IF_ERROR(pages.status());
  v1::LeaseResult& lease = *result.mutable_lease();
  lease.mutable_pages()->Reserve(static_cast<int>(pages->size()));
  for (const PageId page : *pages) lease.add_pages(ToPageNumber(page));
  lease.set_available_pages(static_cast<int32_t>(leases.CountAvailablePages(client)));
  lease.set_pending_pages(static_cast<int32_t>(leases.FindLease(client)->pending_page_count()));
  return absl::OkStatus();
}

void RemoveLeaseIfUnused(LeaseTable& leases, const WorkerTable& workers, uint64_t client_id) {
  const auto may_access_pages = [client_id](const v1::StoredWorker& worker) {
    return worker.owner() == client_id || worker.bound_client() == client_id;
  };
  if (std::ranges::none_of(workers.workers(), may_access_pages)) {
    leases.RemoveLease(ClientId{client_id});
  }
}

}  // namespace

absl::Status ApplyLeaseOperation(Cache& cache, WorkerTable& workers, ClientId client,
                                 const v1::Order& order, const std::optional<Prompt>& prompt,
                                 v1::Result& result) {
  LeaseTable& leases = cache.leases();
  switch (order.kind_case()) {
    case v1::Order::kAllocatePages:
      return SetLeaseResult(leases, client,
                            leases.AllocatePages(client, order.allocate_pages().count()), result);
    case v1::Order::kAcquirePages:
      return SetLeaseResult(leases, client, cache.AcquireKeys(client, *prompt), result);
    case v1::Order::kPublishPages:
      return PublishPages(cache, workers, client, order.publish_pages(), prompt->content());
    case v1::Order::kReleasePages:
      return ReleasePages(leases, workers, client, order.release_pages());
    case v1::Order::kBindWorkers:
      return BindWorkers(leases, workers, client, order.bind_workers().workers());
    case v1::Order::kReservePages:
      return leases.ReservePages(client, order.reserve_pages().min_pages());
    default:
      return Internal("order kind %d is not a lease operation", order.kind_case());
  }
}

bool MayAccessLeasedPages(const Cache& cache, const v1::StoredWorker& worker) {
  return cache.options().is_opaque || worker.bound_client() != 0 ||
         cache.leases().FindLease(ClientId{worker.owner()}) != nullptr;
}

void CloseClientLease(Cache& cache, const WorkerTable& workers, ClientId client) {
  cache.leases().CloseLease(client);
  RemoveLeaseIfUnused(cache.leases(), workers, std::to_underlying(client));
}

void HandleWorkerRemoval(Cache& cache, const WorkerTable& workers, const v1::StoredWorker& worker) {
  LeaseTable& leases = cache.leases();
  if (const uint64_t client_id = worker.bound_client(); client_id != 0) {
    leases.SetBinding(ClientId{client_id}, workers.HasBoundWorker(client_id)
                                               ? WorkerBinding::kPartial
                                               : WorkerBinding::kAllRemoved);
    RemoveLeaseIfUnused(leases, workers, client_id);
  }
  RemoveLeaseIfUnused(leases, workers, worker.owner());
}

}  // namespace kvkeep
