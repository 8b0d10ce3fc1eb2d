// Prints, as JSON, the mean host time of a C++ launch in microseconds, for each of several bursts.
// host_time.py measures the same launches from Python.

#include <chrono>
#include <iostream>
#include <numeric>
#include <vector>

#include "absl/strings/str_join.h"
#include "kernels/base/status_macros.h"
#include "kernels/device/device.h"
#include "kernels/ops/named_arguments.h"

namespace kvkeep {
namespace {

constexpr int kTokens = 64;
constexpr int kBursts = 51;
constexpr int kLaunches = 200;

template <typename Args>
absl::StatusOr<std::string> TimeBursts(const Args& args, Device& device, Stream stream) {
  std::vector<double> samples;
  for (int burst = 0; burst < kBursts; ++burst) {
    const auto start = std::chrono::steady_clock::now();
    for (int i = 0; i < kLaunches; ++i) KVKEEP_RETURN_IF_ERROR(LaunchKernel(args, stream));
    const std::chrono::duration<double, std::micro> elapsed =
        std::chrono::steady_clock::now() - start;
    samples.push_back(elapsed.count() / kLaunches);
    KVKEEP_RETURN_IF_ERROR(device.SynchronizeStream(stream));
  }
  return absl::StrJoin(samples, ", ");
}

absl::Status RunBenchmark() {
  KVKEEP_ASSIGN_OR_RETURN(Device * device, Device::Open({DeviceKind::kCuda, 0}));
  KVKEEP_ASSIGN_OR_RETURN(const DeviceResource owned_stream, device->CreateStream());
  KVKEEP_ASSIGN_OR_RETURN(const DeviceResource memory, device->AllocateMemory(int64_t{64} << 20));
  const Stream stream{owned_stream.data()};
  char* next = memory.as<char>();
  const auto allocate_tensor = [&](DType dtype, absl::Span<const int64_t> shape) {
    const Tensor tensor = Tensor::Dense(next, dtype, device->id(), shape);
    next += RoundUp(tensor.element_count() * GetElementBytes(dtype), 256);
    return tensor;
  };
  const auto allocate_bf16 = [&](absl::Span<const int64_t> shape) {
    return allocate_tensor(DType::kBFloat16, shape);
  };

  std::vector<int32_t> host_indices(kTokens);
  std::ranges::iota(host_indices, 0);
  const Tensor indices = allocate_tensor(DType::kInt32, {kTokens});
  KVKEEP_RETURN_IF_ERROR(
      device->CopyMemory(indices.data, host_indices.data(), kTokens * sizeof(int32_t), stream));
  const Tensor flag = allocate_tensor(DType::kInt32, {1});

  const RopeAppendArgs gqa{.q = allocate_bf16({kTokens, 32, 128}),
                           .k = allocate_bf16({kTokens, 8, 128}),
                           .v = allocate_bf16({kTokens, 8, 128}),
                           .rotation = {.cos_sin = allocate_tensor(DType::kFloat32, {kTokens, 128}),
                                        .positions = indices},
                           .key_cache = allocate_bf16({128, 16, 8, 128}),
                           .value_cache = allocate_bf16({128, 16, 8, 128}),
                           .placement = {.slots = indices},
                           .settled = true,
                           .error_flag = flag};
  const MlaRopeAppendArgs mla{
      .q = allocate_bf16({kTokens, 16, 64}),
      .latent = allocate_bf16({kTokens, 1, 576}),
      .fused_q = allocate_bf16({kTokens, 16, 576}),
      .rotation = {.cos_sin = allocate_tensor(DType::kFloat32, {kTokens, 64}),
                   .positions = indices,
                   .pairing = Pairing::kInterleaved},
      .cache = allocate_bf16({128, 64, 1, 576}),
      .placement = {.slots = indices},
      .settled = true,
      .error_flag = flag};
  KVKEEP_ASSIGN_OR_RETURN(const std::string gqa_samples, TimeBursts(gqa, *device, stream));
  KVKEEP_ASSIGN_OR_RETURN(const std::string mla_samples, TimeBursts(mla, *device, stream));

  int32_t code = 0;
  KVKEEP_RETURN_IF_ERROR(device->CopyMemory(&code, flag.data, sizeof(code), stream));
  KVKEEP_RETURN_IF_ERROR(device->SynchronizeStream(stream));
  KVKEEP_RETURN_IF_ERROR(ErrorFlagStatus(code));
  std::cout << absl::StrFormat("{\"GQA\": [%s], \"MLA\": [%s]}\n", gqa_samples, mla_samples);
  return absl::OkStatus();
}

}  // namespace
}  // namespace kvkeep

int main() {
  const absl::Status status = kvkeep::RunBenchmark();
  if (!status.ok()) std::cerr << "launch_cost: " << status.message() << "\n";
  return status.ok() ? 0 : 1;
}
