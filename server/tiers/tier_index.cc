#include "server/tiers/tier_index.h"

#include <xxhash.h>

#include <algorithm>
#include <cstddef>
#include <ranges>
#include <utility>

#include "server/base/log.h"

namespace kvkeep {
namespace {

// The number of slots after which a drop or a read releases `mutex_`. An admission may be waiting
// for `mutex_` with the pool's `state_mutex` held.
constexpr int kDropSliceSlots = 4096;
constexpr size_t kReadSlicePages = 256;
// No checksum covers `last_use_stamp`, and a corrupt value must not overflow `use_count_`.
constexpr uint64_t kMaxRestoredUseCount = uint64_t{1} << 62;

PageId ToSlotPageId(int32_t slot) { return PageId{slot + 1}; }
int32_t ToSlotIndex(PageId id) { return ToPageNumber(id) - 1; }

uint64_t ComputeChecksumSeed(const SlotEntry& entry) {
  return XXH3_64bits(&entry, offsetof(SlotEntry, checksum));
}

}  // namespace

TierIndex::TierIndex(absl::Span<SlotEntry> slot_table, const std::string& identity,
                     EvictionKind eviction)
    : slot_table_(slot_table),
      identity_hash_(XXH3_64bits(identity.data(), identity.size())),
      scopes_(static_cast<int32_t>(slot_table.size())),
      slots_(static_cast<int32_t>(slot_table.size()), eviction),
      flags_(static_cast<int32_t>(slot_table.size())) {
  const absl::MutexLock lock(&mutex_);
  slots_.AddObserver(scopes_);
  std::vector<PageId> slot_ids(slot_table_.size());
  slots_.AllocatePages(absl::MakeSpan(slot_ids));
  std::vector<std::pair<uint64_t, PageId>> restored_slots;
  for (const PageId id : std::views::reverse(slot_ids)) {
    const SlotEntry& entry = slot_table_[ToSlotIndex(id)];
    if (entry.entry_checksum != 0 &&
        entry.entry_checksum == ComputeEntryChecksum(ToSlotIndex(id))) {
      slots_.IndexPage(id, entry.key, entry.scope);
    }
    if (slots_.IsIndexed(id)) {
      restored_slots.emplace_back(entry.last_use_stamp, id);
      if (entry.last_use_stamp < kMaxRestoredUseCount) {
        use_count_ = std::max(use_count_, entry.last_use_stamp);
      }
    } else {
      if (entry.entry_checksum != 0 || entry.key != PageKey()) MarkStale(id);
      slots_.ReleaseRef(id);
    }
  }
  std::ranges::sort(restored_slots);
  for (const auto& [last_use_stamp, id] : restored_slots) slots_.ReleaseRef(id);
}

uint64_t TierIndex::ComputeEntryChecksum(int32_t slot) const {
  return XXH3_64bits_withSeed(&slot_table_[slot], offsetof(SlotEntry, entry_checksum),
                              identity_hash_ + slot) |
         1;
}

void TierIndex::AcquireSlot(PageId id) {
  flags_[id].is_in_use ? slots_.AddRef(id) : slots_.AddHitRefs({id});
  SetLabel(id, std::nullopt);
}

void TierIndex::SetLabel(PageId id, std::optional<int32_t> label) {
  slots_.SetLabel(id, label);
  flags_[id].is_in_use = !label;
  SetObsolete(id, IsObsolete(label) && slots_.IsIndexed(id));
}

void TierIndex::SetObsolete(PageId id, bool is_obsolete) {
  obsolete_count_ += int{is_obsolete} - int{flags_[id].is_obsolete};
  flags_[id].is_obsolete = is_obsolete;
}

void TierIndex::MarkStale(PageId id) {
  SetObsolete(id, false);
  if (!flags_[id].is_listed_as_stale) stale_slots_.push_back(ToSlotIndex(id));
  flags_[id].is_stale = true;
  flags_[id].is_listed_as_stale = true;
}

void TierIndex::AddObserver(PageObserver& observer) {
  const absl::MutexLock lock(&mutex_);
  slots_.AddObserver(observer);
}

bool TierIndex::ContainsKey(const PageKey& key) const {
  const absl::MutexLock lock(&mutex_);
  return slots_.FindPage(key) != kNoPage;
}

void TierIndex::FillStatus(v1::TierStatus& status) const {
  const absl::MutexLock lock(&mutex_);
  status.MergeFrom(counts_);
  status.set_stored(slots_.indexed_page_count());
}

void TierIndex::ReportStatus(const absl::Status& status) {
  if (absl::IsCancelled(status)) return;
  {
    const absl::MutexLock lock(&mutex_);
    if (counts_.problem() == status.message()) return;
    counts_.set_problem(std::string(status.message()));
  }
  if (!status.ok()) LogWarning("%s", status.message());
}

std::vector<SlotCopy> TierIndex::BeginRead(absl::Span<PageLoad> pages,
                                           std::vector<PageLoad*>& matched_loads) {
  std::vector<SlotCopy> copies;
  for (size_t begin = 0; begin < pages.size(); begin += kReadSlicePages) {
    const size_t first_copy = copies.size();
    const absl::MutexLock lock(&mutex_);
    for (PageLoad& load : pages.subspan(begin, kReadSlicePages)) {
      const PageId id = load.is_loaded ? kNoPage : slots_.FindPage(load.page.key);
      if (id == kNoPage) continue;
      AcquireSlot(id);
      matched_loads.push_back(&load);
      // The seed uses the requested key, so that a corrupt entry cannot validate another page's
      // bytes.
      const uint64_t seed = ComputeChecksumSeed({load.page.key, slots_.GetKeyedPage(id).scope});
      copies.push_back({ToSlotIndex(id), load.page.page, seed});
    }
    // Reading the checksums in a separate loop lets the CPU overlap the `slot_table_` cache misses.
    for (SlotCopy& copy : absl::MakeSpan(copies).subspan(first_copy)) {
      copy.checksum = slot_table_[copy.slot].checksum;
    }
  }
  return copies;
}

void TierIndex::EndRead(absl::Span<const SlotCopy> copies) {
  for (const auto slice : copies | std::views::reverse | std::views::chunk(kReadSlicePages)) {
    const absl::MutexLock lock(&mutex_);
    for (const SlotCopy& copy : slice) {
      const PageId id = ToSlotPageId(copy.slot);
      if (copy.is_copied) {
        counts_.set_loaded(counts_.loaded() + 1);
      } else if (copy.is_corrupt && slots_.IsIndexed(id)) {
        slots_.UnindexPage(id);
        MarkStale(id);
        counts_.set_failed(counts_.failed() + 1);
      }
      slots_.ReleaseRef(id);
    }
    slots_.FlushObservers();
  }
}

int64_t TierIndex::DropPages(std::optional<ScopeTag> scope) {
  int64_t dropped_count = 0;
  for (bool is_finished = false; !is_finished;) {
    const absl::MutexLock lock(&mutex_);
    for (int i = 0; i < kDropSliceSlots; ++i, ++dropped_count) {
      const PageId id = scopes_.FindPage(scope);
      is_finished = id == kNoPage;
      if (is_finished) break;
      slots_.UnindexPage(id);
      MarkStale(id);
    }
    slots_.FlushObservers();
  }
  return dropped_count;
}

std::optional<int32_t> TierIndex::TouchPage(const WriteRequest& request) {
  const absl::MutexLock lock(&mutex_);
  const PageId id = slots_.FindPage(request.page.key);
  if (id == kNoPage) return std::nullopt;
  AcquireSlot(id);
  SetLabel(id, request.label);
  slots_.ReleaseRef(id);
  slot_table_[ToSlotIndex(id)].last_use_stamp = ++use_count_;
  return ToSlotIndex(id);
}

int64_t TierIndex::CountReclaimableSlots() const {
  const absl::MutexLock lock(&mutex_);
  return slots_.GetCounts().free + obsolete_count_;
}

std::vector<int32_t> TierIndex::ReserveSlots(
    int64_t count, absl::FunctionRef<const WriteRequest*(int32_t)> find_protected) {
  std::vector<int32_t> reserved_slots;
  const absl::MutexLock lock(&mutex_);
  const auto has_available_slot = [this] {
    mutex_.AssertReaderHeld();
    return slots_.available_page_count() > 0;
  };
  mutex_.AwaitWithTimeout(absl::Condition(&has_available_slot), absl::Milliseconds(1));
  while (std::ssize(reserved_slots) < count && has_available_slot()) {
    const int64_t free_count = slots_.GetCounts().free;  // Free slots are allocated first.
    std::vector<PageId> ids(
        std::min(count - std::ssize(reserved_slots), slots_.available_page_count()));
    slots_.AllocatePages(absl::MakeSpan(ids));
    for (const auto [i, id] : std::views::enumerate(ids)) {
      SetObsolete(id, false);
      flags_[id].is_stale = false;
      if (const WriteRequest* request =
              i < free_count ? nullptr : find_protected(ToSlotIndex(id))) {
        slots_.IndexPage(id, request->page.key, request->page.scope);
        SetLabel(id, request->label);
        protected_slots_.push_back(id);
      } else {
        reserved_slots.push_back(ToSlotIndex(id));
      }
    }
  }
  slots_.FlushObservers();
  std::ranges::sort(reserved_slots);  // Adjacent slots can then share one copy.
  return reserved_slots;
}

void TierIndex::ReleaseProtectedSlots() {
  const absl::MutexLock lock(&mutex_);
  for (const PageId id : std::exchange(protected_slots_, {})) slots_.ReleaseRef(id);
  slots_.FlushObservers();
}

SlotCopy TierIndex::BeginWrite(int32_t slot, const KeyedPage& page) {
  slot_table_[slot] = {.key = page.key, .scope = page.scope};
  return {slot, page.page, ComputeChecksumSeed(slot_table_[slot])};
}

void TierIndex::EndWrite(absl::Span<const SlotCopy> copies, absl::Span<const WriteRequest> requests,
                         const WriteRequestQueue& queue) {
  std::vector<PageId> ids;
  const absl::MutexLock lock(&mutex_);
  for (const auto& [copy, request] : std::views::zip(copies, requests)) {
    const PageId id = ids.emplace_back(ToSlotPageId(copy.slot));
    if (copy.is_copied && queue.IsCurrent(request)) {
      slot_table_[copy.slot].checksum = copy.checksum;
      slot_table_[copy.slot].entry_checksum = ComputeEntryChecksum(copy.slot);
      slots_.IndexPage(id, request.page.key, request.page.scope);
      counts_.set_saved(counts_.saved() + 1);
    } else if (copy.is_copied) {
      counts_.set_missed(counts_.missed() + 1);
    } else {
      counts_.set_failed(counts_.failed() + 1);
    }
    if (!slots_.IsIndexed(id)) MarkStale(id);
  }
  // The eviction policy must label each run of pages together to keep a prefix contiguous.
  for (size_t begin = 0, end = 1; begin < ids.size(); begin = end++) {
    while (end < ids.size() && requests[end].run_id == requests[begin].run_id) ++end;
    slots_.LabelPages({absl::MakeConstSpan(ids).subspan(begin, end - begin)}, /*preempted=*/true);
  }
  for (size_t i = ids.size(); i-- > 0;) {
    slot_table_[copies[i].slot].last_use_stamp = ++use_count_;
    SetLabel(ids[i], requests[i].label);
    slots_.ReleaseRef(ids[i]);
  }
  slots_.FlushObservers();
}

void TierIndex::RecordUnwrittenPages(int64_t missed_count, int64_t failed_count) {
  const absl::MutexLock lock(&mutex_);
  counts_.set_missed(counts_.missed() + missed_count);
  counts_.set_failed(counts_.failed() + failed_count);
}

std::vector<int32_t> TierIndex::ListStaleSlots() {
  std::vector<int32_t> slots;
  {
    const absl::MutexLock lock(&mutex_);
    std::erase_if(stale_slots_, [this](int32_t slot) {
      mutex_.AssertHeld();
      SlotFlags& flags = flags_[ToSlotPageId(slot)];
      flags.is_listed_as_stale = flags.is_stale;
      return !flags.is_stale;
    });
    slots = stale_slots_;
  }
  std::ranges::sort(slots);
  return slots;
}

void TierIndex::MarkDiscarded(absl::Span<const int32_t> slots) {
  const absl::MutexLock lock(&mutex_);
  for (const int32_t slot : slots) {
    slot_table_[slot] = {};
    flags_[ToSlotPageId(slot)].is_stale = false;
  }
}

}  // namespace kvkeep
