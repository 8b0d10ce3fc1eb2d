// Selects the cached pages to evict. docs/design/eviction.md describes the algorithm.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <optional>
#include <vector>

#include "absl/types/span.h"
#include "server/cache/base/limits.h"
#include "server/cache/base/page_array.h"
#include "server/cache/eviction/ghost_cache.h"
#include "server/cache/eviction/reuse_model.h"

namespace kvkeep {

// Tracks each page from AddPage until RecordEviction or RemovePage. Unreferenced pages are in FIFO
// queues, one for each priority and page class. Every method takes constant time per page.
class EvictionPolicy {
 public:
  EvictionPolicy(EvictionKind kind, int32_t capacity);

  // Starts tracking a referenced page that has just been indexed under `key`.
  void AddPage(PageId page, const PageKey& key);
  // Transfers the state of the queued `old_page` to the referenced `new_page`, in which the same
  // contents were recomputed. The replacement counts as a reuse.
  void ReplacePage(PageId old_page, PageId new_page);
  // Transfers the state of `source` to its copy `destination`. Both must be referenced.
  void RelocatePage(PageId source, PageId destination) {
    nodes_[destination] = nodes_[source];
    RemovePage(source);
  }
  // Stops tracking `page`, which must not be queued.
  void RemovePage(PageId page) { nodes_[page].is_indexed = false; }

  // Makes `page` evictable after its last reference was released.
  void EnqueuePage(PageId page);
  // Makes `page` non-evictable without counting a reuse.
  void DequeuePage(PageId page);
  // Records a prefix hit on `page`, and dequeues the page if `is_queued`.
  void RecordHit(PageId page, bool is_queued);
  // A prefix load calls DequeueReusedPage for each queued page that it finds, and RecordLoad for
  // each page that it indexes. Either call and the admission's RecordHit count as one reuse.
  void DequeueReusedPage(PageId page);
  void RecordLoad(PageId page);

  int32_t label(PageId page) const { return static_cast<int32_t>(nodes_[page].label); }
  // Sets the label that another policy assigned to the same contents. Without a `label`, marks the
  // page as about to be reused.
  void SetLabel(PageId page, std::optional<int32_t> label) {
    nodes_[page].label = label.value_or(kPreemptedLabel);
  }
  // Labels the pages in `page_tables`, which one sequence is about to release.
  void LabelPages(absl::Span<const absl::Span<const PageId>> page_tables, bool is_preempted);

  // An obsolete page is evicted before the other pages of its priority, and is excluded from the
  // reuse model (see sequence/resume_windows.h). A shared page, from which several prompts resume,
  // never becomes obsolete; a hit on an obsolete page makes it shared. `page` must not be queued.
  void MarkObsolete(PageId page) { nodes_[page].label = kObsoleteLabel; }
  void MarkShared(PageId page);
  bool IsShared(PageId page) const { return nodes_[page].is_shared; }
  // Adds evicted obsolete pages to the ghost cache too, which displaces other entries sooner.
  void EnableObsoletePageTracking() { tracks_obsolete_pages_ = true; }
  // Returns whether the ghost cache contains `key`. Always false for the LRU policy.
  bool WasEvicted(const PageKey& key) const { return ghost_cache_.ContainsKey(key); }

  int32_t priority(PageId page) const {
    return static_cast<int32_t>(nodes_[page].level) - kMaxPriority;
  }
  // Sets the eviction priority of `page`, which must not be queued.
  void SetPriority(PageId page, int32_t priority) { nodes_[page].level = priority + kMaxPriority; }

  // Fills `victims` with pages to evict, and dequeues them. At least `victims.size()` pages must be
  // queued. The caller must call RecordEviction for each victim.
  void SelectVictims(absl::Span<PageId> victims);
  void RecordEviction(PageId page, const PageKey& key);
  // Returns the queued pages by increasing priority, and within each queue from oldest to newest.
  std::vector<PageId> ListQueuedPages() const;

  void PrefetchNode(PageId page) const { nodes_.PrefetchEntry(page); }
  void PrefetchGhostEntry(const PageKey& key) const { ghost_cache_.PrefetchLine(key); }

  // Before loading with SerializeState, call RestorePage for each of `indexed_pages`.
  // `queued_pages` is the result of ListQueuedPages at the time of saving.
  void RestorePage(PageId page, int32_t priority);
  void SerializeState(Archive& archive, absl::Span<const PageId> indexed_pages,
                      absl::Span<const PageId> queued_pages);

 private:
  // Labels below kDroppedLabel rank a sequence by its number of newly computed pages. kDroppedLabel
  // is for pages that left a window or were truncated.
  static constexpr int32_t kDroppedLabel = ReuseModel::kLabelCount - 2;
  static constexpr int32_t kPreemptedLabel = ReuseModel::kLabelCount - 1;
  static constexpr int32_t kObsoleteLabel = ReuseModel::kLabelCount;
  static constexpr int32_t kObsoleteClass = ReuseModel::kClassCount;

  struct Node {
    PageId older = kNoPage;
    PageId newer = kNoPage;
    uint64_t release_index : 48 = 0;    // The value of `release_count_` at the page's release.
    uint64_t level : 8 = kMaxPriority;  // The index into `levels_`.
    uint64_t label : 3 = kDroppedLabel;
    uint64_t reuse_count : 3 = 0;
    uint64_t is_indexed : 1 = false;
    uint64_t is_shared : 1 = false;
  };
  struct Queue {
    PageId oldest = kNoPage;
    PageId newest = kNoPage;
  };
  // The queued pages of one priority.
  struct PriorityLevel {
    int64_t page_count = 0;
    std::array<Queue, kObsoleteClass + 1> queues;
  };

  static bool IsObsolete(const Node& node) { return node.label == kObsoleteLabel; }
  static int32_t IncrementReuseCount(int32_t reuse_count) {
    return std::min(reuse_count + 1, ReuseModel::kReuseCountLevels - 1);
  }
  int32_t GetPageClass(const Node& node) const {
    if (IsObsolete(node)) return kObsoleteClass;
    if (!is_adaptive_) return 0;
    return static_cast<int32_t>(node.label * ReuseModel::kReuseCountLevels + node.reuse_count);
  }
  uint64_t GetReleaseEpoch(const Node& node) const { return node.release_index / epoch_pages_; }
  uint64_t GetAge(const Node& node) const { return model_.epoch() - GetReleaseEpoch(node); }
  void LinkNode(PageId page);
  void UnlinkNode(PageId page);
  float EstimateHitDensity(const Node& node) const;
  const Queue& SelectQueue(const PriorityLevel& level) const;

  bool is_adaptive_;  // If false, all pages have class 0, which makes the policy LRU.
  bool tracks_obsolete_pages_ = false;
  uint64_t epoch_pages_;  // The number of releases per epoch.
  PageArray<Node> nodes_;
  std::vector<PriorityLevel> levels_;
  size_t lowest_level_;  // A lower bound on the index of the first non-empty level.
  int64_t queued_page_count_ = 0;
  uint64_t release_count_ = 0;
  uint64_t epoch_end_;  // The value of `release_count_` at which the current epoch ends.
  ReuseModel model_;
  GhostCache ghost_cache_;
  // Exponentially decayed sums over released sequences. `new_page_sum_ / sequence_sum_` is the mean
  // number of newly computed pages per sequence.
  double sequence_sum_ = 0;
  double new_page_sum_ = 0;
};

}  // namespace kvkeep
