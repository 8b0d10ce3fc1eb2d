// Measures a 32-layer decode step and a 32-layer import at Llama-3.1-8B's shape, in each launch
// mode. The daemon is a separate process, and no model computation runs between the layers.

#include <numeric>
#include <vector>

#include "absl/flags/flag.h"
#include "absl/strings/str_cat.h"
#include "client/cpp/client.h"
#include "client/examples/demo/daemon_process.h"
#include "kernels/base/status_macros.h"
#include "tests/bench/steps/cuda_graph_timing.h"
#include "tests/bench/steps/llama_inputs.h"
#include "tests/bench/steps/report.h"

ABSL_FLAG(std::string, device, "cuda:0",
          "cuda:N, or cpu for a short run that verifies the results");

namespace kvkeep {
namespace {

constexpr int kContextTokens = 1024;
constexpr int kMaxImportTokens = 8192;
constexpr int kPageCount = 2048;
constexpr int kWarmupRounds = 2;

struct LaunchConfig {
  enum LayerLaunch : uint8_t { kNone, kEach, kGraph, kDeferred };

  const char* name;
  LayerLaunch layers;
  client::WorkerOptions worker;
};

constexpr LaunchConfig kEager = {"worker, eager", LaunchConfig::kEach};
constexpr LaunchConfig kGraph = {"worker, CUDA graph", LaunchConfig::kGraph};
constexpr LaunchConfig kRpcPerLayer = {
    "daemon, RPC a layer", LaunchConfig::kEach, {.daemon_launches = true}};
constexpr LaunchConfig kOneRpc = {
    "daemon, one RPC", LaunchConfig::kDeferred, {.daemon_launches = true}};
constexpr LaunchConfig kNoLayers = {"no layers", LaunchConfig::kNone, {.external_writes = true}};
constexpr LaunchConfig kPlanOnly = {
    "no layers or zeroing", LaunchConfig::kNone, {.zero_rows = false, .external_writes = true}};

class StepBenchmark {
 public:
  StepBenchmark(client::Pool pool, Device& device, Stream stream, LlamaInputs inputs,
                DeviceResource scratch, Report& report)
      : pool_(std::move(pool)),
        device_(device),
        stream_(stream),
        inputs_(std::move(inputs)),
        scratch_(std::move(scratch)),
        report_(report) {}

  absl::Status RunAllCases() {
    for (const int sequences : {1, 64, 256}) {
      for (const LaunchConfig& config :
           {kEager, kGraph, kRpcPerLayer, kOneRpc, kNoLayers, kPlanOnly}) {
        if (on_gpu() || config.layers != LaunchConfig::kGraph) {
          KVKEEP_RETURN_IF_ERROR(TimeDecode(sequences, config));
        }
      }
    }
    for (int round = 0; on_gpu() && round < GetRoundCount(32); ++round) {
      KVKEEP_RETURN_IF_ERROR(AddGpuTime("nothing: GPU time", [] { return absl::OkStatus(); }));
    }
    for (const int tokens : {1024, kMaxImportTokens}) {
      for (const LaunchConfig& config : {kOneRpc, kEager}) {
        KVKEEP_RETURN_IF_ERROR(TimeImport(tokens, config));
      }
      KVKEEP_RETURN_IF_ERROR(TimeBaselineCopy(tokens));
    }
    return absl::OkStatus();
  }

 private:
  bool on_gpu() const { return device_.id().is_cuda(); }
  int GetRoundCount(int gpu_round_count) const { return on_gpu() ? gpu_round_count : 1; }

  absl::Status AttachWorker(const LaunchConfig& config) {
    worker_ = nullptr;
    KVKEEP_ASSIGN_OR_RETURN(worker_, client::Worker::Attach(pool_, config.worker));
    return absl::OkStatus();
  }

  absl::StatusOr<client::Sequence> AdmitPrompt(int tokens,
                                               v1::RopeMode rope_mode = v1::ROPE_MODE_NORMAL) {
    std::vector<uint32_t> ids(tokens);
    std::ranges::iota(ids, 0);
    v1::Prompt prompt = client::MakePrompt("benchmark", ids);
    prompt.set_rope_mode(rope_mode);
    return pool_.Admit(std::move(prompt));
  }

  absl::Status LaunchAllLayers() {
    for (int layer = 0; layer < LlamaInputs::kLayers; ++layer) {
      const RopeAppendArgs args = inputs_.GetLayerArgs(layer);
      KVKEEP_RETURN_IF_ERROR(args.q.present() ? worker_->RopeAppend(layer, args, stream_)
                                              : worker_->Append(layer, args, stream_));
    }
    return absl::OkStatus();
  }

  // Enqueues a whole step, and stores the host time of Begin and End in `begin_end_us_`.
  absl::Status EnqueueStep(const client::Step& step, LaunchConfig::LayerLaunch layers) {
    Stopwatch stopwatch;
    KVKEEP_RETURN_IF_ERROR(worker_->Begin(step, stream_));
    begin_end_us_ = stopwatch.TakeElapsedUs();
    if (layers == LaunchConfig::kDeferred) KVKEEP_RETURN_IF_ERROR(worker_->Defer());
    if (layers == LaunchConfig::kDeferred || layers == LaunchConfig::kEach) {
      KVKEEP_RETURN_IF_ERROR(LaunchAllLayers());
    }
    if (layers == LaunchConfig::kDeferred) KVKEEP_RETURN_IF_ERROR(worker_->Flush());
    if (layers == LaunchConfig::kGraph) KVKEEP_RETURN_IF_ERROR(LaunchGraph(graph_, stream_));
    stopwatch.TakeElapsedUs();
    KVKEEP_RETURN_IF_ERROR(worker_->End());
    begin_end_us_ += stopwatch.TakeElapsedUs();
    return absl::OkStatus();
  }

  // Returns the microseconds from Begin until the device has finished, and then commits the step.
  absl::StatusOr<double> TimeStep(absl::Span<const client::Extend> extends,
                                  LaunchConfig::LayerLaunch layers) {
    KVKEEP_ASSIGN_OR_RETURN(const client::Step step, pool_.Step(extends));
    Stopwatch stopwatch;
    KVKEEP_RETURN_IF_ERROR(EnqueueStep(step, layers));
    KVKEEP_RETURN_IF_ERROR(device_.SynchronizeStream(stream_));
    const double elapsed_us = stopwatch.TakeElapsedUs();
    KVKEEP_RETURN_IF_ERROR(step.Commit());
    return elapsed_us;
  }

  // Enqueues long memsets first, so that the GPU never waits for the host. They also flush the L2
  // cache.
  absl::Status AddGpuTime(const std::string& name, StreamWork work) {
    for (int i = 0; i < 2; ++i) {
      KVKEEP_RETURN_IF_ERROR(device_.ZeroMemory(scratch_.data(), scratch_.bytes(), stream_));
    }
    KVKEEP_ASSIGN_OR_RETURN(const double elapsed_us, TimeOnGpu(stream_, work));
    report_.AddSample(name, elapsed_us);
    return absl::OkStatus();
  }

  absl::Status TimeDecode(int count, const LaunchConfig& config) {
    const std::string name = absl::StrCat("decode ", count, ", ", config.name);
    KVKEEP_RETURN_IF_ERROR(pool_.Clear());
    KVKEEP_RETURN_IF_ERROR(AttachWorker(kNoLayers));
    inputs_.ResetValues(count, /*with_q=*/true);
    KVKEEP_ASSIGN_OR_RETURN(const client::Sequence prompt, AdmitPrompt(kContextTokens));
    KVKEEP_RETURN_IF_ERROR(TimeStep({{prompt.id(), kContextTokens}}, LaunchConfig::kNone).status());
    KVKEEP_RETURN_IF_ERROR(AttachWorker(config));
    // The lengths are staggered, so that 1/16 of the sequences start a new page in each step.
    std::vector<client::Sequence> sequences;
    std::vector<client::Extend> extends;
    for (int i = 0; i < count; ++i) {
      KVKEEP_ASSIGN_OR_RETURN(const client::Sequence fork, prompt.Fork(kContextTokens - i % 16));
      sequences.push_back(fork);
      extends.push_back({fork.id()});
    }
    if (config.layers == LaunchConfig::kGraph) {
      KVKEEP_ASSIGN_OR_RETURN(graph_, CaptureGraph(stream_, [&] { return LaunchAllLayers(); }));
    }

    for (int round = -kWarmupRounds; round < GetRoundCount(48); ++round) {
      KVKEEP_ASSIGN_OR_RETURN(const double elapsed_us, TimeStep(extends, config.layers));
      if (round < 0) continue;
      report_.AddSample(name, elapsed_us);
      if (config.layers == LaunchConfig::kGraph) {
        report_.AddSample(name + ": host, Begin + End", begin_end_us_);
      }
    }
    for (int round = 0; on_gpu() && !config.worker.daemon_launches && round < 32; ++round) {
      KVKEEP_ASSIGN_OR_RETURN(const client::Step step, pool_.Step(extends));
      KVKEEP_RETURN_IF_ERROR(
          AddGpuTime(name + ": GPU time", [&] { return EnqueueStep(step, config.layers); }));
      KVKEEP_RETURN_IF_ERROR(step.Commit());
    }
    if (config.layers == LaunchConfig::kNone) return absl::OkStatus();
    KVKEEP_ASSIGN_OR_RETURN(const int32_t length, sequences.back().Length());
    return inputs_.VerifyRow(sequences.back(), length - 1, count - 1);
  }

  absl::Status TimeImport(int tokens, const LaunchConfig& config) {
    KVKEEP_RETURN_IF_ERROR(AttachWorker(config));
    for (int round = -kWarmupRounds; round < GetRoundCount(11); ++round) {
      KVKEEP_RETURN_IF_ERROR(pool_.Clear());
      inputs_.ResetValues(tokens, /*with_q=*/false);
      KVKEEP_ASSIGN_OR_RETURN(const client::Sequence sequence,
                              AdmitPrompt(tokens, v1::ROPE_MODE_NONE));
      KVKEEP_ASSIGN_OR_RETURN(const double elapsed_us,
                              TimeStep({{sequence.id(), tokens}}, config.layers));
      if (round >= 0) {
        report_.AddSample(absl::StrCat("import ", tokens, ", ", config.name), elapsed_us);
      }
      if (round + 1 < GetRoundCount(11)) continue;
      for (const int row : {0, tokens - 1}) {
        KVKEEP_RETURN_IF_ERROR(inputs_.VerifyRow(sequence, row, row));
      }
    }
    return absl::OkStatus();
  }

  absl::Status TimeBaselineCopy(int tokens) {
    for (int round = -kWarmupRounds; round < GetRoundCount(11); ++round) {
      Stopwatch stopwatch;
      KVKEEP_RETURN_IF_ERROR(device_.CopyMemory(scratch_.data(), inputs_.data(),
                                                tokens * LlamaInputs::kStoredTokenBytes, stream_));
      KVKEEP_RETURN_IF_ERROR(device_.SynchronizeStream(stream_));
      if (round >= 0) {
        report_.AddSample(absl::StrCat("import ", tokens, ", bare copy"),
                          stopwatch.TakeElapsedUs());
      }
    }
    return absl::OkStatus();
  }

  client::Pool pool_;
  Device& device_;
  Stream stream_;
  LlamaInputs inputs_;
  DeviceResource scratch_;
  Report& report_;
  std::unique_ptr<client::Worker> worker_;
  DeviceResource graph_;
  double begin_end_us_ = 0;
};

absl::Status RunBenchmark(Report& report) {
  KVKEEP_ASSIGN_OR_RETURN(const DeviceId id, ParseDeviceId(absl::GetFlag(FLAGS_device)));
  KVKEEP_ASSIGN_OR_RETURN(const auto daemon, DaemonProcess::Start(id));
  KVKEEP_ASSIGN_OR_RETURN(const client::Client client,
                          client::Client::Connect(daemon->runtime_dir()));
  KVKEEP_ASSIGN_OR_RETURN(
      client::Pool pool,
      client.CreatePool("llama", LlamaInputs::MakePoolSpec(kPageCount, 2 * kMaxImportTokens)));
  KVKEEP_ASSIGN_OR_RETURN(Device* const device, Device::Open(id));
  KVKEEP_ASSIGN_OR_RETURN(const DeviceResource stream_resource, device->CreateStream());
  const Stream stream{stream_resource.data()};
  KVKEEP_ASSIGN_OR_RETURN(LlamaInputs inputs,
                          LlamaInputs::Create(*device, kMaxImportTokens, stream));
  KVKEEP_ASSIGN_OR_RETURN(
      DeviceResource scratch,
      device->AllocateMemory(kMaxImportTokens * LlamaInputs::kStoredTokenBytes));
  return StepBenchmark(std::move(pool), *device, stream, std::move(inputs), std::move(scratch),
                       report)
      .RunAllCases();
}

}  // namespace
}  // namespace kvkeep

int main(int argc, char** argv) {
  return kvkeep::RunBenchmarkMain(argc, argv, kvkeep::RunBenchmark);
}
