#include "server/pool/pool_factory.h"

#include <algorithm>
#include <ranges>
#include <utility>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/str_join.h"
#include "absl/time/clock.h"
#include "kernels/base/quote.h"
#include "proto/cpp/conversions.h"
#include "server/state/proto_conversions.h"
#include "server/tiers/host_memory.h"

namespace kvkeep {
namespace {

using StorageTier = EventPublisher::StorageTier;

constexpr int kMaxEventStreams = 64;
// Limits how long recovery waits to remove the disk files of a pool that was being deleted.
constexpr absl::Duration kRecoveryRemovalTimeout = absl::Seconds(2);

// The options come from the descriptor and never from the model's config, which a later release
// might interpret differently.
CacheOptions ToCacheOptions(const v1::StoredPool& descriptor) {
  const v1::PoolInfo& info = descriptor.info();
  CacheOptions options = {
      .capacity_pages = std::max(info.pages(), 1) - 1,
      .initial_capacity_pages = descriptor.initial_capacity_pages(),
      .page_tokens = info.page_tokens(),
      .max_tokens = info.max_tokens(),
      .groups = {},
      .position_axes = info.mrope_axes().empty() ? 1 : 3,
      .rope_mode = FromWire<RopeMode>(info.rope_mode()).value_or(std::nullopt).value_or(RopeMode{}),
      .mla = info.mla(),
      .is_opaque = info.opaque(),
      .identity = descriptor.identity(),
      .eviction =
          descriptor.eviction() == v1::EVICTION_LRU ? EvictionKind::kLru : EvictionKind::kDefault};
  if (info.table_rows_size() > 1) options.table_rows.assign_range(info.table_rows());
  for (const v1::StoredPool::Group& group : descriptor.groups()) {
    using Kind = GroupOptions::Kind;
    const Kind window_kind = group.chunked() ? Kind::kChunked : Kind::kSliding;
    options.groups.push_back(
        {group.window_tokens() == 0 ? Kind::kFull : window_kind, group.window_tokens()});
  }
  return options;
}

v1::StoredPool ToDescriptor(const PoolSpec& spec) {
  v1::StoredPool descriptor;
  *descriptor.mutable_info() = ToProto(spec);
  for (const GroupOptions& options : spec.cache.groups) {
    v1::StoredPool::Group& group = *descriptor.add_groups();
    if (options.kind != GroupOptions::Kind::kFull) group.set_window_tokens(options.window_tokens);
    group.set_chunked(options.kind == GroupOptions::Kind::kChunked);
  }
  descriptor.set_initial_capacity_pages(spec.cache.initial_capacity_pages);
  descriptor.set_identity(spec.cache.identity);
  descriptor.set_eviction(ToWire<v1::Eviction>(spec.cache.eviction));
  return descriptor;
}

std::string GetDeviceName(DeviceExecutor* executor) { return GetName(executor->device().id()); }

// Computes the cos/sin tables on the host, and copies them to every shard.
absl::Status UploadRopeTables(const PoolSpec& spec, const std::vector<Shard>& shards) {
  for (int table = 0; table < spec.geometry.table_count; ++table) {
    KVKEEP_ASSIGN_OR_RETURN(const DeviceResource rows,
                            GetCpuDevice().AllocateMemory(spec.geometry.table_bytes()));
    KVKEEP_RETURN_IF_ERROR(
        FillPoolRopeTable(spec, table, {rows.as<float>(), rows.bytes() / sizeof(float)}));
    for (const Shard& shard : shards) {
      KVKEEP_RETURN_IF_ERROR(
          shard.executor.RunAndSynchronize([&](DeviceExecutor::ExecutionContext& context) {
            return context.device().CopyMemory(shard.view.GetRopeTable(table).data, rows.data(),
                                               rows.bytes(), context.stream());
          }));
    }
  }
  return absl::OkStatus();
}

std::string GetTakeoverEntryName(const PoolConfig& config) {
  return config.entry_name + "/takeover";
}

// Makes the event streams observe `tier`, and `tier` observe the pool's prefix index.
void ConnectTier(Tier& tier, StorageTier storage_tier, const EventPublisherSet& events,
                 JournaledState& state) {
  for (PageObserver* observer : events.ListObservers(storage_tier)) tier.AddObserver(*observer);
  state.AddObserver(tier.pool_observer());
}

}  // namespace

PoolFactory::PoolFactory(v1::StoredPool descriptor, const PoolDependencies& dependencies) {
  auto config = std::make_unique<PoolConfig>();
  config->cache_options = ToCacheOptions(descriptor);
  config->entry_name = Pool::GetEntryName(descriptor.info().id());
  config->descriptor = std::move(descriptor);
  config->dependencies = dependencies;
  resources_.config = std::move(config);
}

absl::StatusOr<std::vector<DeviceExecutor*>> PoolFactory::SelectExecutors(
    const PoolDependencies& dependencies, const v1::PoolSpec& spec_proto) {
  const std::vector<DeviceExecutor*>& executors = dependencies.executors;
  if (spec_proto.devices().empty()) return executors;
  std::vector<DeviceExecutor*> selected_executors;
  for (const std::string& name : spec_proto.devices()) {
    const auto executor = std::ranges::find(executors, name, GetDeviceName);
    if (executor == executors.end()) {
      return InvalidArgument("devices has %s, but the daemon's devices are %s", Quote(name),
                             absl::StrJoin(executors | std::views::transform(GetDeviceName) |
                                               std::ranges::to<std::vector>(),
                                           ", "));
    }
    selected_executors.push_back(*executor);
  }
  return selected_executors;
}

absl::StatusOr<v1::StoredPool> PoolFactory::BuildPoolDescriptor(
    const std::string& name, const PoolSpec& spec, const v1::PoolSpec& spec_proto,
    std::optional<int64_t> tier_capacity_bytes) {
  v1::StoredPool descriptor = ToDescriptor(spec);
  descriptor.mutable_info()->set_name(name);
  if (!spec_proto.devices().empty() && spec_proto.devices_size() != spec.shards) {
    return InvalidArgument("devices has %d names; expected one for each of the %d shards",
                           spec_proto.devices_size(), spec.shards);
  }
  for (int i = 0; i < spec.shards; ++i) {
    descriptor.mutable_info()->add_devices(spec_proto.devices().empty() ? ""
                                                                        : spec_proto.devices(i));
  }
  KVKEEP_RETURN_IF_ERROR(CheckCacheOptions(ToCacheOptions(descriptor)));
  KVKEEP_RETURN_IF_ERROR(ResolveTierSizes(spec_proto, tier_capacity_bytes, descriptor));
  *descriptor.mutable_events() = spec_proto.events();
  if (descriptor.events_size() > kMaxEventStreams) {
    return InvalidArgument("a pool supports at most %d event streams; got %d", kMaxEventStreams,
                           descriptor.events_size());
  }
  for (const v1::EventsSpec& events : descriptor.events()) {
    KVKEEP_RETURN_IF_ERROR(EventPublisher::CheckSpec(events));
  }
  return descriptor;
}

absl::StatusOr<std::shared_ptr<Pool>> PoolFactory::CreatePool(const std::string& name,
                                                              uint64_t pool_id,
                                                              const PoolSpec& spec,
                                                              const PoolDependencies& dependencies,
                                                              const v1::PoolSpec& spec_proto) {
  KVKEEP_ASSIGN_OR_RETURN(v1::StoredPool descriptor, BuildPoolDescriptor(name, spec, spec_proto));
  descriptor.mutable_info()->set_id(pool_id);
  descriptor.set_created_unix_nanos(absl::GetCurrentTimeNanos());
  KVKEEP_ASSIGN_OR_RETURN(const std::vector<DeviceExecutor*> executors,
                          SelectExecutors(dependencies, spec_proto));
  for (int i = 0; i < spec.shards; ++i) {
    descriptor.mutable_info()->set_devices(i, GetDeviceName(executors[i % executors.size()]));
  }
  PoolFactory factory(std::move(descriptor), dependencies);
  const PoolConfig& config = factory.config();
  Pool::Resources& resources = factory.resources_;
  const int32_t initial_capacity_pages = config.descriptor.initial_capacity_pages();
  KVKEEP_ASSIGN_OR_RETURN(resources.memory,
                          PoolMemory::Create(factory.MakeMemoryOptions(spec.geometry), executors,
                                             initial_capacity_pages));
  KVKEEP_RETURN_IF_ERROR(UploadRopeTables(spec, resources.memory->shards()));

  absl::Cleanup roll_back = [&] {
    if (resources.tiers != nullptr) resources.tiers->DeleteFilesIfEmpty();
    config.store().RemoveEntry(config.entry_name);
  };
  KVKEEP_RETURN_IF_ERROR(resources.memory->PersistShards());
  KVKEEP_RETURN_IF_ERROR(factory.CreateTakeoverTable());
  KVKEEP_ASSIGN_OR_RETURN(resources.state, JournaledState::Create(factory.MakeJournalOptions()));
  KVKEEP_RETURN_IF_ERROR(factory.StartEventsAndTiers(/*entries=*/nullptr));
  // Storing the descriptor commits the creation.
  KVKEEP_RETURN_IF_ERROR(
      config.store().PutEntry(config.entry_name, config.descriptor.SerializeAsString(), {}));
  std::move(roll_back).Cancel();
  return std::make_shared<Pool>(std::move(resources), initial_capacity_pages);
}

absl::StatusOr<std::shared_ptr<Pool>> PoolFactory::RecoverPool(
    const std::string& entry_name, StoreEntries& entries, const PoolDependencies& dependencies) {
  v1::StoredPool descriptor;
  KVKEEP_RETURN_IF_ERROR(TakeEntry(entries, entry_name, descriptor).status());
  PoolFactory factory(std::move(descriptor), dependencies);
  const PoolConfig& config = factory.config();
  Pool::Resources& resources = factory.resources_;
  if (entries.contains(Pool::GetTombstoneName(config.entry_name))) {
    const DiskTierLocation location = {config.descriptor.disk_dir(), config.info().name()};
    if (!location.directory.empty()) {
      RemoveUnlockedDiskFiles(location, kRecoveryRemovalTimeout).IgnoreError();
    }
    return NotFound("the previous server was deleting pool %s", config.info().name());
  }

  KVKEEP_RETURN_IF_ERROR(CheckCacheOptions(config.cache_options));
  KVKEEP_ASSIGN_OR_RETURN(const PoolGeometry geometry, factory.RecoverGeometry());
  KVKEEP_ASSIGN_OR_RETURN(resources.memory,
                          PoolMemory::RecoverFromKeeper(factory.MakeMemoryOptions(geometry),
                                                        dependencies.executors, entries));
  KVKEEP_ASSIGN_OR_RETURN(resources.state,
                          JournaledState::RecoverFromKeeper(factory.MakeJournalOptions(), entries));
  KVKEEP_ASSIGN_OR_RETURN(const int32_t target_pages,
                          PoolResizer::RecoverTargetCapacity(config, entries));
  KVKEEP_RETURN_IF_ERROR(factory.CheckRecoveredCapacity(target_pages));
  KVKEEP_RETURN_IF_ERROR(factory.RecoverWorkerRings(entries));
  KVKEEP_RETURN_IF_ERROR(factory.RecoverTakeoverTable(entries));
  KVKEEP_RETURN_IF_ERROR(factory.StartEventsAndTiers(&entries));

  DiskTier* const disk = resources.tiers->disk();
  auto pool = std::make_shared<Pool>(std::move(resources), target_pages);
  pool->state().CancelRecoveredSteps();
  pool->daemon_operations().AbortInFlightOperations();
  if (disk != nullptr) disk->OpenInBackground();
  if (pool->info().elastic()) pool->resizer().StartResizeLoop();
  return pool;
}

PoolMemory::Options PoolFactory::MakeMemoryOptions(const PoolGeometry& geometry) const {
  const v1::PoolInfo& info = config().info();
  const bool is_head_major = info.layout() == v1::LAYOUT_PAGE_MAJOR_HND;
  return {.geometry = geometry,
          .shard_count = info.devices_size(),
          .identity = absl::StrFormat("%s %s %d", config().descriptor.identity(),
                                      is_head_major ? "hnd" : "nhd", info.devices_size()),
          .store = &config().store(),
          .entry_name = config().entry_name};
}

Journal::Options PoolFactory::MakeJournalOptions() const {
  static const int64_t host_memory_limit_bytes = GetMemoryLimitBytes();
  return {.store = &config().store(),
          .entry_name = config().entry_name,
          .pool_state = {.pool_name = config().info().name(),
                         .cache = config().cache_options,
                         .shard_count = config().info().devices_size(),
                         .host_memory_limit_bytes = host_memory_limit_bytes},
          .segment_bytes = config().dependencies.journal_segment_bytes,
          .compaction_policy = config().dependencies.journal_compaction_policy};
}

absl::StatusOr<PoolGeometry> PoolFactory::RecoverGeometry() const {
  const v1::PoolInfo& info = config().info();
  KVKEEP_ASSIGN_OR_RETURN(PoolGeometry geometry, ToPoolGeometry(info));
  const int64_t shard_count = info.devices_size();
  const int64_t kv_heads = info.kv_heads();
  if (shard_count < 1 || kv_heads < 1 ||
      geometry.kv_heads != std::max<int64_t>(kv_heads / shard_count, 1) ||
      geometry.group_count != config().descriptor.groups_size()) {
    return DataLoss(
        "the pool has inconsistent stored geometry: shard_count=%d, kv_heads=%d, "
        "shard_kv_heads=%d, group_count=%d (expected %d)",
        shard_count, kv_heads, geometry.kv_heads, geometry.group_count,
        config().descriptor.groups_size());
  }
  return geometry;
}

absl::Status PoolFactory::CheckRecoveredCapacity(int32_t target_pages) const {
  const v1::PoolInfo& info = config().info();
  JournaledState& state = *resources_.state;
  int32_t usable_pages = 0;
  {
    const absl::MutexLock lock(&state.state_mutex());
    usable_pages = state.pool_state().cache().GetStats().usable_pages;
  }
  const PoolMemory::MappingStatus mapping = resources_.memory->GetMappingStatus(usable_pages);
  const bool is_elastic = config().descriptor.initial_capacity_pages() > 0;
  const bool is_target_valid =
      target_pages >= 1 && target_pages < info.pages() &&
      info.page_bytes() == resources_.memory->pages().geometry.page_bytes();
  if (is_elastic == info.elastic() && mapping.covers_capacity &&
      mapping.elastic_shard_count == (is_elastic ? info.devices_size() : 0) &&
      (!is_elastic || is_target_valid)) {
    return absl::OkStatus();
  }
  return DataLoss(
      "the pool's stored capacity does not match its memory: usable_pages=%d, target_pages=%d, "
      "max_pages=%d, page_bytes=%d, %d of %d shards elastic",
      usable_pages, target_pages, info.pages() - 1, info.page_bytes(), mapping.elastic_shard_count,
      info.devices_size());
}

absl::Status PoolFactory::RecoverWorkerRings(StoreEntries& entries) {
  JournaledState& state = *resources_.state;
  {
    const absl::MutexLock lock(&state.state_mutex());
    KVKEEP_RETURN_IF_ERROR(state.worker_set().RecoverRings(
        config().info(), state.pool_state().worker_table(), config().entry_name, entries));
  }
  // The remaining rings belong to workers that were being added or removed.
  for (const auto& [name, entry] : ExtractTree(entries, config().entry_name + "/worker")) {
    config().store().RemoveEntry(name);
  }
  return absl::OkStatus();
}

absl::Status PoolFactory::CreateTakeoverTable() {
  if (!config().info().opaque()) return absl::OkStatus();
  KVKEEP_ASSIGN_OR_RETURN(TakeoverTable table, TakeoverTable::Create(config().info().pages()));
  resources_.takeover_table = std::make_unique<TakeoverTable>(std::move(table));
  return config().store().PutEntry(GetTakeoverEntryName(config()), "",
                                   {resources_.takeover_table->file().get()});
}

absl::Status PoolFactory::RecoverTakeoverTable(StoreEntries& entries) {
  if (!config().info().opaque()) return absl::OkStatus();
  const auto entry = entries.extract(GetTakeoverEntryName(config()));
  Fd file = entry && !entry.mapped().fds.empty() ? std::move(entry.mapped().fds[0]) : Fd();
  KVKEEP_ASSIGN_OR_RETURN(TakeoverTable table,
                          TakeoverTable::Map(std::move(file), config().info().pages()));
  resources_.takeover_table = std::make_unique<TakeoverTable>(std::move(table));
  return absl::OkStatus();
}

absl::Status PoolFactory::StartEventsAndTiers(StoreEntries* entries) {
  KVKEEP_ASSIGN_OR_RETURN(resources_.events, EventPublisherSet::StartPublishers(
                                                 config(), /*is_recovered=*/entries != nullptr));
  const EventPublisherSet& events = *resources_.events;
  JournaledState& state = *resources_.state;
  for (PageObserver* observer : events.ListObservers(StorageTier::kPool)) {
    state.AddObserver(*observer);
  }
  const TierSet::Options options = {.descriptor = config().descriptor,
                                    .pages = resources_.memory->pages(),
                                    .eviction = config().cache_options.eviction,
                                    .store = config().store(),
                                    .entry_name = config().entry_name,
                                    .drop_log_directory = config().dependencies.drop_log_directory,
                                    .has_peers = config().dependencies.HasPeers(),
                                    .on_disk_open = [&events, &state](Tier& tier) {
                                      ConnectTier(tier, StorageTier::kDisk, events, state);
                                    }};
  KVKEEP_ASSIGN_OR_RETURN(resources_.tiers, TierSet::Create(options, entries));
  if (Tier* const host_tier = resources_.tiers->host()) {
    ConnectTier(*host_tier, StorageTier::kHost, events, state);
  }
  return absl::OkStatus();
}

}  // namespace kvkeep
