// `./run demo`. This process is the scheduler. It starts a daemon, and runs its own executable
// again for the worker and engine roles.
#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <csignal>
#include <cstdio>
#include <string>

#include "absl/strings/ascii.h"
#include "client/examples/demo/daemon_process.h"
#include "client/examples/demo/roles.h"
#include "kernels/base/byte_size.h"
#include "kernels/base/status_macros.h"
#include "kernels/device/device.h"

namespace kvkeep::demo {
namespace {

// A child process that runs this program in another role, and prints one line.
class ChildProcess {
 public:
  static absl::StatusOr<std::unique_ptr<ChildProcess>> StartRole(std::string runtime_dir,
                                                                 const Model& model,
                                                                 std::string role) {
    std::array<int, 2> pipe_fds = {};
    if (pipe(pipe_fds.data()) != 0) return MakeErrnoError("pipe");
    const Fd from_child(pipe_fds[0]);
    Fd to_parent(pipe_fds[1]);
    posix_spawn_file_actions_t actions;
    posix_spawn_file_actions_init(&actions);
    posix_spawn_file_actions_adddup2(&actions, pipe_fds[1], STDOUT_FILENO);
    std::string program = "demo";
    std::string pool = model.pool;
    const std::array<char*, 5> arguments = {program.data(), runtime_dir.data(), pool.data(),
                                            role.data()};
    auto child = std::make_unique<ChildProcess>();
    const int error =
        posix_spawn(&child->pid, "/proc/self/exe", &actions, nullptr, arguments.data(), environ);
    posix_spawn_file_actions_destroy(&actions);
    if (error != 0) return absl::ErrnoToStatus(error, "starting another process");
    to_parent = Fd();
    std::array<char, 256> text = {};
    if (read(from_child.get(), text.data(), text.size() - 1) <= 0)
      return Internal("the %s process exited without output", role);
    child->output_line = std::string(absl::StripTrailingAsciiWhitespace(text.data()));
    return child;
  }

  ~ChildProcess() { KillProcess(); }

  void KillProcess() {
    if (pid != 0) kill(pid, SIGKILL);
    WaitForExit();
  }

  // Waits for the process, and returns whether it exited with status 0.
  bool WaitForExit() {
    int status = 1;
    if (pid != 0) waitpid(std::exchange(pid, 0), &status, 0);
    return status == 0;
  }

  pid_t pid = 0;
  std::string output_line;
};

absl::Status RunServingDemo(const std::string& runtime_dir, const client::Pool& pool,
                            const Model& model, const std::string& launch) {
  KVKEEP_ASSIGN_OR_RETURN(const auto worker, ChildProcess::StartRole(runtime_dir, model, launch));
  absl::PrintF("  worker pid %d, with kernels launched by the %s\n", worker->pid, launch);
  KVKEEP_RETURN_IF_ERROR(RunScheduler(pool, model, std::stoull(worker->output_line), launch));
  return worker->WaitForExit()
             ? absl::OkStatus()
             : Internal("the worker process with launch=%s exited with a nonzero status", launch);
}

absl::Status RunCrashRecoveryDemo(const std::string& runtime_dir, const client::Client& daemon,
                                  const Model& model) {
  absl::PrintF("\nSurvival, with %s\n", model.title);
  KVKEEP_ASSIGN_OR_RETURN(const auto first, ChildProcess::StartRole(runtime_dir, model, "engine"));
  absl::PrintF("  engine pid %d generates%s\n  SIGKILL to that engine\n", first->pid,
               first->output_line);
  first->KillProcess();

  KVKEEP_ASSIGN_OR_RETURN(const client::Pool pool, daemon.OpenPool(model.pool));
  KVKEEP_ASSIGN_OR_RETURN(const v1::GetStatusResponse before, daemon.Status());
  const auto kill_server = [&] {
    return kill(before.server_pid(), SIGKILL) == 0 ? absl::OkStatus() : MakeErrnoError("kill");
  };
  KVKEEP_ASSIGN_OR_RETURN(const Generation second, RunEngine(pool, model, kill_server));
  KVKEEP_ASSIGN_OR_RETURN(const v1::GetStatusResponse after, daemon.Status());
  absl::PrintF("  a new engine finds %d of the prompt's %d tokens cached: all but the last\n",
               second.cached_tokens, second.prompt_tokens);
  absl::PrintF("  SIGKILL to server pid %d in mid-decode; pid %d takes over\n", before.server_pid(),
               after.server_pid());
  absl::PrintF("  the new engine generates%s\n", second.text);
  if (second.cached_tokens != second.prompt_tokens - 1 || second.text != first->output_line) {
    return Internal(
        "after the crashes, %d of %d prompt tokens were cached and the output was \"%s\", expected "
        "\"%s\"",
        second.cached_tokens, second.prompt_tokens, second.text, first->output_line);
  }
  return absl::OkStatus();
}

// Generates a response, then waits to be killed while its client is still connected.
absl::Status RunEngineUntilKilled(const std::string& runtime_dir, const Model& model) {
  KVKEEP_ASSIGN_OR_RETURN(const client::Client daemon, client::Client::Connect(runtime_dir));
  KVKEEP_ASSIGN_OR_RETURN(const client::Pool pool, daemon.OpenPool(model.pool));
  KVKEEP_ASSIGN_OR_RETURN(const Generation generation, RunEngine(pool, model, absl::OkStatus));
  absl::PrintF("%s\n", generation.text);
  sleep(60);
  return absl::DeadlineExceededError("the engine was not killed within 60 s");
}

absl::Status RunDemo() {
  DeviceId device = {DeviceKind::kCuda, 0};
  auto daemon = DaemonProcess::Start(device);
  if (!daemon.ok()) {
    const absl::Status gpu_status = Device::Open(device).status();
    if (gpu_status.ok()) return daemon.status();
    absl::PrintF("Running on the CPU: %s.\n", gpu_status.message());
    device = {};
    daemon = DaemonProcess::Start(device);
    KVKEEP_RETURN_IF_ERROR(daemon.status());
  }
  KVKEEP_ASSIGN_OR_RETURN(const auto client, client::Client::Connect((*daemon)->runtime_dir()));
  KVKEEP_ASSIGN_OR_RETURN(const v1::GetStatusResponse status, client.Status());
  absl::PrintF("kvkeepd pid %d on %s (%s); scheduler pid %d\n", status.server_pid(),
               GetName(device), status.devices(0).product(), getpid());
  for (const Model& model : GetModels()) {
    v1::PoolSpec spec;
    spec.set_config(model.config);
    spec.set_size("256MiB");
    spec.set_max_tokens(8192);
    KVKEEP_ASSIGN_OR_RETURN(const client::Pool pool, client.CreatePool(model.pool, spec));
    const v1::PoolInfo& info = pool.info();
    absl::PrintF("\n%s: %d layers in %s; %d pages of %d tokens, %s each\n", model.title,
                 info.layers_size(), info.dtype(), info.pages() - 1, info.page_tokens(),
                 FormatSize(info.page_bytes()));
    KVKEEP_RETURN_IF_ERROR(RunServingDemo((*daemon)->runtime_dir(), pool, model, "worker"));
    KVKEEP_RETURN_IF_ERROR(RunServingDemo((*daemon)->runtime_dir(), pool, model, "daemon"));
  }
  KVKEEP_RETURN_IF_ERROR(RunCrashRecoveryDemo((*daemon)->runtime_dir(), client, GetModels()[0]));
  absl::PrintF("\nOK\n");
  return absl::OkStatus();
}

}  // namespace
}  // namespace kvkeep::demo

int main(int argc, char** argv) {
  namespace demo = kvkeep::demo;
  std::setvbuf(stdout, nullptr, _IOLBF, 0);
  absl::Status status = argc == 1
                            ? demo::RunDemo()
                            : absl::InvalidArgumentError("expected no command-line arguments");
  for (const demo::Model& model : demo::GetModels()) {
    if (argc == 4 && argv[2] == std::string(model.pool)) {
      const std::string role = argv[3];
      status = role == "engine" ? demo::RunEngineUntilKilled(argv[1], model)
                                : demo::RunWorker(argv[1], model, role == "daemon");
    }
  }
  if (!status.ok()) absl::FPrintF(stderr, "demo: %s\n", status.message());
  return status.ok() ? 0 : 1;
}
