// `kvkeep client`, which lists, describes and releases clients.
#include "absl/strings/str_join.h"
#include "client/cli/command_support.h"

namespace kvkeep::cli {
namespace {

constexpr Option kClientOperand = {"client", "CLIENT", "The name that `client list` shows",
                                   Option::kRequired};

std::string DescribeClientOrigin(const v1::ClientInfo& client) {
  if (!client.credential().empty()) return "credential " + client.credential();
  if (client.lease_seconds() > 0) return "gRPC, on the Unix socket";
  if (client.pid() == 0) return "a process in another container";
  return StrFormat("pid %d (%s)", client.pid(), client.program());
}

// Formats a ClientInfo or a ClientInfo::Use.
template <typename Usage>
std::string DescribeClientUsage(const Usage& usage) {
  std::string text = StrCat(FormatCount(usage.sequences(), "sequence"), ", ",
                            FormatCount(usage.workers(), "worker"));
  if (usage.leased_pages() > 0) text += ", " + FormatCount(usage.leased_pages(), "leased page");
  return text;
}

absl::StatusOr<v1::ClientInfo> FindClient(const Client& daemon, const Arguments& arguments) {
  v1::ListClientsRequest request;
  request.set_name(arguments.GetText("client"));
  KVKEEP_ASSIGN_OR_RETURN(const v1::ListClientsResponse list, daemon.ListClients(request));
  if (!request.name().empty() && !list.clients().empty()) return list.clients(0);
  return NotFound("there is no client \"%s\"; see kvkeep client list", request.name());
}

absl::Status ListClients(const Arguments& arguments) {
  KVKEEP_ASSIGN_OR_RETURN(const int64_t limit, GetListLimit(arguments));
  v1::ListClientsRequest request;
  request.set_limit(limit);
  KVKEEP_ASSIGN_OR_RETURN(const Client daemon, ConnectToDaemon(arguments));
  KVKEEP_ASSIGN_OR_RETURN(const v1::ListClientsResponse list, daemon.ListClients(request));
  arguments.json()
      ? PrintJsonArray(list.clients(),
                       [](const auto& client) { return JsonObject(client).ToJsonLine(); })
      : PrintTable(MakeClientTable(list));
  PrintTruncationNotice(list.clients_size(), list.total());
  return absl::OkStatus();
}

absl::Status DescribeClient(const Arguments& arguments) {
  KVKEEP_ASSIGN_OR_RETURN(const Client daemon, ConnectToDaemon(arguments));
  KVKEEP_ASSIGN_OR_RETURN(const v1::ClientInfo client, FindClient(daemon, arguments));
  if (arguments.json()) return PrintResult(arguments, JsonObject(client), "");
  Table table = {
      {"Name", client.name()},
      {"From", DescribeClientOrigin(client)},
      {"Ends", client.lease_seconds() == 0
                   ? "with its process"
                   : StrFormat("when idle for %s; currently idle for %s",
                               FormatShortDuration(absl::Seconds(client.lease_seconds())),
                               FormatShortDuration(absl::Seconds(client.idle_seconds())))}};
  for (const v1::ClientInfo::Use& usage : client.pools()) {
    std::string text = StrCat(usage.pool(), ": ", DescribeClientUsage(usage));
    if (usage.min_pages() > 0) text += ", a minimum of " + FormatCount(usage.min_pages(), "page");
    table.push_back({"Pool", text});
  }
  PrintTable(table);
  return absl::OkStatus();
}

absl::Status ReleaseClient(const Arguments& arguments) {
  KVKEEP_ASSIGN_OR_RETURN(const Client daemon, ConnectToDaemon(arguments));
  KVKEEP_ASSIGN_OR_RETURN(const v1::ClientInfo client, FindClient(daemon, arguments));
  const std::string description =
      StrFormat("client %s, %s, with %s", client.name(), DescribeClientOrigin(client),
                DescribeClientUsage(client));
  KVKEEP_RETURN_IF_ERROR(ConfirmAction(arguments.HasOption("--yes"), "release " + description));
  KVKEEP_RETURN_IF_ERROR(
      (ProgressIndicator("Releasing " + description), daemon.ReleaseClient(client.name())));
  return PrintResult(arguments, JsonObject().SetField("released", client.name()),
                     "Released " + description + ".");
}

}  // namespace

Table MakeClientTable(const v1::ListClientsResponse& list) {
  Table table = {{"CLIENT", "SEQUENCES", "WORKERS", "LEASED", "POOLS", "FROM"}};
  for (const v1::ClientInfo& client : list.clients()) {
    const std::string pools = absl::StrJoin(
        client.pools(), ",", [](std::string* out, const auto& usage) { *out += usage.pool(); });
    table.push_back({client.name(), StrCat(client.sequences()), StrCat(client.workers()),
                     StrCat(client.leased_pages()), pools.empty() ? "-" : pools,
                     DescribeClientOrigin(client)});
  }
  return table;
}

Command MakeClientCommand() {
  return {.name = "client",
          .summary = "List, describe and release clients",
          .commands = {{"list",
                        "Show the clients, those with most sequences and leased pages first",
                        "kvkeep client list",
                        {kLimitFlag},
                        ListClients},
                       {"describe",
                        "Show a client's identity, and its usage of each pool",
                        "kvkeep client describe 3f9a1c07b2e4",
                        {kClientOperand},
                        DescribeClient},
                       {"release",
                        "Release a client, with its sequences, leased pages and workers",
                        "kvkeep client release 3f9a1c07b2e4 --yes",
                        {kClientOperand, kYesFlag},
                        ReleaseClient}},
          .alias = "clients"};
}

}  // namespace kvkeep::cli
