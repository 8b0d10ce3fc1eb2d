// `kvkeep doctor`, which tests an engine's requirements from this process, without side effects.
#include <sys/stat.h>
#include <unistd.h>

#include <array>
#include <cstdlib>
#include <numeric>
#include <optional>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/time/clock.h"
#include "client/cli/command_support.h"
#include "client/cli/daemon_processes.h"
#include "kernels/base/call_with_timeout.h"
#include "kernels/device/device.h"
#include "proto/cpp/local_socket.h"

namespace kvkeep::cli {
namespace {

using CheckResult = absl::StatusOr<std::string>;

constexpr absl::Duration kLocalResponseTimeout = absl::Seconds(5);
constexpr absl::Duration kRemoteResponseTimeout = absl::Seconds(15);
constexpr char kHungServerRemedy[] =
    "kill -CONT it if it is stopped, or kill -KILL it, which keeps the cache; its supervisor does "
    "that after 15 s. Its log shows whether it is still recovering";

class CheckReport {
 public:
  // Records the outcome of a check, and returns whether it passed.
  bool AddResult(const std::string& check, const CheckResult& outcome, const std::string& remedy) {
    failure_count_ += !outcome.ok();
    AddEntry(outcome.ok() ? "ok" : "FAIL", check,
             outcome.ok() ? *outcome : std::string(outcome.status().message()),
             outcome.ok() ? "" : remedy);
    return outcome.ok();
  }

  void AddEntry(const std::string& result, const std::string& check, const std::string& detail,
                const std::string& remedy = "") {
    entries_.push_back(JsonObject()
                           .SetField("check", check)
                           .SetField("result", absl::AsciiStrToLower(result))
                           .SetField("detail", detail)
                           .SetField("remedy", remedy));
    table_.push_back({result, check, detail});
    if (!remedy.empty()) table_.push_back({"", "", "-> " + remedy});
  }

  absl::Status PrintReport(bool json) const {
    json ? JsonObject()
               .SetField("ok", failure_count_ == 0)
               .SetField("checks", entries_)
               .PrintIndentedJson()
         : PrintTable(table_);
    if (failure_count_ == 0) return absl::OkStatus();
    return FailedPrecondition("%s failed", FormatCount(failure_count_, "check"));
  }

 private:
  std::vector<JsonObject> entries_;
  Table table_;
  int failure_count_ = 0;
};

// Returns whether the daemon's sockets exist and are accessible.
bool CheckSockets(CheckReport& checks) {
  const std::string runtime_dir = GetDefaultRuntimeDir();
  const std::string start =
      "start kvkeepd, or set KVKEEP_RUNTIME_DIR to its runtime directory; in a container, mount "
      "that directory";
  struct stat directory_stat = {};
  if (const absl::Status address_status = MakeSocketAddress(runtime_dir, kKeeperSocket).status();
      !address_status.ok()) {
    return checks.AddResult("sockets", address_status, "set KVKEEP_RUNTIME_DIR to a shorter path");
  }
  if (stat(runtime_dir.c_str(), &directory_stat) != 0)
    return checks.AddResult("sockets", MakeErrnoError(runtime_dir), start);
  const std::string ownership =
      StrFormat("%s belongs to user %d and has mode %o; this process runs as user %d", runtime_dir,
                directory_stat.st_uid, directory_stat.st_mode & 07777, geteuid());
  const bool is_world_writable =
      (directory_stat.st_mode & S_IWOTH) != 0 && (directory_stat.st_mode & S_ISVTX) == 0;
  absl::Status socket_status;
  for (const char* name : {kGrpcSocket, kLocalSocket}) {
    const std::string path = runtime_dir + "/" + name;
    if (eaccess(path.c_str(), R_OK | W_OK) == 0) continue;
    if (errno == EACCES) {
      return checks.AddResult("permissions",
                              PermissionDenied("cannot open %s: %s", name, ownership),
                              "run kvkeep and the engines as the daemon's user");
    }
    socket_status.Update(MakeErrnoError(path));
  }
  checks.AddResult("permissions",
                   is_world_writable
                       ? PermissionDenied("any user can replace the sockets: %s", ownership)
                       : CheckResult(ownership),
                   "chmod 700 the runtime directory");
  return checks.AddResult(
      "sockets", socket_status.ok() ? CheckResult("in " + runtime_dir) : socket_status, start);
}

// Calls `copy` to copy the first page of `memory` to the second, and verifies the result.
CheckResult TestPageCopy(Device& device, const Tensor& memory,
                         absl::FunctionRef<absl::Status(const CopyBlocksArgs&)> copy) {
  std::vector<int32_t> expected(memory.shape[1]);
  std::ranges::iota(expected, getpid());
  std::vector<int32_t> actual(expected.size());
  const int64_t bytes = std::ssize(expected) * 4;
  std::array<int32_t, 2> pages = {0, 1};
  KVKEEP_RETURN_IF_ERROR(device.CopyMemory(memory.data, expected.data(), bytes, {}));
  const absl::Time start = absl::Now();
  KVKEEP_RETURN_IF_ERROR(copy({.caches = {&memory, 1},
                               .sources = Tensor::Dense(&pages[0], DType::kInt32, {}, {1}),
                               .destinations = Tensor::Dense(&pages[1], DType::kInt32, {}, {1})}));
  KVKEEP_RETURN_IF_ERROR(device.CopyMemory(actual.data(), memory.Select(0, 1).data, bytes, {}));
  KVKEEP_RETURN_IF_ERROR(device.SynchronizeStream({}));
  if (actual != expected)
    return absl::DataLossError(
        StrFormat("the copy of a %d-byte page differs from its source", bytes));
  return StrFormat("%s copied and verified in %s", FormatSize(bytes),
                   FormatShortDuration(absl::Now() - start));
}

constexpr std::array<int64_t, 2> kTwoPages = {2, 16384};

CheckResult TestSharedMemoryCopy(const Client& daemon) {
  KVKEEP_ASSIGN_OR_RETURN(const client::Array buffer,
                          daemon.CreateBuffer(DType::kInt32, kTwoPages));
  KVKEEP_ASSIGN_OR_RETURN(Device* const device, Device::Open(buffer.tensor.device));
  return TestPageCopy(*device, buffer.tensor,
                      [&](const auto& args) { return daemon.Launch(args); });
}

// Copies a page of this process's device memory, in `daemon`, or locally if `daemon` is null.
CheckResult TestDeviceMemoryCopy(Device& device, const Client* daemon) {
  KVKEEP_ASSIGN_OR_RETURN(const DeviceResource memory,
                          device.AllocateMemory(kTwoPages[0] * kTwoPages[1] * 4));
  // If CUDA IPC is unavailable, the library would silently use a staging buffer.
  if (daemon != nullptr) KVKEEP_RETURN_IF_ERROR(device.ExportIpc(memory.data()).status());
  return TestPageCopy(
      device, Tensor::Dense(memory.data(), DType::kInt32, device.id(), kTwoPages),
      [&](const auto& args) { return daemon ? daemon->Launch(args) : CopyBlocks(args, {}); });
}

bool CheckDriver(const absl::StatusOr<Device*>& device, CheckReport& checks) {
  if (absl::StrContains(device.status().message(), "exclusive")) {
    return checks.AddResult(
        "driver", device.status(),
        "the daemon and the engines must share the GPU: set its compute mode with "
        "nvidia-smi --compute-mode=DEFAULT");
  }
  return checks.AddResult(
      "driver",
      device.ok() ? CheckResult(StrFormat("%s here is %s", GetName((*device)->id()),
                                          (*device)->product_name()))
                  : device.status(),
      "install NVIDIA driver 580 or later, and make the daemon's GPU visible here "
      "(CUDA_VISIBLE_DEVICES, docker --gpus); without a GPU, run kvkeepd --device cpu");
}

absl::StatusOr<Device*> FindDevice(const v1::DeviceStatus& device_status) {
  if (!device_status.unique_name().empty())
    return Device::OpenByUniqueName(device_status.unique_name());
  // An older daemon does not report unique device names.
  KVKEEP_ASSIGN_OR_RETURN(const DeviceId id, ParseDeviceId(device_status.name()));
  return Device::Open(id);
}

void CheckDevices(const Client& daemon, const v1::GetStatusResponse& status, CheckReport& checks) {
  bool all_devices_usable = true;
  for (const v1::DeviceStatus& device_status : status.devices()) {
    if (device_status.name() == "cpu") {
      checks.AddEntry("skip", "driver",
                      "the daemon is on the cpu device, which has no CUDA IPC either");
      continue;
    }
    const absl::StatusOr<Device*> device = FindDevice(device_status);
    if (!CheckDriver(device, checks)) {
      all_devices_usable = false;
      continue;
    }
    checks.AddResult("kernels", TestDeviceMemoryCopy(**device, nullptr),
                     "use a build for this GPU: run ./run build on this host");
    checks.AddResult(
        "CUDA IPC", TestDeviceMemoryCopy(**device, &daemon),
        "containers must share the IPC and PID namespaces; only launches by the daemon "
        "need this");
  }
  if (!all_devices_usable)
    return checks.AddEntry("skip", "shared memory", "it requires the driver");
  checks.AddResult("shared memory", TestSharedMemoryCopy(daemon),
                   "leave the device some free memory, raise ulimit -n, and let the container use "
                   "pidfd_open");
}

void CheckPool(const v1::PoolStatus& pool, CheckReport& checks) {
  const std::string check = "pool " + pool.info().name();
  const v1::PoolStats& stats = pool.stats();
  std::string detail =
      StrFormat("%s, %s held", FormatPoolSize(pool), FormatPercent(stats.held(), stats.capacity()));
  if (stats.leased_pages() > 0) detail += ", " + FormatCount(stats.leased_pages(), "leased page");
  checks.AddEntry("ok", check, detail);
  if (stats.quarantined() > 0) {
    checks.AddEntry("warn", check, FormatCount(stats.quarantined(), "page") + " in quarantine",
                    "if this persists, a worker is stopped, hung or has outlived its scheduler: "
                    "resume or kill its process");
  }
  if (pool.resize().pending()) {
    checks.AddEntry("warn", check, "a resize waits for " + DescribePendingResize(pool.resize()),
                    "wait for them to end, or see kvkeep sequence release, kvkeep client release "
                    "and kvkeep prefix unpin");
  }
  for (const v1::TierStatus& tier : pool.tiers()) {
    if (tier.problem().empty()) continue;
    checks.AddEntry("warn", check, StrFormat("the %s tier: %s", tier.name(), tier.problem()),
                    "fix the error or free space, then run kvkeep restart");
  }
  for (const v1::EventsStatus& events : pool.events()) {
    if (events.problem().empty()) continue;
    checks.AddEntry("warn", check, events.problem(), "release the address");
  }
}

bool CheckKeeper(const DaemonProcesses& processes, CheckReport& checks) {
  const absl::Status status = processes.CheckKeeper();
  return status.ok() ||
         checks.AddResult("keeper", status,
                          "kill -CONT it, or thaw its cgroup; killing it frees the cache");
}

// The server's responses, and the client that received them.
struct ServerReport {
  Client daemon;
  v1::GetStatusResponse status;
  absl::StatusOr<std::vector<v1::PoolStatus>> pools;
};

absl::StatusOr<ServerReport> QueryServer(const Arguments& arguments) {
  KVKEEP_ASSIGN_OR_RETURN(const Client daemon, ConnectToDaemon(arguments));
  KVKEEP_ASSIGN_OR_RETURN(v1::GetStatusResponse status, daemon.Status());
  return ServerReport{daemon, std::move(status), daemon.ListPools()};
}

// `processes` is nullopt for a remote daemon.
std::optional<ServerReport> CheckServer(const Arguments& arguments,
                                        const std::optional<DaemonProcesses>& processes,
                                        CheckReport& checks) {
  if (processes && processes->IsServerStopped()) {
    checks.AddResult("daemon", FailedPrecondition("%s is stopped", processes->DescribeServer()),
                     kHungServerRemedy);
    return std::nullopt;
  }
  const absl::Duration timeout = processes ? kLocalResponseTimeout : kRemoteResponseTimeout;
  absl::StatusOr<ServerReport> report =
      CallWithTimeout("a status call", timeout, [arguments] { return QueryServer(arguments); });
  if (report.ok()) return *std::move(report);
  if (!processes) {
    checks.AddResult("daemon", report.status(),
                     "check the address, the credential and the daemon's --listen");
  } else if (absl::IsDeadlineExceeded(report.status()) && processes->has_server()) {
    checks.AddResult("daemon",
                     AnnotateStatus(report.status(), processes->DescribeServer() + " is hung"),
                     kHungServerRemedy);
  } else {
    checks.AddResult("daemon", report.status(),
                     "start kvkeepd, or its --role server; its log shows why it stopped");
  }
  return std::nullopt;
}

void RunAllChecks(const Arguments& arguments, CheckReport& checks) {
  const char* const address = std::getenv("KVKEEP_ADDRESS");
  const bool remote = arguments.HasOption("--address") || (address != nullptr && *address != '\0');
  if (!remote && !CheckSockets(checks)) {
    CheckDriver(Device::Open({DeviceKind::kCuda}), checks);
    return;
  }
  std::optional<DaemonProcesses> processes;
  if (!remote) processes.emplace(GetDefaultRuntimeDir());
  const bool keeper_responds = remote || CheckKeeper(*processes, checks);
  const std::optional<ServerReport> report = CheckServer(arguments, processes, checks);
  if (!report) return;
  const v1::GetStatusResponse& status = report->status;
  checks.AddEntry("ok", "daemon",
                  StrFormat("kvkeepd %s, pid %d", status.version(), status.server_pid()));
  if (status.version() != KVKEEP_VERSION) {
    checks.AddEntry("warn", "daemon", "this command is version " KVKEEP_VERSION,
                    "kvkeep restart starts the installed kvkeepd");
  }
  if (status.crashes() > 0) {
    checks.AddEntry("warn", "daemon",
                    FormatCount(status.crashes(), "server") + " crashed or was killed",
                    "see the daemon's log for the cause");
  }
  for (const std::string& problem : status.config_problems()) {
    checks.AddResult(
        "configuration", absl::FailedPreconditionError(problem),
        StrFormat("fix %s or the pool, then run kvkeep restart", status.config_file()));
  }
  if (remote || !keeper_responds) {
    checks.AddEntry("skip", "shared memory",
                    remote ? "TCP cannot share memory" : "it requires the keeper");
  } else {
    CheckDevices(report->daemon, status, checks);
  }
  const absl::StatusOr<std::vector<v1::PoolStatus>>& pools = report->pools;
  if (!pools.ok()) {
    checks.AddResult("pools", pools.status(), "see the daemon's log for the cause");
    return;
  }
  for (const v1::PoolStatus& pool : *pools) CheckPool(pool, checks);
}

absl::Status RunDoctor(const Arguments& arguments) {
  CheckReport checks;
  {
    const ProgressIndicator progress("Checking");
    RunAllChecks(arguments, checks);
  }
  return checks.PrintReport(arguments.json());
}

}  // namespace

Command MakeDoctorCommand() {
  return {"doctor",
          "Check the driver, sockets, permissions and shared memory, and suggest fixes",
          "kvkeep doctor    # as the engine's user, and in its container",
          {},
          RunDoctor};
}

}  // namespace kvkeep::cli
