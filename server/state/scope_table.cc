#include "server/state/scope_table.h"

#include <algorithm>

namespace kvkeep {

void ScopeTable::AddName(ScopeTag tag, const std::string& name, const Cache& cache) {
  names_.try_emplace(tag, name);
  if (names_.size() < prune_threshold_) return;
  names_ = ListUsedNames(cache);
  prune_threshold_ = 2 * names_.size() + kMinPruneInterval;
}

const std::string* ScopeTable::FindName(ScopeTag tag) const {
  const auto entry = names_.find(tag);
  return entry == names_.end() ? nullptr : &entry->second;
}

std::map<ScopeTag, std::string> ScopeTable::ListUsedNames(const Cache& cache) const {
  std::map<ScopeTag, std::string> used_names;
  const auto add_name = [&](ScopeTag tag) {
    if (const std::string* name = FindName(tag)) used_names.try_emplace(tag, *name);
  };
  for (const Cache::SequenceEntry& sequence : cache.ListSequences()) add_name(sequence.scope);
  for (const Cache::PinEntry& pin : cache.ListPins()) add_name(pin.scope);
  for (const LeaseTable::Entry& lease : cache.leases().ListLeases()) {
    std::ranges::for_each(cache.leases().FindLease(lease.client)->ListScopes(), add_name);
  }
  return used_names;
}

void ScopeTable::RecordDrop(ScopeTag tag, absl::Time time) {
  drop_times_[tag] = time;
  if (drop_times_.size() <= kMaxDropCount) return;
  drop_times_.erase(
      std::ranges::min_element(drop_times_, {}, [](const auto& entry) { return entry.second; }));
}

absl::Time ScopeTable::GetDropTime(ScopeTag tag) const {
  const auto entry = drop_times_.find(tag);
  return entry == drop_times_.end() ? absl::InfinitePast() : entry->second;
}

void ScopeTable::SaveSnapshot(const Cache& cache, v1::StoredPoolState& snapshot) const {
  for (const auto& [tag, name] : ListUsedNames(cache)) snapshot.add_scope_names(name);
  for (const auto& [tag, time] : drop_times_) {
    v1::StoredPoolState::ScopeDrop& drop = *snapshot.add_scope_drops();
    drop.set_scope(static_cast<uint64_t>(tag));
    drop.set_unix_nanos(absl::ToUnixNanos(time));
  }
}

void ScopeTable::LoadSnapshot(const v1::StoredPoolState& snapshot) {
  for (const std::string& name : snapshot.scope_names()) names_[ComputeScopeTag(name)] = name;
  for (const v1::StoredPoolState::ScopeDrop& drop : snapshot.scope_drops()) {
    RecordDrop(ScopeTag{drop.scope()}, absl::FromUnixNanos(drop.unix_nanos()));
  }
}

}  // namespace kvkeep
