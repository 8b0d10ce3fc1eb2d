#include "server/cache/eviction/eviction_policy.h"

#include <algorithm>
#include <cmath>
#include <ranges>
#include <utility>

namespace kvkeep {
namespace {

// Increment kEvictionStateVersion with any change to the policy's state or constants. Loading
// discards the state of any other version.
constexpr uint32_t kEvictionStateVersion = 1;

constexpr int32_t kGhostEntriesPerPage = 5;
constexpr int32_t kMinEpochPages = 16;  // Bounds the amortized cost per page of updating the model.
constexpr double kDecayPerSequence = 0.999;
constexpr double kLabelSizeRatio = 4;  // The ratio between the new-page thresholds of two labels.
// Until the policy outperforms LRU, it evicts the oldest page unless that page's hit density
// exceeds another candidate's by this factor.
constexpr float kLruBias = 2;

}  // namespace

EvictionPolicy::EvictionPolicy(EvictionKind kind, int32_t capacity)
    : is_adaptive_(kind == EvictionKind::kDefault),
      epoch_pages_(std::max(kMinEpochPages, capacity / ReuseModel::kEpochsPerCapacity)),
      nodes_(capacity),
      levels_(2 * kMaxPriority + 1),
      lowest_level_(kMaxPriority),
      epoch_end_(epoch_pages_),
      model_(capacity),
      ghost_cache_(is_adaptive_ ? int64_t{capacity} * kGhostEntriesPerPage : 0) {}

void EvictionPolicy::AddPage(PageId page, const PageKey& key) {
  Node node = {.is_indexed = true};
  if (const auto entry = ghost_cache_.TakeEntry(key);
      entry && entry->page_class != kObsoleteClass) {
    if (const uint64_t age = entry->GetAge(model_.epoch()); age < ReuseModel::kHorizonEpochs) {
      model_.RecordReuse(entry->page_class, age, /*is_hit=*/false);
      node.reuse_count = IncrementReuseCount(entry->page_class % ReuseModel::kReuseCountLevels);
    }
  }
  nodes_[page] = node;
}

void EvictionPolicy::ReplacePage(PageId old_page, PageId new_page) {
  const Node& old_node = nodes_[old_page];
  UnlinkNode(old_page);
  if (!IsObsolete(old_node)) {
    model_.RecordReuse(GetPageClass(old_node), GetAge(old_node), /*is_hit=*/false);
  }
  nodes_[new_page] = {.level = old_node.level, .is_indexed = true, .is_shared = old_node.is_shared};
  nodes_[new_page].reuse_count = IncrementReuseCount(old_node.reuse_count);
  RemovePage(old_page);
}

void EvictionPolicy::EnqueuePage(PageId page) {
  if (IsObsolete(nodes_[page])) {
    nodes_[page].release_index = release_count_;
    return LinkNode(page);
  }
  if (release_count_ == epoch_end_) {
    model_.EndEpoch(queued_page_count_);
    epoch_end_ += epoch_pages_;
  }
  model_.BeginIdleInterval(GetPageClass(nodes_[page]));
  nodes_[page].release_index = release_count_++;
  LinkNode(page);
}

void EvictionPolicy::LinkNode(PageId page) {
  Node& node = nodes_[page];
  PriorityLevel& level = levels_[node.level];
  Queue& queue = level.queues[GetPageClass(node)];
  lowest_level_ = std::min<size_t>(lowest_level_, node.level);
  node.older = queue.newest;
  node.newer = kNoPage;
  (queue.newest == kNoPage ? queue.oldest : nodes_[queue.newest].newer) = page;
  queue.newest = page;
  ++level.page_count;
  ++queued_page_count_;
}

void EvictionPolicy::UnlinkNode(PageId page) {
  const Node& node = nodes_[page];
  PriorityLevel& level = levels_[node.level];
  Queue& queue = level.queues[GetPageClass(node)];
  (node.older == kNoPage ? queue.oldest : nodes_[node.older].newer) = node.newer;
  (node.newer == kNoPage ? queue.newest : nodes_[node.newer].older) = node.older;
  --level.page_count;
  --queued_page_count_;
}

void EvictionPolicy::DequeuePage(PageId page) {
  UnlinkNode(page);
  if (!IsObsolete(nodes_[page])) {
    model_.CancelIdleInterval(GetPageClass(nodes_[page]), GetAge(nodes_[page]));
  }
}

void EvictionPolicy::DequeueReusedPage(PageId page) {
  UnlinkNode(page);
  if (IsObsolete(nodes_[page])) return MarkShared(page);
  model_.RecordReuse(GetPageClass(nodes_[page]), GetAge(nodes_[page]), /*is_hit=*/true);
}

void EvictionPolicy::MarkShared(PageId page) {
  Node& node = nodes_[page];
  node.is_shared = true;
  if (IsObsolete(node)) node.label = kDroppedLabel;
}

void EvictionPolicy::RecordLoad(PageId page) {
  nodes_[page].reuse_count -= nodes_[page].reuse_count > 0;
  SetLabel(page, std::nullopt);
}

void EvictionPolicy::RecordHit(PageId page, bool is_queued) {
  Node& node = nodes_[page];
  if (is_queued) DequeueReusedPage(page);
  if (IsObsolete(node)) MarkShared(page);
  // The readmission of a preempted sequence does not predict reuse by other sequences.
  if (!is_queued || node.label != kPreemptedLabel) {
    node.reuse_count = IncrementReuseCount(node.reuse_count);
  }
}

void EvictionPolicy::LabelPages(absl::Span<const absl::Span<const PageId>> page_tables,
                                bool is_preempted) {
  if (!is_adaptive_) {
    for (const PageId page : std::views::join(page_tables)) {
      if (IsObsolete(nodes_[page])) nodes_[page].label = kDroppedLabel;
    }
    return;
  }
  int32_t new_page_count = 0;
  for (const absl::Span<const PageId> table : page_tables) {
    // The ghost cache may have lost part of a prefix, but reusing a page implies reusing all
    // earlier pages, so the reuse count propagates backward.
    uint64_t reuse_count = 0;
    for (const PageId page : std::views::reverse(table)) {
      Node& node = nodes_[page];
      if (!node.is_indexed) continue;
      node.reuse_count = reuse_count = std::max<uint64_t>(reuse_count, node.reuse_count);
      new_page_count += reuse_count == 0;
    }
  }
  int32_t label = kPreemptedLabel;
  if (!is_preempted) {
    sequence_sum_ = sequence_sum_ * kDecayPerSequence + 1;
    new_page_sum_ = new_page_sum_ * kDecayPerSequence + new_page_count;
    const double mean_count = new_page_sum_ / sequence_sum_;
    label = (new_page_count > mean_count / kLabelSizeRatio) + (new_page_count > mean_count) +
            (new_page_count > mean_count * kLabelSizeRatio);
  }
  for (const absl::Span<const PageId> table : page_tables) {
    for (const PageId page : table) nodes_[page].label = label;
  }
}

float EvictionPolicy::EstimateHitDensity(const Node& node) const {
  const uint64_t age = GetAge(node);
  // A preempted sequence is expected to be readmitted, so its pages are protected for twice as long
  // as LRU would keep them.
  if (node.label == kPreemptedLabel && age < 2 * ReuseModel::kEpochsPerCapacity) return INFINITY;
  return model_.GetHitDensity(GetPageClass(node), age);
}

const EvictionPolicy::Queue& EvictionPolicy::SelectQueue(const PriorityLevel& level) const {
  if (level.queues[kObsoleteClass].oldest != kNoPage) return level.queues[kObsoleteClass];
  if (!is_adaptive_) return level.queues[0];
  struct Candidate {
    const Queue* queue = nullptr;
    float hit_density = INFINITY;
    uint64_t release_index = UINT64_MAX;
  };
  Candidate oldest;
  Candidate least_valuable;
  for (const Queue& queue : level.queues) {
    if (queue.oldest == kNoPage) continue;
    const Node& node = nodes_[queue.oldest];
    const Candidate candidate = {&queue, EstimateHitDensity(node), node.release_index};
    if (candidate.release_index < oldest.release_index) oldest = candidate;
    if (std::pair(candidate.hit_density, candidate.release_index) <
        std::pair(least_valuable.hit_density, least_valuable.release_index)) {
      least_valuable = candidate;
    }
  }
  const float margin = model_.IsOutperformingLru() ? 1 : kLruBias;
  return least_valuable.hit_density * margin < oldest.hit_density ? *least_valuable.queue
                                                                  : *oldest.queue;
}

void EvictionPolicy::SelectVictims(absl::Span<PageId> victims) {
  if (is_adaptive_) model_.UpdateHitDensities();
  for (size_t i = 0; i < victims.size();) {
    while (levels_[lowest_level_].page_count == 0) ++lowest_level_;
    const Queue& queue = SelectQueue(levels_[lowest_level_]);
    // One selection covers a run of pages that were released consecutively.
    uint64_t next_release_index = nodes_[queue.oldest].release_index;
    while (i < victims.size() && queue.oldest != kNoPage &&
           nodes_[queue.oldest].release_index == next_release_index++) {
      victims[i] = queue.oldest;
      UnlinkNode(victims[i++]);
    }
  }
}

void EvictionPolicy::RecordEviction(PageId page, const PageKey& key) {
  const Node& node = nodes_[page];
  if (is_adaptive_ && (tracks_obsolete_pages_ || !IsObsolete(node))) {
    ghost_cache_.AddEntry(key, GetPageClass(node), GetReleaseEpoch(node));
  }
  RemovePage(page);
}

std::vector<PageId> EvictionPolicy::ListQueuedPages() const {
  std::vector<PageId> pages;
  for (const PriorityLevel& level : levels_) {
    if (level.page_count == 0) continue;
    for (const Queue& queue : level.queues) {
      for (PageId page = queue.oldest; page != kNoPage; page = nodes_[page].newer) {
        pages.push_back(page);
      }
    }
  }
  return pages;
}

void EvictionPolicy::RestorePage(PageId page, int32_t priority) {
  nodes_[page].is_indexed = true;
  SetPriority(page, priority);
}

void EvictionPolicy::SerializeState(Archive& archive, absl::Span<const PageId> indexed_pages,
                                    absl::Span<const PageId> queued_pages) {
  const bool has_state = archive.SerializeSection(kEvictionStateVersion * 2 + is_adaptive_, [&] {
    archive.SerializeRaw(release_count_, epoch_end_, sequence_sum_, new_page_sum_);
    for (const PageId page : indexed_pages) {
      Node& node = nodes_[page];
      uint64_t bits = uint64_t{node.release_index} << 8 | node.is_shared << 7 | node.label << 4 |
                      node.reuse_count;
      archive.SerializeRaw(bits);
      if (!archive.is_loading()) continue;
      const uint64_t label = bits >> 4 & 7;
      const uint64_t reuse_count = bits & 15;
      if (!archive.CheckCondition(
              label <= kObsoleteLabel && reuse_count < ReuseModel::kReuseCountLevels,
              "page %d has an invalid eviction class: label=%d, reuse_count=%d", ToPageNumber(page),
              label, reuse_count)) {
        return;
      }
      node.release_index = bits >> 8;
      node.is_shared = bits >> 7 & 1;
      node.label = label;
      node.reuse_count = reuse_count;
    }
    model_.SerializeState(archive, static_cast<int32_t>(epoch_pages_));
    ghost_cache_.SerializeState(archive, kObsoleteClass + 1);
  });
  if (!archive.is_loading() || !archive.ok()) return;
  for (const PageId page : queued_pages) has_state ? LinkNode(page) : EnqueuePage(page);
}

}  // namespace kvkeep
