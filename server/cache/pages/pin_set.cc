#include "server/cache/pages/pin_set.h"

#include "kernels/base/status_macros.h"
#include "server/cache/base/limits.h"

namespace kvkeep {
namespace {

// The format is Unix seconds and nanoseconds. The extreme values of the seconds encode infinity.
void SerializeTime(Archive& archive, absl::Time& time) {
  int64_t seconds = absl::ToUnixSeconds(time);
  const bool is_finite = seconds != INT64_MIN && seconds != INT64_MAX;
  auto nanoseconds = static_cast<int32_t>(
      is_finite ? absl::ToInt64Nanoseconds(time - absl::FromUnixSeconds(seconds)) : 0);
  archive.SerializeRaw(seconds);
  archive.SerializeInt(nanoseconds, 0, 999'999'999);
  if (!archive.is_loading()) return;
  time = seconds == INT64_MAX   ? absl::InfiniteFuture()
         : seconds == INT64_MIN ? absl::InfinitePast()
                                : absl::FromUnixSeconds(seconds) + absl::Nanoseconds(nanoseconds);
}

}  // namespace

absl::Status PinSet::AddPin(const PageKey& key, Pin pin) {
  const auto old_entry = pins_.find(key);
  const bool is_replacement = old_entry != pins_.end();
  const int64_t pin_count = std::ssize(pins_) - is_replacement + !pin.pages.empty();
  const int64_t page_count = pinned_page_count_ + std::ssize(pin.pages) -
                             (is_replacement ? std::ssize(old_entry->second.pages) : 0);
  if (pin_count > kMaxPins || page_count > kMaxPinnedPages) {
    return ResourceExhausted(
        "cannot pin: the pool would have %d pins of %d pages in total; the limits are %d and %d",
        pin_count, page_count, kMaxPins, kMaxPinnedPages);
  }
  for (const PageId page : pin.pages) allocator_.AddRef(page);
  if (is_replacement) ErasePin(old_entry);
  if (pin.pages.empty()) return absl::OkStatus();
  pinned_page_count_ += std::ssize(pin.pages);
  expiry_queue_.emplace(pin.expiry_time, key);
  pins_[key] = std::move(pin);
  return absl::OkStatus();
}

bool PinSet::ExpirePins(absl::Time now) {
  const size_t initial_count = pins_.size();
  while (!expiry_queue_.empty() && expiry_queue_.begin()->first <= now) {
    ErasePin(pins_.find(expiry_queue_.begin()->second));
  }
  return pins_.size() < initial_count;
}

void PinSet::RemovePins(std::optional<ScopeTag> scope, std::optional<uint64_t> owner) {
  for (auto entry = pins_.begin(); entry != pins_.end();) {
    const Pin& pin = entry->second;
    const bool matches =
        scope.value_or(pin.scope) == pin.scope && owner.value_or(pin.owner) == pin.owner;
    entry = matches ? ErasePin(entry) : std::next(entry);
  }
}

void PinSet::RelocatePages(const absl::flat_hash_map<PageId, PageId>& relocations) {
  for (auto& [key, pin] : pins_) {
    for (PageId& page : pin.pages) {
      const auto relocation = relocations.find(page);
      if (relocation == relocations.end()) continue;
      allocator_.AddRef(relocation->second);
      allocator_.ReleaseRef(std::exchange(page, relocation->second));
    }
  }
}

PinSet::PinMap::iterator PinSet::ErasePin(PinMap::iterator entry) {
  const auto& [key, pin] = *entry;
  for (const PageId page : pin.pages) allocator_.ReleaseRef(page);
  pinned_page_count_ -= std::ssize(pin.pages);
  expiry_queue_.erase({pin.expiry_time, key});
  return pins_.erase(entry);
}

void PinSet::CountRefs(PageArray<PageRefCounts>& refs) const {
  for (const Pin& pin : pins()) {
    for (const PageId page : pin.pages) ++refs[page].total;
  }
}

void PinSet::SerializeState(Archive& archive) {
  archive.SerializeMap(pins_, [&](Pin& pin) {
    archive.SerializeRaw(pin.scope);
    SerializeTime(archive, pin.expiry_time);
    archive.SerializePages(pin.pages);
    if (archive.version() >= 2) archive.SerializeRaw(pin.owner);
  });
  if (!archive.is_loading()) return;
  for (const auto& [key, pin] : pins_) {
    pinned_page_count_ += std::ssize(pin.pages);
    expiry_queue_.emplace(pin.expiry_time, key);
  }
}

}  // namespace kvkeep
