// Allocates tensors for kernel tests on either device, and checks a launch's effect on them.
// Reference values are float64 and are rounded by code that is independent of the kernels.
#pragma once

#include <deque>
#include <functional>
#include <initializer_list>
#include <random>
#include <string>
#include <vector>

#include "kernels/device/device.h"
#include "tests/support/status_testing.h"

namespace kvkeep {

using Dims = std::vector<int64_t>;
using ElementIndex = std::initializer_list<int64_t>;

// Rounds `value` to the nearest value of `dtype`, with ties to even. fp8 saturates.
double RoundToType(DType dtype, double value);
// Interprets the low bits of `bits` as a value of `dtype`.
double DecodeValue(DType dtype, uint64_t bits);

// Owns the tensors and the random generator of one test case. Allocations are filled with 0xff,
// which is NaN in every float type. A test sets the inputs, calls RunKernel, declares each expected
// output with ExpectValue or ExpectBits, and then calls VerifyResults.
class Workspace {
 public:
  Workspace(Device& device, uint32_t seed)
      : device_(device), random_(seed), uses_contiguous_indices_(seed % 2 == 0) {}

  int64_t DrawInt(int64_t low, int64_t high);
  bool SampleBernoulli(int64_t n) { return DrawInt(1, n) == 1; }
  template <typename T>
  T PickRandomElement(std::initializer_list<T> choices) {
    return choices.begin()[DrawInt(0, std::ssize(choices) - 1)];
  }
  // Returns the integers from 0 to count - 1 in random order.
  Dims MakePermutation(int64_t count);

  Tensor MakeDenseTensor(DType dtype, const Dims& shape);
  // Returns a tensor that starts `offset` elements into its allocation.
  Tensor MakeStridedTensor(DType dtype, const Dims& shape, const Dims& strides, int64_t offset = 0);
  // Returns a tensor whose dimensions, except the last, are in random memory order, with padding in
  // multiples of `alignment` elements.
  Tensor MakeScatteredTensor(DType dtype, const Dims& shape, int64_t alignment);
  Tensor MakeInt32(const Dims& values);
  // Returns `values` as int32 or int64 with random strides, as a matrix if `rows` is nonzero. For
  // an even seed the result is always contiguous int32, which the low-latency kernel requires of
  // all lists.
  Tensor MakeIndices(const Dims& values, int64_t rows = 0);
  Tensor FillWithRandomValues(const Tensor& tensor);

  void SetValue(const Tensor& tensor, ElementIndex index, double value);
  void SetBits(const Tensor& tensor, ElementIndex index, uint64_t bits);
  // GetValue and GetBits return an element's contents before the launch.
  double GetValue(const Tensor& tensor, ElementIndex index);
  uint64_t GetBits(const Tensor& tensor, ElementIndex index);

  // Calls `launcher` with a new error flag. Returns the launcher's error, or else the flag's
  // status.
  template <typename Args>
  absl::Status RunKernel(absl::Status (*launcher)(const Args&, Stream), Args args) {
    args.error_flag = MakeInt32({0});
    return RunWithFlag(args.error_flag, [&](Stream stream) { return launcher(args, stream); });
  }
  absl::Status RunWithFlag(const Tensor& flag, const std::function<absl::Status(Stream)>& launch);

  // Expects the element to equal the rounding of some number within `tolerance` of `value`.
  void ExpectValue(const Tensor& tensor, ElementIndex index, double value, double tolerance = 0);
  void ExpectBits(const Tensor& tensor, ElementIndex index, uint64_t bits);
  // Succeeds if every expectation was met and no other byte was modified.
  testing::AssertionResult VerifyResults();
  // Returns the concatenated contents of all allocations after the launch.
  std::vector<uint8_t> GetMemoryContents() const;

 private:
  struct Buffer {
    DeviceResource memory;
    std::vector<uint8_t> before;
    std::vector<uint8_t> after;
    // A copy of `before`, updated with every element that has been checked.
    std::vector<uint8_t> expected_after;
  };
  struct BufferLocation {
    Buffer& buffer;
    int64_t offset;
  };

  BufferLocation LocateElement(const Tensor& tensor, ElementIndex index);
  uint64_t ConsumeResult(const Tensor& tensor, ElementIndex index);
  void RecordMismatch(const Tensor& tensor, ElementIndex index, double actual, double expected);

  Device& device_;
  std::mt19937 random_;
  bool uses_contiguous_indices_;
  std::deque<Buffer> buffers_;
  std::string failure_;
};

// A fixture that is parameterized by device, and skips the test if the device is unavailable.
class DeviceTest : public testing::TestWithParam<DeviceKind> {
 protected:
  void SetUp() override;
  Device& device() { return *device_; }

  // Runs `run_case` for each seed. On the GPU, also checks that the CPU produces identical bits.
  void ForEachSeed(uint32_t seeds, const std::function<void(Workspace&)>& run_case);

 private:
  Device* device_ = nullptr;
};

#define KVKEEP_TEST_ON_EACH_DEVICE(Suite)                                                 \
  using Suite = DeviceTest;                                                               \
  INSTANTIATE_TEST_SUITE_P(, Suite, testing::Values(DeviceKind::kCpu, DeviceKind::kCuda), \
                           [](const auto& test) { return test.index == 0 ? "cpu" : "cuda"; })

}  // namespace kvkeep
