// `kvkeep bench`, which times an engine's calls against the running daemon in a temporary pool.
#include <algorithm>
#include <numeric>

#include "absl/cleanup/cleanup.h"
#include "absl/time/clock.h"
#include "client/cli/command_support.h"
#include "kernels/base/random_id.h"
#include "kernels/device/device.h"

namespace kvkeep::cli {
namespace {

// The attention shape of Llama 3.1 8B.
constexpr int kQueryHeads = 32;
constexpr int kKvHeads = 8;
constexpr int kHeadDim = 128;
constexpr int kPageTokens = 16;
constexpr char kBenchScope[] = "bench";
// How long a call may continue after Ctrl-C, so that the temporary pool can be deleted.
constexpr absl::Duration kInterruptGracePeriod = absl::Seconds(2);

struct Workload {
  int64_t layers = 0;
  int64_t batch = 0;
  int64_t tokens = 0;   // The length of the prompt.
  absl::Duration time;  // The minimum duration of each measurement.
};

struct Measurement {
  double GetQuantile(double q) const { return seconds[q * (seconds.size() - 1)]; }

  std::string name;
  int64_t bytes = 0;            // The bytes that each run transfers, or 0 if not a transfer.
  std::vector<double> seconds;  // The duration of each run, in ascending order.
};

class Benchmark {
 public:
  Benchmark(const Workload& workload, client::Pool pool, ProgressIndicator& progress)
      : workload_(workload), pool_(std::move(pool)), progress_(progress) {}

  absl::StatusOr<std::vector<Measurement>> RunMeasurements() {
    KVKEEP_ASSIGN_OR_RETURN(
        worker_,
        client::Worker::Attach(pool_, {.max_sequences = static_cast<int32_t>(workload_.batch),
                                       .external_writes = true}));
    KVKEEP_ASSIGN_OR_RETURN(device_, Device::Open(worker_->device()));
    KVKEEP_RETURN_IF_ERROR(MeasureLatency("call", [&] { return pool_.Describe().status(); }));
    KVKEEP_ASSIGN_OR_RETURN(const client::Sequence prompt, MeasureTransfers());
    KVKEEP_RETURN_IF_ERROR(MeasureAdmission());
    KVKEEP_RETURN_IF_ERROR(MeasureDecoding(prompt));
    return std::move(results_);
  }

 private:
  using Work = absl::FunctionRef<absl::Status()>;

  // Runs `prepare` and `work` repeatedly, and records the durations of `work` except the first.
  absl::Status MeasureLatency(const std::string& name, Work work, Work prepare = absl::OkStatus,
                              int64_t bytes = 0) {
    progress_.SetMessage("Timing " + name);
    Measurement& result = results_.emplace_back(Measurement{name, bytes});
    for (const absl::Time end = absl::Now() + workload_.time;
         result.seconds.size() < 4 || absl::Now() < end;) {
      if (IsInterrupted()) return absl::CancelledError("measurement " + name + " was interrupted");
      KVKEEP_RETURN_IF_ERROR(prepare());
      const absl::Time start = absl::Now();
      KVKEEP_RETURN_IF_ERROR(work());
      result.seconds.push_back(absl::ToDoubleSeconds(absl::Now() - start));
    }
    result.seconds.erase(result.seconds.begin());
    std::ranges::sort(result.seconds);
    return absl::OkStatus();
  }

  v1::Prompt MakeTestPrompt(int64_t tokens) const {
    std::vector<uint32_t> ids(tokens);
    std::ranges::iota(ids, 1);
    return client::MakePrompt(kBenchScope, ids);
  }

  // Returns the sequence of the prompt, whose pages are written and cached.
  absl::StatusOr<client::Sequence> MeasureTransfers() {
    const int64_t layer_elements = workload_.tokens * kKvHeads * kHeadDim;
    std::vector<uint16_t> rows(workload_.layers * layer_elements);
    for (size_t i = 0; i < rows.size(); ++i) rows[i] = i % 0x3bff;  // Finite, as fp16.
    const Tensor tensor = Tensor::Dense(rows.data(), DType::kFloat16, {},
                                        {workload_.layers, workload_.tokens, kKvHeads, kHeadDim});
    KVKEEP_ASSIGN_OR_RETURN(client::Sequence sequence,
                            pool_.Admit(MakeTestPrompt(workload_.tokens)));
    const auto reset_sequence = [&] {
      KVKEEP_RETURN_IF_ERROR(pool_.Clear());
      KVKEEP_ASSIGN_OR_RETURN(sequence, pool_.Admit(MakeTestPrompt(workload_.tokens)));
      return absl::OkStatus();
    };
    KVKEEP_RETURN_IF_ERROR(MeasureLatency(
        "write", [&] { return sequence.Write(tensor, tensor); }, reset_sequence,
        4 * std::ssize(rows)));
    client::KeysAndValues read;
    const auto read_layer = [&] {
      KVKEEP_ASSIGN_OR_RETURN(read, sequence.Read(0));
      return absl::OkStatus();
    };
    KVKEEP_RETURN_IF_ERROR(MeasureLatency("read", read_layer, absl::OkStatus, 4 * layer_elements));
    if (!std::equal(rows.begin(), rows.begin() + layer_elements,
                    read.values.tensor.as<uint16_t>())) {
      return absl::DataLossError("the values read from layer 0 differ from the values written");
    }
    return sequence;
  }

  absl::Status MeasureAdmission() {
    const v1::Prompt prompt = MakeTestPrompt(workload_.tokens + 1);
    std::optional<client::Sequence> admitted;
    const auto admit = [&] {
      KVKEEP_ASSIGN_OR_RETURN(admitted, pool_.Admit(prompt));
      if (admitted->cached_tokens() > workload_.tokens - kPageTokens) return absl::OkStatus();
      return Internal("admit found %d cached tokens; expected all full pages of %d tokens",
                      admitted->cached_tokens(), workload_.tokens);
    };
    return MeasureLatency("admit", admit,
                          [&] { return admitted ? admitted->Release() : absl::OkStatus(); });
  }

  absl::Status MeasureDecoding(const client::Sequence& prompt) {
    const int64_t heads = kQueryHeads + 2 * kKvHeads;
    KVKEEP_ASSIGN_OR_RETURN(const DeviceResource memory,
                            device_->AllocateMemory(workload_.batch * heads * kHeadDim * 2));
    const Tensor qkv = Tensor::Dense(memory.data(), DType::kFloat16, device_->id(),
                                     {workload_.batch, heads, kHeadDim});
    client::Batch batch(pool_);
    std::vector<client::Sequence> sequences;
    std::vector<client::Extend> extends(workload_.batch);
    for (client::Extend& extend : extends) {
      extend.sequence = sequences.emplace_back(batch.Fork(prompt)).id();
    }
    int64_t steps = 0;
    // Truncating the sequences regularly limits each of them to a few pages.
    const auto truncate_sequences = [&] {
      if (steps++ % kPageTokens != 0) return absl::OkStatus();
      for (const client::Sequence& sequence : sequences) batch.Truncate(sequence, workload_.tokens);
      return batch.Send();
    };
    const auto run_decode_step = [&](int64_t layers) {
      KVKEEP_ASSIGN_OR_RETURN(const client::Step step, batch.Step(extends));
      KVKEEP_RETURN_IF_ERROR(worker_->Begin(step));
      for (int32_t layer = 0; layer < layers; ++layer) {
        KVKEEP_RETURN_IF_ERROR(worker_->RopeAppend(layer, {.qkv = qkv}));
      }
      KVKEEP_RETURN_IF_ERROR(worker_->End());
      KVKEEP_RETURN_IF_ERROR(device_->SynchronizeStream({}));
      return batch.Commit(step);
    };
    KVKEEP_RETURN_IF_ERROR(
        MeasureLatency("step", [&] { return run_decode_step(0); }, truncate_sequences));
    KVKEEP_RETURN_IF_ERROR(MeasureLatency(
        "step+kernels", [&] { return run_decode_step(workload_.layers); }, truncate_sequences));
    return batch.Send();
  }

  const Workload workload_;
  const client::Pool pool_;
  ProgressIndicator& progress_;
  std::unique_ptr<client::Worker> worker_;
  Device* device_ = nullptr;
  std::vector<Measurement> results_;
};

v1::PoolSpec MakeBenchPoolSpec(const Workload& workload) {
  v1::PoolSpec spec;
  v1::ModelShape& shape = *spec.mutable_shape();
  shape.set_layers(workload.layers);
  shape.set_q_heads(kQueryHeads);
  shape.set_kv_heads(kKvHeads);
  shape.set_head_dim(kHeadDim);
  shape.set_rotary_dim(kHeadDim);
  spec.set_pairing(v1::PAIRING_HALF);
  spec.set_dtype("fp16");
  spec.set_max_tokens(workload.tokens + 2 * kPageTokens);
  spec.set_pages(workload.tokens / kPageTokens + 3 * workload.batch + 2);
  return spec;
}

void PrintMeasurements(const Arguments& arguments, const Workload& workload,
                       const std::string& device, const std::vector<Measurement>& results) {
  std::vector<JsonObject> entries;
  Table table = {{"TIMED", "RUNS", "P50", "P99", "RATE"}};
  for (const Measurement& result : results) {
    const double median = result.GetQuantile(0.5);
    entries.push_back(JsonObject()
                          .SetField("name", result.name)
                          .SetField("runs", result.seconds.size())
                          .SetField("p50_seconds", median)
                          .SetField("p99_seconds", result.GetQuantile(0.99))
                          .SetField("bytes", result.bytes));
    table.push_back({result.name, StrCat(result.seconds.size()),
                     FormatShortDuration(absl::Seconds(median)),
                     FormatShortDuration(absl::Seconds(result.GetQuantile(0.99))),
                     result.bytes > 0 ? FormatSize(result.bytes / median) + "/s"
                                      : StrFormat("%.0f/s", 1 / median)});
  }
  if (arguments.json()) {
    return JsonObject()
        .SetField("device", device)
        .SetField("layers", workload.layers)
        .SetField("batch", workload.batch)
        .SetField("tokens", workload.tokens)
        .SetField("results", entries)
        .PrintIndentedJson();
  }
  PrintTable({{StrFormat("On %s: %s of Llama 3.1 8B, a prompt of %d tokens, a batch of %d.", device,
                         FormatCount(workload.layers, "layer"), workload.tokens, workload.batch)}});
  PrintTable(table);
}

absl::Status RunBench(const Arguments& arguments) {
  Workload workload;
  KVKEEP_ASSIGN_OR_RETURN(workload.layers, arguments.GetInteger("--layers", 32, 1, 128));
  KVKEEP_ASSIGN_OR_RETURN(workload.batch, arguments.GetInteger("--batch", 32, 1, 1024));
  KVKEEP_ASSIGN_OR_RETURN(workload.tokens,
                          arguments.GetInteger("--tokens", 512, kPageTokens, 32768));
  KVKEEP_ASSIGN_OR_RETURN(workload.time, arguments.GetDuration("--time", absl::Milliseconds(500)));
  KVKEEP_ASSIGN_OR_RETURN(const Client daemon, ConnectToDaemon(arguments));
  InstallInterruptHandlers();
  std::vector<Measurement> results;
  std::string device;
  {
    ProgressIndicator progress("Creating a pool");
    const std::string name = StrFormat("bench-%08x", GenerateRandomId() >> 32);
    const absl::Cleanup delete_pool = [&] {
      const client::InterruptScope scope(MakeInterruptCheck(kInterruptGracePeriod));
      daemon.DeletePool(name, /*force=*/true).IgnoreError();
    };
    const client::InterruptScope scope(MakeInterruptCheck(kInterruptGracePeriod));
    KVKEEP_ASSIGN_OR_RETURN(const client::Pool pool,
                            daemon.CreatePool(name, MakeBenchPoolSpec(workload)));
    device = pool.info().devices(0);
    KVKEEP_ASSIGN_OR_RETURN(results, Benchmark(workload, pool, progress).RunMeasurements());
  }
  PrintMeasurements(arguments, workload, device, results);
  return absl::OkStatus();
}

}  // namespace

Command MakeBenchCommand() {
  return {"bench",
          "Time RPCs, admission, decode steps and transfers in a temporary pool",
          "kvkeep bench\n"
          "kvkeep bench --batch 256 --tokens 4096 --time 2s --json",
          {{"--layers", "N", "Number of layers (default: 32)"},
           {"--batch", "N", "Sequences per step (default: 32)"},
           {"--tokens", "N", "Tokens in the prompt (default: 512)"},
           {"--time", "TIME", "Duration of each measurement (default: 500ms)"}},
          RunBench};
}

}  // namespace kvkeep::cli
