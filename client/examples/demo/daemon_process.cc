#include "client/examples/demo/daemon_process.h"

#include <fcntl.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <iterator>

#include "absl/time/clock.h"
#include "kernels/base/fd.h"
#include "kernels/base/status_macros.h"

namespace kvkeep {

absl::StatusOr<std::unique_ptr<DaemonProcess>> DaemonProcess::Start(DeviceId device) {
  std::string runtime_dir = "/tmp/kvkeep-XXXXXX";
  if (mkdtemp(runtime_dir.data()) == nullptr) return MakeErrnoError("mkdtemp");
  std::unique_ptr<DaemonProcess> daemon(new DaemonProcess);
  daemon->runtime_dir_ = runtime_dir;
  const char* bin = std::getenv("KVKEEP_BIN");
  const std::string program = std::string(bin != nullptr ? bin : KVKEEP_BIN_DIR) + "/kvkeepd";
  const std::string setting = "KVKEEP_RUNTIME_DIR=" + runtime_dir;
  const std::string device_name = GetName(device);
  const std::string log_path = runtime_dir + "/log";
  const Fd log(open(log_path.c_str(), O_WRONLY | O_CREAT | O_CLOEXEC, 0600));

  const pid_t pid = fork();
  if (pid < 0) return MakeErrnoError("fork");
  if (pid == 0) {
    prctl(PR_SET_PDEATHSIG, SIGTERM);
    dup2(log.get(), STDERR_FILENO);
    execlp("env", "env", setting.c_str(), program.c_str(), "--device", device_name.c_str(),
           "--metrics-address", "off", nullptr);
    _exit(1);
  }
  while (true) {
    const bool exited = waitpid(pid, nullptr, WNOHANG) == pid;
    std::ifstream file(log_path);
    const std::string text(std::istreambuf_iterator<char>(file), {});
    if (exited) return Unavailable("kvkeepd did not start: %s", text);
    if (text.contains("serving in")) break;
    absl::SleepFor(absl::Milliseconds(5));
  }
  daemon->pid_ = pid;
  return daemon;
}

DaemonProcess::~DaemonProcess() {
  if (pid_ != 0) {
    kill(pid_, SIGTERM);
    waitpid(pid_, nullptr, 0);
  }
  std::error_code ignored;
  std::filesystem::remove_all(runtime_dir_, ignored);
}

}  // namespace kvkeep
