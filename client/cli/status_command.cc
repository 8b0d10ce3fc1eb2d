// `kvkeep status` and `kvkeep restart`, which show and replace the server.
#include "absl/strings/str_join.h"
#include "client/cli/command_support.h"

namespace kvkeep::cli {
namespace {

absl::Status ShowStatus(const Arguments& arguments) {
  KVKEEP_ASSIGN_OR_RETURN(const Client daemon, ConnectToDaemon(arguments));
  KVKEEP_ASSIGN_OR_RETURN(const v1::GetStatusResponse status, daemon.Status());
  if (arguments.json()) return PrintResult(arguments, JsonObject(status), "");
  const std::string& tcp = status.listen_address();
  const std::string& metrics = status.metrics_address();
  Table table = {
      {"Daemon", StrFormat("kvkeepd %s, pid %d, up %s", status.version(), status.server_pid(),
                           FormatShortDuration(absl::Seconds(status.uptime_seconds())))},
      {"Sockets", status.runtime_dir()},
      {"TCP", tcp.empty() ? "off" : StrCat(tcp, status.listen_tls() ? ", with TLS" : "")},
      {"Metrics", metrics.empty() ? "off" : StrCat("http://", metrics, "/metrics")}};
  for (const v1::DeviceStatus& device : status.devices()) {
    table.push_back(
        {"Device", StrFormat("%s (%s), %s free of %s", device.name(), device.product(),
                             FormatSize(device.free_bytes()), FormatSize(device.total_bytes()))});
  }
  table.insert(table.end(), {{"Restarts", StrCat(status.restarts())},
                             {"Crashes", StrCat(status.crashes())},
                             {"Pools", StrCat(status.pools())},
                             {"Clients", StrCat(status.clients())}});
  if (!status.config_file().empty()) table.push_back({"Config", status.config_file()});
  for (const std::string& problem : status.config_problems()) table.push_back({"Problem", problem});
  PrintTable(table);
  return absl::OkStatus();
}

absl::Status RestartServer(const Arguments& arguments) {
  KVKEEP_ASSIGN_OR_RETURN(const Client daemon, ConnectToDaemon(arguments));
  KVKEEP_ASSIGN_OR_RETURN(const v1::GetStatusResponse status,
                          (ProgressIndicator("Waiting for the new server"), daemon.Restart()));
  KVKEEP_RETURN_IF_ERROR(
      PrintResult(arguments, JsonObject(status),
                  StrFormat("Restarted: kvkeepd %s, pid %d, has %s.", status.version(),
                            status.server_pid(), FormatCount(status.pools(), "pool"))));
  if (status.config_problems().empty()) return absl::OkStatus();
  return FailedPrecondition("not all of %s was applied: %s", status.config_file(),
                            absl::StrJoin(status.config_problems(), ". "));
}

}  // namespace

Command MakeStatusCommand() {
  return {"status", "Show the daemon and its devices", "kvkeep status --json", {}, ShowStatus};
}

Command MakeRestartCommand() {
  return {"restart",
          "Restart the server from the installed kvkeepd and reload its files, keeping all state",
          "kvkeep restart",
          {},
          RestartServer};
}

}  // namespace kvkeep::cli
