#include "server/pool/pool.h"

#include <algorithm>
#include <utility>

#include "absl/strings/str_cat.h"
#include "proto/cpp/local_socket.h"
#include "server/state/proto_conversions.h"

namespace kvkeep {

Pool::Pool(Resources resources, int32_t target_pages)
    : resources_(std::move(resources)),
      workers_(*resources_.config, state()),
      loader_(*this, *resources_.config, state(), *resources_.tiers),
      operations_(*resources_.config, state(), *resources_.tiers, *resources_.events, workers_,
                  loader_, resources_.takeover_table.get()),
      daemon_operations_(state(), workers_, loader_.tracker()),
      resizer_(*resources_.config, state(), *resources_.memory, resources_.takeover_table.get(),
               target_pages) {
  *cached_status_.mutable_info() = info();
}

Pool::~Pool() {
  state().UnfreezeState();
  resources_.tiers
      ->StopTiers();  // The tiers' threads use the other components, so they stop first.
}

std::string Pool::GetEntryName(uint64_t pool_id) { return absl::StrCat("pool/", pool_id); }

std::string Pool::GetTombstoneName(const std::string& entry_name) {
  return entry_name + "/deleted";
}

absl::Status Pool::CheckHasSequences(const char* operation) const {
  if (!info().opaque()) return absl::OkStatus();
  return FailedPrecondition(
      "%s requires sequences, but pool %s has opaque pages (page_bytes=%d), which only page leases "
      "can use",
      operation, info().name(), info().page_bytes());
}

v1::PoolStatus Pool::GetStatus() {
  JournaledState& state = *resources_.state;
  const JournaledState::PollingGuard guard(state);
  return BuildAndCacheStatus(state);
}

v1::PoolStatus Pool::GetCurrentOrCachedStatus() {
  JournaledState& state = *resources_.state;
  state.TryInspectState([&](const PoolState&) ABSL_EXCLUSIVE_LOCKS_REQUIRED(state.state_mutex()) {
    BuildAndCacheStatus(state);
  });
  const absl::MutexLock lock(&cached_status_mutex_);
  return cached_status_;
}

v1::PoolStatus Pool::BuildAndCacheStatus(JournaledState& state) {
  const PoolState& pool_state = state.pool_state();
  v1::PoolStatus status;
  *status.mutable_info() = info();
  pool_state.cache().FlushObservers();  // The tiers' backlogs must include newly indexed pages.
  resources_.tiers->FillStatus(status);
  resources_.events->FillStatus(status);
  resizer_.FillStatus(status);
  *status.mutable_stats() = ToProto(pool_state.cache().GetStats());
  status.mutable_stats()->set_leased_pages(pool_state.cache().leases().CountLeasedPages());
  for (const v1::StoredWorker& worker : pool_state.workers()) {
    if (!worker.retired()) *status.add_workers() = worker.info();
  }
  const absl::MutexLock lock(&cached_status_mutex_);
  cached_status_ = status;
  return status;
}

absl::StatusOr<absl::Time> Pool::FindScopeDropTime(ScopeTag scope) {
  absl::Time drop_time = absl::InfinitePast();
  if (resources_.config->dependencies.HasPeers()) {
    KVKEEP_ASSIGN_OR_RETURN(
        drop_time, resources_.tiers->drop_log().FindEarlierDropTime(scope, IsNeverCancelled));
  }
  state().InspectState([&](const PoolState& pool_state) {
    drop_time = std::max(drop_time, pool_state.GetScopeDropTime(scope));
  });
  return drop_time;
}

absl::Status Pool::ExportTakeoverTable(ClientId client, std::vector<Fd>& descriptors) {
  if (resources_.takeover_table == nullptr) {
    return FailedPrecondition("pool %s has no takeover table, because its pages are not opaque",
                              info().name());
  }
  KVKEEP_ASSIGN_OR_RETURN(descriptors.emplace_back(), resources_.takeover_table->OpenForClient());
  JournaledState& state = *resources_.state;
  const JournaledState::PollingGuard guard(state);
  for (const v1::StoredWorker& worker : state.pool_state().workers()) {
    if (ClientId{worker.bound_client()} != client || descriptors.size() == kMaxDescriptors)
      continue;
    descriptors.push_back(state.worker_set().GetRing(worker.info().id()).ring_fd().Duplicate());
    if (!descriptors.back().valid()) return MakeErrnoError("exporting a plan ring");
  }
  return absl::OkStatus();
}

void Pool::WaitForDiskTier(absl::Time deadline) {
  if (DiskTier* const disk = resources_.tiers->disk()) disk->WaitForFirstOpen(deadline);
}

absl::Status Pool::FlushDiskTier() {
  state().PollWorkers();
  DiskTier* const disk = resources_.tiers->disk();
  return disk == nullptr ? absl::OkStatus() : disk->SyncPages(IsNeverCancelled);
}

absl::Status Pool::MarkDeleted(bool force) {
  JournaledState& state = *resources_.state;
  const absl::MutexLock resize_lock(&resizer_.resize_mutex());
  {
    const JournaledState::PollingGuard guard(state);
    const size_t worker_count = state.worker_set().size();
    const int64_t sequence_count = state.pool_state().cache().GetStats().sequences;
    if (!force && (worker_count > 0 || sequence_count > 0)) {
      return FailedPrecondition(
          "pool %s is in use by %d workers and %d sequences; deleting it requires `force`",
          info().name(), worker_count, sequence_count);
    }
    if (const int64_t page_count = state.pool_state().cache().leases().CountLeasedPages();
        !force && page_count > 0) {
      return FailedPrecondition("clients lease %d pages of pool %s; deleting it requires `force`",
                                page_count, info().name());
    }
    state.set_closed(true);
  }
  // The tombstone makes the deletion atomic: after a crash, the next server either recovers the
  // whole pool, or removes it and notifies its workers.
  const PoolConfig& config = *resources_.config;
  if (const absl::Status status =
          config.store().PutEntry(GetTombstoneName(config.entry_name), "", {});
      !status.ok()) {
    const JournaledState::PollingGuard guard(state);
    state.set_closed(false);
    return AnnotateStatus(status, "pool " + info().name() + " was not deleted");
  }
  StopServing();
  return absl::OkStatus();
}

absl::Status Pool::DeletePersistentState() {
  absl::Status status = resources_.tiers->DeleteFiles();
  resources_.config->store().RemoveEntry(resources_.config->entry_name);
  return status;
}

void Pool::StopServing() {
  is_shut_down_ = true;
  state().CloseJournalAndRings();
  loader_.tracker().CancelAllLoads();
  resources_.events->StopPublishers();
}

}  // namespace kvkeep
