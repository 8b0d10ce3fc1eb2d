#include "client/cpp/leased_pages.h"

#include <algorithm>
#include <functional>
#include <ranges>
#include <utility>

#include "absl/container/flat_hash_set.h"
#include "kernels/base/status_macros.h"

namespace kvkeep::client {
namespace {

// The daemon's limits. They are checked here too, because its rejection of a queued publication
// would not reach the caller.
constexpr size_t kMaxPublishedScopeBytes = 1024;
constexpr size_t kMaxPublishedKeyBytes = 256;

absl::Status ValidatePublishedKeys(const v1::PublishPagesOrder& publication) {
  if (publication.scope().empty() || publication.scope().size() > kMaxPublishedScopeBytes) {
    return InvalidArgument("the scope has %d bytes; expected 1 to %d", publication.scope().size(),
                           kMaxPublishedScopeBytes);
  }
  for (const v1::PublishedPage& entry : publication.pages()) {
    if (entry.key().empty() || entry.key().size() > kMaxPublishedKeyBytes) {
      return InvalidArgument("the key of page %d has %d bytes; expected 1 to %d", entry.page(),
                             entry.key().size(), kMaxPublishedKeyBytes);
    }
    if (entry.parent_key().size() > kMaxPublishedKeyBytes) {
      return InvalidArgument("the parent key of page %d has %d bytes; expected at most %d",
                             entry.page(), entry.parent_key().size(), kMaxPublishedKeyBytes);
    }
  }
  return absl::OkStatus();
}

template <typename Field, typename Predicate>
void EraseFieldElements(Field& field, Predicate should_erase) {
  field.erase(std::remove_if(field.begin(), field.end(), should_erase), field.end());
}

}  // namespace

bool LeasedPages::IsUnusable(const SparePage& spare) const {
  return spare.page > last_page_ || spare.drop_count != drop_count_;
}

void LeasedPages::AddSparePage(SparePage spare) {
  spare_pages_.push_back(spare);
  has_unusable_pages_ |= IsUnusable(spare);
}

void LeasedPages::AddAllocatedPages(const v1::LeaseResult& result) {
  for (const int32_t page : result.pages() | std::views::reverse) AddSparePage({page, drop_count_});
  available_page_count_ = result.available_pages();
  pending_page_count_ = result.pending_pages();
  ReturnUnusablePages();
}

void LeasedPages::AddAcquiredPages(absl::Span<const int32_t> pages) {
  for (const int32_t page : pages) {
    if (page == 0) continue;
    ++held_pages_.try_emplace(page, HeldPage{.is_shared = true, .time = ++clock_})
          .first->second.ref_count;
  }
}

uint64_t LeasedPages::AdvanceFence() {
  was_active_ |= !held_pages_.empty();
  return ++fence_;
}

absl::StatusOr<std::vector<int32_t>> LeasedPages::TakePages(int32_t count) {
  if (count < 0) return InvalidArgument("count is %d; expected 0 or more", count);
  if (count > spare_page_count()) {
    return ResourceExhausted(
        "cannot take %d pages: the lease has %d spare pages; call ensure_spare_pages first", count,
        spare_page_count());
  }
  std::vector<int32_t> pages(count);
  for (int32_t& page : pages) {
    const SparePage spare = spare_pages_.back();
    spare_pages_.pop_back();
    page = spare.page;
    held_pages_[page] = {.ref_count = 1, .drop_count = spare.drop_count, .time = ++clock_};
  }
  guaranteed_page_count_ = std::max(guaranteed_page_count_ - count, 0);
  was_active_ |= count > 0;
  return pages;
}

absl::Status LeasedPages::ValidateFence(uint64_t fence) const {
  if (fence <= fence_) return absl::OkStatus();
  return InvalidArgument("fence is %d; expected at most %d, the latest result of advance_fence",
                         fence, fence_);
}

absl::Status LeasedPages::PublishPages(v1::PublishPagesOrder publication) {
  KVKEEP_RETURN_IF_ERROR(ValidateFence(publication.fence()));
  KVKEEP_RETURN_IF_ERROR(ValidatePublishedKeys(publication));
  if (publication.pages().empty()) return absl::OkStatus();
  absl::flat_hash_set<int32_t> listed_pages(publication.pages_size());
  for (const v1::PublishedPage& entry : publication.pages()) {
    const auto held = held_pages_.find(entry.page());
    if (held == held_pages_.end()) {
      return FailedPrecondition("cannot publish page %d: the lease does not hold it", entry.page());
    }
    if (held->second.is_shared) {
      return FailedPrecondition("cannot publish page %d: it is already published", entry.page());
    }
    if (!listed_pages.insert(entry.page()).second) {
      return InvalidArgument("cannot publish page %d under two keys", entry.page());
    }
  }
  for (const int32_t page : listed_pages) held_pages_[page].is_shared = true;
  // The pages are written until the fence, even if their release names an earlier one.
  last_release_fence_ = std::max(last_release_fence_, publication.fence());
  *orders_.emplace_back().mutable_publish_pages() = std::move(publication);
  return absl::OkStatus();
}

absl::Status LeasedPages::ReleasePages(absl::Span<const int32_t> pages,
                                       const ReleaseOptions& options) {
  KVKEEP_RETURN_IF_ERROR(ValidateFence(options.fence));
  if (options.preempt && options.evict_first) {
    return absl::InvalidArgumentError("set at most one of `preempt` and `evict_first`");
  }
  absl::flat_hash_map<int32_t, int32_t> release_counts(std::min(pages.size(), held_pages_.size()));
  for (const int32_t page : pages) {
    const auto held = held_pages_.find(page);
    if (held == held_pages_.end()) {
      return FailedPrecondition("cannot release page %d: the lease does not hold it", page);
    }
    if (++release_counts[page] > held->second.ref_count) {
      return FailedPrecondition("cannot release page %d %d times: its reference count is %d", page,
                                release_counts[page], held->second.ref_count);
    }
  }
  std::vector<int32_t> shared_pages;
  for (const int32_t page : pages) {
    const auto held = held_pages_.find(page);
    if (held->second.is_shared) {
      shared_pages.push_back(page);
    } else {
      // A step that used the page before it was last taken may be later than `options.fence`.
      AddSparePage({page, held->second.drop_count, fence_});
    }
    if (--held->second.ref_count == 0) held_pages_.erase(held);
  }
  QueueRelease(shared_pages, options);
  ReturnUnusablePages();
  return absl::OkStatus();
}

void LeasedPages::SetMinimum(int32_t page_count) {
  has_minimum_changed_ |= std::exchange(min_pages_, page_count) != page_count;
}

void LeasedPages::ReleaseAllPages() {
  SetMinimum(0);
  GuaranteeSparePages(0);
  SetPageLimit(0);
  // Later pages usually continue earlier ones, so they are released, and evicted, first.
  std::vector<std::pair<uint64_t, int32_t>> timed_pages;
  for (const auto& [page, held] : held_pages_) {
    timed_pages.insert(timed_pages.end(), held.ref_count, {held.time, page});
  }
  std::ranges::sort(timed_pages, std::greater());
  ReleasePages(timed_pages | std::views::values | std::ranges::to<std::vector>(), {fence_})
      .IgnoreError();
}

void LeasedPages::GuaranteeSparePages(int32_t count) {
  guaranteed_page_count_ = count;
  ReturnUnusablePages();
}

void LeasedPages::SetPageLimit(int32_t last_page) {
  has_unusable_pages_ |= last_page < std::exchange(last_page_, last_page);
  ReturnUnusablePages();
}

void LeasedPages::SetDropCount(uint32_t drop_count) {
  has_unusable_pages_ |= std::exchange(drop_count_, drop_count) != drop_count;
  ReturnUnusablePages();
}

void LeasedPages::ReturnUnusablePages() {
  if (!has_unusable_pages_ || guaranteed_page_count_ > 0) return;
  has_unusable_pages_ = false;
  const auto kept_pages = std::ranges::stable_partition(
      spare_pages_, [this](const SparePage& spare) { return IsUnusable(spare); });
  ReturnSparePages(static_cast<int32_t>(kept_pages.begin() - spare_pages_.begin()));
}

void LeasedPages::ReturnSurplus(absl::Time now) {
  if (now < next_surplus_time_) return;
  if (std::exchange(was_active_, false)) last_active_time_ = now;
  int32_t kept_count = spare_page_count();
  if (now - last_active_time_ >= kIdleTime) {
    kept_count = available_page_count_ == 0 ? 0 : max_spare_pages_;
  } else if (spare_page_count() - max_spare_pages_ > max_spare_pages_) {
    kept_count = max_spare_pages_;
  }
  // If the guarantee keeps a surplus, the next call tries again.
  if (guaranteed_page_count_ <= kept_count) next_surplus_time_ = now + kSurplusPeriod;
  ReturnSparePages(spare_page_count() - std::max(kept_count, guaranteed_page_count_));
}

void LeasedPages::ReturnSparePages(int32_t count) {
  if (count <= 0) return;
  const auto returned_pages = spare_pages_ | std::views::take(count);
  QueueRelease(
      returned_pages | std::views::transform(&SparePage::page) | std::ranges::to<std::vector>(),
      {std::ranges::max(returned_pages, {}, &SparePage::fence).fence});
  spare_pages_.erase(spare_pages_.begin(), spare_pages_.begin() + count);
}

void LeasedPages::QueueRelease(absl::Span<const int32_t> pages, const ReleaseOptions& options) {
  if (pages.empty()) return;
  last_release_fence_ = std::max(last_release_fence_, options.fence);
  v1::ReleasePagesOrder& release = *orders_.emplace_back().mutable_release_pages();
  release.mutable_pages()->Add(pages.begin(), pages.end());
  release.set_fence(options.fence);
  release.set_preempt(options.preempt);
  release.set_evict_first(options.evict_first);
}

void LeasedPages::ReclaimUnsentPages() {
  absl::flat_hash_set<int32_t> reclaimed_pages;
  const auto reclaim_page = [&](const v1::PublishedPage& entry) {
    // A published page that is no longer held has its only release later in the queue.
    if (held_pages_.contains(entry.page()) || entry.page() > last_page_) return false;
    AddSparePage({entry.page(), drop_count_, fence_});
    return reclaimed_pages.insert(entry.page()).second;
  };
  for (v1::Order& order : orders_) {
    if (order.has_publish_pages()) {
      EraseFieldElements(*order.mutable_publish_pages()->mutable_pages(), reclaim_page);
    } else {
      EraseFieldElements(*order.mutable_release_pages()->mutable_pages(),
                         [&](int32_t page) { return reclaimed_pages.contains(page); });
    }
  }
  std::erase_if(orders_, [](const v1::Order& order) {
    return order.publish_pages().pages().empty() && order.release_pages().pages().empty();
  });
}

int32_t LeasedPages::GetSpareTarget() const {
  const int64_t obtainable_count = int64_t{spare_page_count()} + available_page_count_;
  return static_cast<int32_t>(
      std::min<int64_t>({max_spare_pages_, obtainable_count / 2, last_page_}));
}

int32_t LeasedPages::CountRefillPages() const {
  return std::max(GetSpareTarget() - spare_page_count(), 0);
}

std::vector<v1::Order> LeasedPages::TakeOrders() {
  if (std::exchange(has_minimum_changed_, false)) {
    orders_.emplace_back().mutable_reserve_pages()->set_min_pages(min_pages_);
  }
  return std::exchange(orders_, {});
}

std::vector<int32_t> LeasedPages::ListReferences() const {
  std::vector<int32_t> pages(std::from_range,
                             spare_pages_ | std::views::transform(&SparePage::page));
  for (const auto& [page, held] : held_pages_) pages.insert(pages.end(), held.ref_count, page);
  for (const v1::Order& order : orders_) pages.append_range(order.release_pages().pages());
  return pages;
}

}  // namespace kvkeep::client
