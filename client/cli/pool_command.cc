// The subcommands of `kvkeep pool`, except `create` and `resize`.
#include "absl/strings/str_join.h"
#include "client/cli/command_support.h"
#include "proto/cpp/fields.h"

namespace kvkeep::cli {
namespace {

template <typename Enum>
std::string FormatEnumValue(Enum value) {
  return GetEnumValueName(*google::protobuf::GetEnumDescriptor<Enum>()->FindValueByNumber(value));
}

absl::Status ListPools(const Arguments& arguments) {
  KVKEEP_ASSIGN_OR_RETURN(const Client daemon, ConnectToDaemon(arguments));
  KVKEEP_ASSIGN_OR_RETURN(const std::vector<v1::PoolStatus> pools, daemon.ListPools());
  if (arguments.json()) {
    PrintJsonArray(pools,
                   [](const v1::PoolStatus& pool) { return MakePoolJson(pool).ToJsonLine(); });
    return absl::OkStatus();
  }
  Table table = {{"NAME", "SIZE", "DTYPE", "PAGE-TOKENS", "PAGES", "HELD", "CACHED", "SEQUENCES",
                  "WORKERS", "LEASED"}};
  for (const v1::PoolStatus& pool : pools) {
    const v1::PoolStats& stats = pool.stats();
    table.push_back({pool.info().name(), FormatPoolSize(pool),
                     pool.info().opaque() ? "opaque" : pool.info().dtype(),
                     StrCat(pool.info().page_tokens()), StrCat(stats.capacity()),
                     StrCat(stats.held() + stats.quarantined()), StrCat(stats.cached()),
                     StrCat(stats.sequences()), StrCat(pool.workers_size()),
                     StrCat(stats.leased_pages())});
  }
  PrintTable(table);
  return absl::OkStatus();
}

void AppendTierRows(const v1::TierStatus& tier, Table& table) {
  table.push_back({"Tier " + tier.name(),
                   StrFormat("%s used of %s%s", FormatSize(tier.stored() * tier.page_bytes()),
                             FormatSize(tier.capacity() * tier.page_bytes()),
                             tier.folder().empty() ? "" : ", in " + tier.folder())});
  table.push_back(
      {"", StrFormat("pages: %d saved, %d loaded, %d waiting, %d missed, %d failed", tier.saved(),
                     tier.loaded(), tier.backlog(), tier.missed(), tier.failed())});
  if (!tier.problem().empty()) table.push_back({"", "problem: " + tier.problem()});
}

std::string DescribePoolModel(const v1::PoolInfo& info) {
  if (info.opaque()) return "none; the pages are opaque";
  return StrFormat("%s, %s of %d%s, up to %d tokens", FormatCount(info.layers_size(), "layer"),
                   FormatCount(info.kv_heads(), "KV head"), info.head_dim(),
                   info.mla() ? " (MLA)" : "", info.max_tokens());
}

std::string DescribePoolPage(const v1::PoolInfo& info) {
  if (info.opaque()) {
    return StrFormat("%d bytes, counted as %s", info.page_bytes(),
                     FormatCount(info.page_tokens(), "token"));
  }
  return StrFormat("%d tokens of %s in %s, %s, %s", info.page_tokens(),
                   FormatCount(info.page_layers(), "layer"), info.dtype(),
                   FormatSize(info.page_bytes()), FormatEnumValue(info.layout()));
}

absl::Status DescribePool(const Arguments& arguments) {
  KVKEEP_ASSIGN_OR_RETURN(const client::Pool handle, OpenPool(arguments));
  KVKEEP_ASSIGN_OR_RETURN(const v1::PoolStatus pool, handle.Describe());
  if (arguments.json()) return PrintResult(arguments, MakePoolJson(pool), "");
  const v1::PoolInfo& info = pool.info();
  const v1::PoolStats& stats = pool.stats();
  Table table = {
      {"Name", info.name()},
      {"Model", DescribePoolModel(info)},
      {"Size",
       StrFormat("%s on %s%s", FormatPoolSize(pool), absl::StrJoin(info.devices(), ", "),
                 info.elastic() ? ", elastic up to " + FormatSize(info.pages() * info.page_bytes())
                                : "")},
      {"Page", DescribePoolPage(info)},
      {"Pages", StrFormat("%d: %d free, %d held, %d cached, %d quarantined", stats.capacity(),
                          stats.free(), stats.held(), stats.cached(), stats.quarantined())}};
  if (info.opaque() || stats.leased_pages() > 0) {
    table.push_back({"Leased", FormatCount(stats.leased_pages(), "page")});
  }
  if (!info.opaque()) {
    table.push_back(
        {"Sequences", StrFormat("%d, with %d tokens", stats.sequences(), stats.sequence_tokens())});
  }
  table.push_back({"Hit rate", StrFormat("%s (%d of %d tokens)",
                                         FormatPercent(stats.hit_tokens(), stats.queried_tokens()),
                                         stats.hit_tokens(), stats.queried_tokens())});
  if (!info.opaque()) table.push_back({"Steps", StrCat(stats.steps())});
  table.push_back({"Evicted", FormatCount(stats.evicted_pages(), "page")});
  if (pool.resize().pending()) {
    table.push_back(
        {"Resize", StrFormat("to %d pages, waiting for %s", pool.resize().target_pages(),
                             DescribePendingResize(pool.resize()))});
  }
  for (const v1::TierStatus& tier : pool.tiers()) AppendTierRows(tier, table);
  for (const v1::EventsStatus& events : pool.events()) {
    table.push_back({"Events", events.problem().empty()
                                   ? "with prompts' tokens, at " + events.endpoint()
                                   : "problem: " + events.problem()});
  }
  for (const v1::WorkerInfo& worker : pool.workers()) {
    std::string text =
        StrCat(worker.id() == 0 ? "" : StrCat(worker.id(), ", "), "shard ", worker.shard());
    if (!info.opaque()) text += ", kernels run by the " + FormatEnumValue(worker.launch());
    table.push_back({"Worker", text});
  }
  PrintTable(table);
  return absl::OkStatus();
}

absl::Status SyncPool(const Arguments& arguments) {
  KVKEEP_ASSIGN_OR_RETURN(const client::Pool pool, OpenPool(arguments));
  const std::string& name = pool.info().name();
  KVKEEP_RETURN_IF_ERROR(
      (ProgressIndicator("Writing the cached pages of " + name + " to its tiers"), pool.Sync()));
  KVKEEP_ASSIGN_OR_RETURN(const v1::PoolStatus status, pool.Describe());
  std::string line = StrFormat("Synced pool %s", name);
  for (const v1::TierStatus& tier : status.tiers()) {
    line += StrFormat("; the %s tier has %s", tier.name(), FormatCount(tier.stored(), "page"));
  }
  return PrintResult(arguments, MakePoolJson(status),
                     line + (status.tiers().empty() ? ", which has no tiers." : "."));
}

// Prompts for confirmation if the deletion loses data. Returns whether the deletion must be forced.
absl::StatusOr<bool> ConfirmDeletion(const Client& daemon, const std::string& name) {
  KVKEEP_ASSIGN_OR_RETURN(const client::Pool handle, daemon.OpenPool(name));
  KVKEEP_ASSIGN_OR_RETURN(const v1::PoolStatus pool, handle.Describe());
  const v1::PoolStats& stats = pool.stats();
  const bool in_use = stats.sequences() > 0 || stats.leased_pages() > 0 || pool.workers_size() > 0;
  bool needs_confirmation = in_use || stats.free() < stats.capacity();
  std::string description = StrFormat(
      "delete pool %s, with %s, %s, %s", name, FormatCount(pool.workers_size(), "worker"),
      FormatCount(stats.sequences(), "sequence"), FormatCount(stats.cached(), "cached page"));
  if (stats.leased_pages() > 0)
    description += ", " + FormatCount(stats.leased_pages(), "leased page");
  for (const v1::TierStatus& tier : pool.tiers()) {
    const bool is_unopened = tier.name() == "disk" && tier.capacity() == 0;
    needs_confirmation |= is_unopened || tier.stored() > 0;
    description +=
        StrFormat(", %s in its %s tier",
                  is_unopened ? "an unknown amount" : FormatSize(tier.stored() * tier.page_bytes()),
                  tier.name());
  }
  KVKEEP_RETURN_IF_ERROR(ConfirmAction(!needs_confirmation, description));
  return needs_confirmation && in_use;
}

absl::Status DeletePool(const Arguments& arguments) {
  const std::string name = arguments.GetText("pool");
  KVKEEP_ASSIGN_OR_RETURN(const Client daemon, ConnectToDaemon(arguments));
  KVKEEP_ASSIGN_OR_RETURN(const bool force,
                          arguments.HasOption("--yes") ? true : ConfirmDeletion(daemon, name));
  const absl::Status status =
      (ProgressIndicator("Deleting pool " + name), daemon.DeletePool(name, force));
  if (absl::IsFailedPrecondition(status)) {
    return FailedPrecondition("%s; pass --yes to force the deletion", status.message());
  }
  KVKEEP_RETURN_IF_ERROR(status);
  return PrintResult(arguments, JsonObject().SetField("deleted", name),
                     StrFormat("Deleted pool %s.", name));
}

}  // namespace

Command MakePoolCommand() {
  return {.name = "pool",
          .summary = "Create, list, describe, resize, sync and delete pools",
          .commands =
              {MakeCreatePoolCommand(),
               {"list", "Show every pool's pages and users", "kvkeep pool list", {}, ListPools},
               {"describe",
                "Show a pool's model, pages, tiers and workers",
                "kvkeep pool describe llama",
                {kPoolOperand},
                DescribePool},
               MakeResizePoolCommand(),
               {"sync",
                "Wait until the tiers have written the cached pages, for example before a reboot",
                "kvkeep pool sync llama",
                {kPoolOperand},
                SyncPool},
               {"delete",
                "Delete a pool and its cache",
                "kvkeep pool delete llama --yes",
                {kPoolOperand, kYesFlag},
                DeletePool}},
          .alias = "pools"};
}

}  // namespace kvkeep::cli
