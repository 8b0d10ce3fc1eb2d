// Measures the latency of scheduler calls from the C++ client, including the round trip, in full
// pools of a cpu daemon.

#include <poll.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <fstream>
#include <iostream>

#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"
#include "client/examples/demo/daemon_process.h"
#include "kernels/base/fd.h"
#include "kernels/base/status_macros.h"
#include "tests/bench/steps/engine.h"
#include "tests/bench/steps/report.h"

namespace kvkeep {
namespace {

constexpr int kPageCount = 200000;
constexpr int kContextTokens = 1024;
constexpr char kSharedPool[] = "shared";

struct DecodeCase {
  const char* name;
  int sequences;
  int pages = kPageCount;
  int context_tokens = kContextTokens;
};

constexpr std::array<DecodeCase, 4> kCases = {
    {{"decode 256", 256},
     {"decode 1024", 1024},
     {"decode 256, 10x pool", 256, 10 * kPageCount},
     {"decode 256, 10x context", 256, kPageCount, 10 * kContextTokens}}};

// Returns the process's anonymous RSS. It excludes the pool's pages, which are shared memory.
absl::StatusOr<double> ReadPrivateBytes(pid_t pid) {
  std::ifstream status(absl::StrCat("/proc/", pid, "/status"));
  double kibibytes = 0;
  for (std::string word; status >> word;) {
    if (word == "RssAnon:" && status >> kibibytes) return kibibytes * 1024;
  }
  return Internal("process %d reports no RssAnon", pid);
}

void AddLatency(Report& report, const std::string& name, Engine::Latency latency) {
  report.AddSample(name, latency.scheduler_us);
  report.AddSample(name + ": worker", latency.worker_us);
}

// The cases are interleaved, so that a change in the machine's load affects all of them equally.
absl::Status TimeDecodes(const client::Client& client, pid_t daemon, Report& report) {
  std::vector<std::unique_ptr<Engine>> engines;
  for (const DecodeCase& decode_case : kCases) {
    KVKEEP_ASSIGN_OR_RETURN(const double before, ReadPrivateBytes(daemon));
    KVKEEP_ASSIGN_OR_RETURN(
        const client::Pool pool,
        Engine::CreateFullPool(client, absl::StrCat("p", engines.size()), decode_case.pages));
    // Waits for journal compaction, which holds a second copy of the state for about 0.1 s.
    if (engines.empty()) absl::SleepFor(absl::Seconds(1));
    KVKEEP_ASSIGN_OR_RETURN(const double after, ReadPrivateBytes(daemon));
    if (engines.empty()) report.AddSample("bytes a page", (after - before) / decode_case.pages);
    KVKEEP_ASSIGN_OR_RETURN(engines.emplace_back(), Engine::AttachWorker(pool));
    KVKEEP_RETURN_IF_ERROR(
        engines.back()->StartDecodeBatch(decode_case.sequences, decode_case.context_tokens));
  }
  for (int round = 0; round < 8; ++round) {
    for (size_t i = 0; i < engines.size(); ++i) {
      for (int step = 0; step < 64; ++step) {
        KVKEEP_ASSIGN_OR_RETURN(const Engine::Latency latency, engines[i]->RunDecodeStep());
        AddLatency(report, kCases[i].name, latency);
      }
    }
    for (int step = 0; step < 64; ++step) {
      KVKEEP_ASSIGN_OR_RETURN(const double elapsed_us, engines[0]->TimeEmptyRequest());
      report.AddSample("empty message", elapsed_us);
    }
  }
  // Imitates a forward pass between steps, during which both processes sleep and their cores idle.
  for (int step = 0; step < 128; ++step) {
    absl::SleepFor(absl::Milliseconds(5));
    KVKEEP_ASSIGN_OR_RETURN(const Engine::Latency latency, engines[0]->RunDecodeStep());
    report.AddSample("decode 256, after 5 ms asleep", latency.scheduler_us);
  }
  for (const auto& engine : engines) KVKEEP_RETURN_IF_ERROR(engine->VerifyDecodedPages());
  return absl::OkStatus();
}

absl::Status TimeAdmissions(Engine& engine, Report& report) {
  constexpr int kTokens = Engine::kLongPromptTokens;
  for (int round = 0; round < 32; ++round) {
    const std::vector<uint32_t> prompt = engine.GenerateTokens(kTokens);
    KVKEEP_ASSIGN_OR_RETURN(const Engine::Latency miss, engine.ServePrompt(prompt, 0));
    KVKEEP_ASSIGN_OR_RETURN(const Engine::Latency hit,
                            engine.ServePrompt(prompt, kTokens - Engine::kPageTokens));
    AddLatency(report, "admit 128k, new", miss);
    AddLatency(report, "admit 128k, cached", hit);
  }
  return absl::OkStatus();
}

// Runs in the child process. Waits for one byte on `socket`, and then admits long prompts until
// `socket` is closed, sending one byte after each admission.
absl::Status AdmitPromptsUntilClosed(const std::string& runtime_dir, const Fd& socket) {
  char byte = 0;
  if (read(socket.get(), &byte, 1) != 1) return absl::OkStatus();
  KVKEEP_ASSIGN_OR_RETURN(const client::Client client, client::Client::Connect(runtime_dir));
  KVKEEP_ASSIGN_OR_RETURN(const client::Pool pool, client.OpenPool(kSharedPool));
  KVKEEP_ASSIGN_OR_RETURN(const auto engine, Engine::AttachWorker(pool));
  std::vector<uint32_t> prompt = engine->GenerateTokens(Engine::kLongPromptTokens);
  for (pollfd end = {socket.get(), POLLIN}; poll(&end, 1, 0) == 0; ++prompt[0]) {
    KVKEEP_RETURN_IF_ERROR(engine->ServePrompt(prompt, 0).status());
    send(socket.get(), &byte, 1, MSG_NOSIGNAL);
  }
  return absl::OkStatus();
}

absl::Status TimeContendedDecodes(Engine& engine, const Fd& socket, Report& report) {
  KVKEEP_RETURN_IF_ERROR(engine.StartDecodeBatch(256, kContextTokens));
  char byte = 0;
  if (write(socket.get(), &byte, 1) != 1 || read(socket.get(), &byte, 1) != 1) {
    return absl::InternalError("the admitting client process did not report its first admission");
  }
  int admissions = 0;
  for (int step = 0; step < 2000; ++step) {
    // Spreads the steps over time; otherwise many would run between two admissions.
    absl::SleepFor(absl::Microseconds(200));
    KVKEEP_ASSIGN_OR_RETURN(const Engine::Latency latency, engine.RunDecodeStep());
    report.AddSample("decode 256, beside admissions", latency.scheduler_us);
    while (recv(socket.get(), &byte, 1, MSG_DONTWAIT) == 1) ++admissions;
  }
  if (admissions == 0) {
    return absl::InternalError(
        "the admitting client process completed 0 admissions during 2000 decode steps");
  }
  report.AddSample("admissions meanwhile", admissions);
  return engine.VerifyDecodedPages();
}

absl::Status RunMeasurements(const DaemonProcess& daemon, const Fd& socket, Report& report) {
  KVKEEP_ASSIGN_OR_RETURN(const client::Client client,
                          client::Client::Connect(daemon.runtime_dir()));
  KVKEEP_ASSIGN_OR_RETURN(const v1::GetStatusResponse status, client.Status());
  KVKEEP_RETURN_IF_ERROR(TimeDecodes(client, status.server_pid(), report));
  // Deletes the pools, so that their journal compactions do not overlap the next measurement.
  for (size_t i = 0; i < kCases.size(); ++i) {
    KVKEEP_RETURN_IF_ERROR(client.DeletePool(absl::StrCat("p", i), /*force=*/true));
  }
  KVKEEP_ASSIGN_OR_RETURN(const client::Pool pool,
                          Engine::CreateFullPool(client, kSharedPool, kPageCount));
  KVKEEP_ASSIGN_OR_RETURN(const auto engine, Engine::AttachWorker(pool));
  KVKEEP_RETURN_IF_ERROR(TimeAdmissions(*engine, report));
  return TimeContendedDecodes(*engine, socket, report);
}

absl::Status RunBenchmark(Report& report) {
  KVKEEP_ASSIGN_OR_RETURN(const auto daemon, DaemonProcess::Start({}));
  std::array<int, 2> sockets = {};
  if (socketpair(AF_UNIX, SOCK_STREAM, 0, sockets.data()) != 0) return MakeErrnoError("socketpair");
  // Forks before gRPC is initialized, because gRPC is not fork-safe.
  const pid_t child_pid = fork();
  if (child_pid < 0) return MakeErrnoError("fork");
  close(sockets[child_pid == 0 ? 0 : 1]);
  if (child_pid == 0) {
    const absl::Status status = AdmitPromptsUntilClosed(daemon->runtime_dir(), Fd(sockets[1]));
    if (!status.ok()) std::cerr << "admitting client process: " << status.message() << "\n";
    _exit(status.ok() ? 0 : 1);
  }
  absl::Status status = RunMeasurements(*daemon, Fd(sockets[0]), report);
  int wait_status = 0;
  waitpid(child_pid, &wait_status, 0);
  if (wait_status != 0) {
    status.Update(Internal("the admitting client process ended with wait status %d", wait_status));
  }
  return status;
}

}  // namespace
}  // namespace kvkeep

int main(int argc, char** argv) {
  return kvkeep::RunBenchmarkMain(argc, argv, kvkeep::RunBenchmark);
}
